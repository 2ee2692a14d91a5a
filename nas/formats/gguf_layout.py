"""How llama.cpp stores a shape: its tensors, their types, and the size of the file."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from nas.formats.gguf_architectures import architecture
from nas.formats.weights import round_up
from nas.shape import Layer, Shape
from nas.shape.parts.base import Site
from nas.shape.parts.latent import LatentAttentionPart
from nas.units import format_quantity

# Each type's values and bytes per block. A row holds whole blocks.
BLOCKS = {
    "F32": (1, 4),
    "F16": (1, 2),
    "BF16": (1, 2),
    "Q8_0": (32, 34),
    "Q5_1": (32, 24),
    "Q5_0": (32, 22),
    "Q4_0": (32, 18),
    "Q6_K": (256, 210),
    "Q5_K": (256, 176),
    "Q4_K": (256, 144),
}
# The type of most matrices under each of llama-quantize's mixtures.
QUANTS = {
    "f32": "F32",
    "f16": "F16",
    "bf16": "BF16",
    "q8_0": "Q8_0",
    "q6_k": "Q6_K",
    "q5_k_m": "Q5_K",
    "q4_k_m": "Q4_K",
    "q4_0": "Q4_0",
}
_FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_NO_SINK = -1e30  # a score that takes no attention
_ALIGNMENT = 32
_HEADER_BYTES = 900
# A token with its type and its merge. GPT-2's, SmolLM2's and Qwen's take 35 to 39 bytes; a byte takes 14.
_TOKEN_BYTES, _BYTE_TOKEN_BYTES = 36, 14


class Tensor(NamedTuple):
    """A tensor of the file, which is `size[-2]` rows of the Decoder's `source`, from row `first` on.

    One that the Decoder lacks is all `constant`.
    """

    name: str
    source: str
    size: tuple[int, ...]
    first: int = 0
    constant: float | None = None

    @property
    def kind(self) -> str:
        """Such as `attn_q`: the name without its layer and suffix."""
        return self.name.split(".")[-2]


def tensors(shape: Shape, quant: str, layers: Iterable[int] | None = None) -> Iterator[tuple[Tensor, str]]:
    """Each tensor, with the type that llama-quantize gives it. `layers` are the only ones to list."""
    for tensor, wanted in _wanted_types(shape, quant, layers):
        options = (wanted, _FALLBACKS.get(wanted, wanted), "F16")
        yield tensor, next(option for option in options if tensor.size[-1] % BLOCKS[option][0] == 0)


def _wanted_types(
    shape: Shape, quant: str, layers: Iterable[int] | None = None
) -> Iterator[tuple[Tensor, str]]:
    """Each tensor, with the type that it has if its rows hold whole blocks."""
    usual, width, arch = QUANTS[quant], shape.d_model, architecture(shape)
    output = "Q6_K" if usual.startswith(("Q4", "Q5")) else usual
    yield (
        Tensor("token_embd.weight", "embedding.weight", (shape.vocab, width)),
        (output if shape.tied else usual),
    )
    if shape.positions:
        yield Tensor("position_embd.weight", "positions.weight", (shape.positions, width)), "F32"
    for index in range(shape.depth) if layers is None else layers:
        for tensor in _layer_tensors(arch, shape.layers[index], shape.sites[index]):
            named = Tensor(f"blk.{index}.{tensor.name}", f"blocks.{index}.{tensor.source}", *tensor[2:])
            is_matrix = (
                len(tensor.size) > 1 and tensor.name.endswith("weight") and tensor.kind != "ffn_gate_inp"
            )
            yield named, _matrix_type(shape, arch, quant, tensor.kind, index) if is_matrix else "F32"
    for tensor in _norm("output_norm", "norm", width, shape.family == "gpt2"):
        yield tensor, "F32"
    if not shape.tied:
        yield Tensor("output.weight", "head.weight", (shape.vocab, width)), output


def _layer_tensors(arch: str, layer: Layer, site: Site) -> Iterator[Tensor]:
    width, traits = layer.width, site.traits
    if traits.pre_norms:
        yield from _norm("attn_norm", "attention_norm", width, site.gpt2)
    if isinstance(layer.attention, LatentAttentionPart):
        yield from _latent_tensors(layer.attention, width)
    else:
        yield from _attention_tensors(arch, layer, site)
    if traits.post_norms:
        yield from _norm("post_attention_norm", "attention_post_norm", width, False)
        yield from _norm("post_ffw_norm", "ff_post_norm", width, False)
    if traits.pre_norms:
        name = "post_attention_norm" if arch in ("gpt-oss", "glm4moe") else "ffn_norm"
        yield from _norm(name, "ff_norm", width, site.gpt2)
    if layer.experts > 1:
        yield from _expert_tensors(arch, layer, site)
        return
    pieces = {"ffn_gate": layer.d_ff, "ffn_up": layer.d_ff}
    if site.gpt2 or arch == "phi3":
        pieces = {"ffn_up": layer.d_ff if site.gpt2 else 2 * layer.d_ff}
    yield from _linear(pieces, "ff.up", width, site.gpt2)
    yield from _linear({"ffn_down": width}, "ff.down", layer.d_ff, site.gpt2)


def _attention_tensors(arch: str, layer: Layer, site: Site) -> Iterator[Tensor]:
    queries, keys = layer.heads * layer.head_dim, layer.kv_heads * layer.head_dim
    qkv = {"attn_q": queries, "attn_k": keys, "attn_v": keys}
    if arch in ("gpt2", "gptneox", "openelm", "phi3"):
        qkv = {"attn_qkv": queries + 2 * keys}
    yield from _linear(qkv, "attention.qkv", layer.width, site.gpt2 or site.qkv_bias)
    yield from _linear({"attn_output": layer.width}, "attention.out", queries, site.out_bias)
    if site.qk_norm:
        for name, size in zip("qk", layer.attention.qk_norm_sizes(site), strict=True):
            yield from _norm(f"attn_{name}_norm", f"attention.{name}_norm", size, False)
    if site.traits.sinks:
        yield Tensor("attn_sinks.weight", "attention.sinks", (layer.heads,))
    elif arch == "granite_swa":  # which always has them
        yield Tensor("attn_sinks.weight", "", (layer.heads,), constant=_NO_SINK)


def _latent_tensors(part: LatentAttentionPart, width: int) -> Iterator[Tensor]:
    heads, rank = part.heads, part.kv_rank
    queries = {"attn_q_a": part.q_rank} if part.q_rank else {"attn_q": part.query_size}
    yield from _linear(queries | {"attn_kv_a_mqa": rank + part.rope_dim}, "attention.down", width, False)
    if part.q_rank:
        yield from _norm("attn_q_a_norm", "attention.q_norm", part.q_rank, False)
        yield from _linear({"attn_q_b": part.query_size}, "attention.q_up", part.q_rank, False)
    yield from _norm("attn_kv_a_norm", "attention.kv_norm", rank, False)
    yield Tensor("attn_k_b.weight", "attention.kv_up.weight", (heads, rank, part.head_dim))
    yield Tensor(
        "attn_v_b.weight", "attention.kv_up.weight", (heads, part.v_dim, rank), heads * part.head_dim
    )
    yield from _linear({"attn_output": width}, "attention.out", heads * part.v_dim, False)


def _expert_tensors(arch: str, layer: Layer, site: Site) -> Iterator[Tensor]:
    experts, width, d_ff, biased = layer.experts, layer.width, layer.d_ff, site.traits.expert_bias
    yield from _linear({"ffn_gate_inp": experts}, "ff.router", width, biased)
    matrices = [
        ("gate", "up", d_ff, width, 0),
        ("up", "up", d_ff, width, d_ff),
        ("down", "down", width, d_ff, 0),
    ]
    for name, source, rows, inputs, first in matrices:
        yield Tensor(f"ffn_{name}_exps.weight", f"ff.{source}", (experts, rows, inputs), first)
    for name, source, rows, _, first in matrices if biased else ():
        yield Tensor(f"ffn_{name}_exps.bias", f"ff.{source}_bias", (experts, rows), first)
    if arch == "glm4moe":
        yield Tensor("exp_probs_b.bias", "", (experts,), constant=0.0)
    if shared := layer.shared_d_ff:
        yield from _linear({"ffn_gate_shexp": shared, "ffn_up_shexp": shared}, "ff.shared.up", width, False)
        yield from _linear({"ffn_down_shexp": width}, "ff.shared.down", shared, False)


def _norm(name: str, source: str, size: int, bias: bool) -> Iterator[Tensor]:
    for suffix in ("weight", "bias") if bias else ("weight",):
        yield Tensor(f"{name}.{suffix}", f"{source}.{suffix}", (size,))


def _linear(pieces: dict[str, int], source: str, inputs: int, bias: bool) -> Iterator[Tensor]:
    """A matrix of the Decoder, split into pieces of so many rows."""
    for suffix in ("weight", "bias") if bias else ("weight",):
        first = 0
        for name, rows in pieces.items():
            size = (rows, inputs) if suffix == "weight" else (rows,)
            yield Tensor(f"{name}.{suffix}", f"{source}.{suffix}", size, first)
            first += rows


def _matrix_type(shape: Shape, arch: str, quant: str, kind: str, index: int) -> str:
    """llama-quantize spends more bits on some matrices. Two of its rules are meant for well-known models."""
    usual, depth, first = QUANTS[quant], shape.depth, shape.layers[0]
    if BLOCKS[usual][0] == 1:
        return usual
    is_value = kind in ("attn_v", "attn_qkv")
    if shape.layers[-1].experts == 8:  # as in Mixtral
        if is_value or kind == "attn_k":
            return "Q8_0"
        if kind == "attn_output" and usual == "Q4_K":
            return "Q5_K"
    if quant.endswith("_k_m") and _is_sensitive(index, depth) and (is_value or kind.startswith("ffn_down")):
        return "Q6_K"
    like_70b = depth == 80 and (
        arch in ("qwen2", "deci") or (arch == "llama" and first.heads > first.kv_heads)
    )
    return "Q5_K" if is_value and like_70b and usual == "Q4_K" else usual


def _is_sensitive(index: int, depth: int) -> bool:
    return index < depth // 8 or index >= 7 * depth // 8 or (index - depth // 8) % 3 == 2


def stored_bytes(values: int, kind: str) -> int:
    count, size = BLOCKS[kind]
    return values // count * size


class _Sizes(NamedTuple):
    file: int
    layers: int
    unembedding: int


@lru_cache(maxsize=1024)  # the cost model asks for each shape many times
def _sizes(shape: Shape, quant: str) -> _Sizes:
    file = (
        _HEADER_BYTES + _BYTE_TOKEN_BYTES * min(shape.vocab, 256) + _TOKEN_BYTES * max(shape.vocab - 256, 0)
    )
    # Of the layers whose tensors have the same types, sizes and lengths of name, only the first is listed.
    firsts: dict[object, int] = {}
    copies = Counter(
        firsts.setdefault((layer, _is_sensitive(index, shape.depth), len(str(index))), index)
        for index, layer in enumerate(shape.layers)
    )
    layers = unembedding = 0
    for tensor, kind in tensors(shape, quant, copies):
        size, in_layer = stored_bytes(math.prod(tensor.size), kind), tensor.name.startswith("blk.")
        count = copies[int(tensor.name.split(".")[1])] if in_layer else 1
        entry = 24 + len(tensor.name) + 8 * len(tensor.size)  # in the file's index
        file += count * (entry + round_up(size, _ALIGNMENT))
        if in_layer:
            layers += count * size
        elif tensor.source in ("embedding.weight", "head.weight"):  # the head comes last, if there is one
            unembedding = size
    return _Sizes(file, layers, unembedding)


def file_bytes(shape: Shape, quant: str) -> int:
    """With a tokenizer of the usual size for the vocabulary."""
    return _sizes(shape, quant).file


def bytes_per_weight(shape: Shape, quant: str) -> tuple[float, float]:
    """In the layers, and in the unembedding."""
    sizes = _sizes(shape, quant)
    return sizes.layers / shape.params.non_embedding, sizes.unembedding / shape.vocab / shape.d_model


def fallback_notes(shape: Shape, quant: str) -> Iterator[str]:
    """What is lost to rows that do not hold whole blocks, if anything."""
    layouts = zip(tensors(shape, quant), _wanted_types(shape, quant), strict=True)
    fallen = [(tensor, kind, wanted) for (tensor, kind), (_, wanted) in layouts if kind != wanted]
    if not fallen:
        return
    values, wasted = 0, 0
    for tensor, kind, wanted in fallen:
        count = math.prod(tensor.size)
        values, wasted = values + count, wasted + stored_bytes(count, kind) - stored_bytes(count, wanted)
    rows = " and ".join(f"{length:,}" for length in sorted({tensor.size[-1] for tensor, _, _ in fallen})[:3])
    block = max(BLOCKS[wanted][0] for _, _, wanted in fallen)
    types = ", ".join(sorted({kind for _, kind, _ in fallen}))
    yield (
        f"Rows of {rows} weights are not multiples of {block}, so {values / shape.params.total:.0%} of the "
        f"weights fall back to wider types ({types}). That wastes {format_quantity(wasted, 'bytes')}, "
        f"{wasted / file_bytes(shape, quant):.0%} of the file, and slows decoding, which reads every byte."
    )
