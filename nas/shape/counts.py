"""Exact parameter and FLOP counts. Weights that could never affect the output are not counted."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from nas.shape.shape import Layer, Shape

Width = TypeVar("Width", bound=float)


@dataclass(frozen=True)
class Params:
    """Parameters by part. `idle` are those of the experts that a token does not go through."""

    embedding: int
    attention: int
    feed_forward: int
    norms: int
    idle: int

    @property
    def non_embedding(self) -> int:
        """Without the embedding, the unembedding and learned positions."""
        return self.attention + self.feed_forward + self.norms

    @property
    def total(self) -> int:
        """With tied weights counted once."""
        return self.embedding + self.non_embedding

    @property
    def active(self) -> int:
        """Those that a token goes through."""
        return self.total - self.idle

    def to_dict(self) -> dict[str, int]:
        """The three counts above."""
        return {"total": self.total, "non_embedding": self.non_embedding, "active": self.active}


def live_spans(d_model: Width, widths: Sequence[Width], carry: bool) -> tuple[tuple[Width, Width], ...]:
    """How many of each layer's coordinates were written before it, and how many are read after it."""
    before, after = [d_model, *widths[:-1]], [*widths[1:], d_model]
    if carry:
        before, after = list(accumulate(before, max)), list(accumulate(reversed(after), max))[::-1]
    return tuple(
        (min(w, written), min(w, read)) for w, written, read in zip(widths, before, after, strict=True)
    )


def _matrices(shape: "Shape", layer: "Layer", reads: int, writes: int) -> tuple[int, int, int]:
    """The matrix weights of a layer's attention, of one of its experts, and of its router."""
    queries = layer.heads * layer.head_dim
    attention = reads * (queries + 2 * layer.kv_heads * layer.head_dim) + queries * layer.width
    inputs = 2 if shape.family == "llama" else 1  # SwiGLU has a gate
    router = layer.width * layer.experts if layer.experts > 1 else 0
    return attention, layer.d_ff * (inputs * layer.width + writes), router


def count_params(shape: "Shape") -> Params:
    gpt2 = shape.family == "gpt2"
    per_norm = 2 if gpt2 else 1  # LayerNorm has a bias
    attention, feed_forward, norms, idle = 0, 0, per_norm * shape.d_model, 0
    for layer, (reads, writes) in zip(shape.layers, shape.spans, strict=True):
        mixing, expert, router = _matrices(shape, layer, reads, writes)
        if gpt2 or shape.qkv_bias:
            mixing += (layer.heads + 2 * layer.kv_heads) * layer.head_dim
        if gpt2:
            mixing += layer.width
            expert += layer.d_ff + writes
        attention += mixing
        feed_forward += layer.experts * expert + router
        idle += (layer.experts - layer.active_experts) * expert
        norms += per_norm * (reads + layer.width) + (2 * layer.head_dim if shape.qk_norm else 0)
    embedding = shape.d_model * (shape.vocab * (1 if shape.tied else 2) + shape.positions)
    return Params(embedding, attention, feed_forward, norms, idle)


def count_flops(shape: "Shape", context: int) -> int:
    """Two for each weight that a token meets, and four for each query value and attended token."""
    flops = 2 * shape.d_model * shape.vocab
    for layer, (reads, writes) in zip(shape.layers, shape.spans, strict=True):
        attention, expert, router = _matrices(shape, layer, reads, writes)
        flops += 2 * (attention + layer.active_experts * expert + router)
        flops += 4 * layer.cached_tokens(context) * layer.heads * layer.head_dim
    return flops
