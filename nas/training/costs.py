"""How a run's steps are taken, and their work and memory. Plans use this too, so it loads no PyTorch."""

import math
from collections import Counter
from functools import lru_cache

from nas.settings import Mode, Proxy
from nas.shape import Shape
from nas.shape.parts.experts import ExpertsPart
from nas.training.batches import phases

# With a large vocabulary, a batch's logits would outweigh the model many times over, so the loss is taken
# in chunks. Compiled code keeps no float32 copy of them.
CHUNK_LOGITS, COMPILED_CHUNK_LOGITS = 2**26, 2**28
# Per parameter: weights, gradients and the optimiser's state, all in float32.
TRAINING_BYTES = 16
# What compiling saves: the bytes that separate kernels move for a token, per unit of a layer's width and
# per logit. It costs some 15 s for each distinct layer and for the loss, in which a GPU moves this much.
UNFUSED_LAYER_BYTES, UNFUSED_LOGIT_BYTES = 300, 16
COMPILING_SECONDS, _COMPILING_BYTES = 15, 4e13
# A micro-batch with this many tokens times width fills any GPU.
_FULL_MICRO_BATCH = 2**24
# The share of a GPU's memory that is planned. The rest allows for fragmentation and for the estimate's error.
PLANNED_MEMORY = 0.7
NEWTON_SCHULZ_STEPS = 5
_RATE_POWER, _MOST_RATE_SCALE = 1 / 8, 2.0


def unfused_bytes(shape: Shape) -> int:
    """For a token, beyond what compiled code moves."""
    return UNFUSED_LAYER_BYTES * sum(shape.widths) + UNFUSED_LOGIT_BYTES * shape.vocab


def compilations(shape: Shape) -> int:
    return len(set(shape.layers)) + 1


def step_mode(shape: Shape, proxy: Proxy, tokens: float) -> Mode:
    """How the steps of a run of so many tokens are taken. It is never "auto"."""
    if proxy.mode != "auto":
        return proxy.mode
    if proxy.device == "cpu":
        return "eager"
    return "compiled" if unfused_bytes(shape) * tokens > _COMPILING_BYTES * compilations(shape) else "graph"


def micro_batch_rows(shape: Shape, proxy: Proxy, mode: Mode, memory: float | None = None) -> int:
    """The most rows in a micro-batch, given a GPU's `memory`.

    Compiled code serves one size, so that is at most the ramp's first batch, and mostly divides the others.
    """
    sizes = [rows for _, rows in phases(proxy, 0)]
    rows = sizes[0] if mode == "compiled" else sizes[-1]
    while memory is not None and rows > 1:
        oversized = rows * proxy.context * shape.mean_width > _FULL_MICRO_BATCH
        if not oversized and training_bytes(shape, proxy, rows) <= PLANNED_MEMORY * memory:
            break
        rows = -(-rows // 2)
    return rows


def training_bytes(shape: Shape, proxy: Proxy, rows: int) -> int:
    """Roughly the most memory that tensors hold in a step whose micro-batches have so many rows."""
    tokens, on_cpu = rows * proxy.context, proxy.device == "cpu"
    saved = sum(12 * layer.width + 5 * layer.active_d_ff for layer in shape.layers)
    logits = min(tokens * shape.vocab, max(CHUNK_LOGITS, shape.vocab))
    # On a GPU, most activations are in bfloat16, and so are copies of the weights.
    per_weight, per_value, per_logit = (TRAINING_BYTES, 4, 8) if on_cpu else (TRAINING_BYTES + 2, 3, 16)
    return per_weight * shape.params.total + per_value * saved * tokens + per_logit * logits


@lru_cache(maxsize=4096)
def muon_work(shape: Shape) -> tuple[int, int]:
    """About the FLOPs of Muon's step, and how many sizes of matrix it stacks."""
    matrices: Counter[tuple[int, int]] = Counter()
    for layer, site in zip(shape.layers, shape.sites, strict=True):
        attention, part = layer.attention, layer.feed_forward
        if layer.kv_rank:
            matrices.update(attention.matrices(site))
        else:
            queries, keys = layer.heads * layer.head_dim, layer.kv_heads * layer.head_dim
            matrices.update([(site.reads, queries), (queries, site.width), *[(site.reads, keys)] * 2])
        shared = part.shared_d_ff if isinstance(part, ExpertsPart) else 0
        for d_ff, count in ((layer.d_ff, layer.experts), (shared, shared > 0)):
            matrices[site.width, d_ff] += count * (2 if site.gated else 1)
            matrices[d_ff, site.writes] += count
    flops = sum(count * min(size) ** 2 * (4 * max(size) + 2 * min(size)) for size, count in matrices.items())
    return NEWTON_SCHULZ_STEPS * flops, len(+matrices)


def rate_scale(batch_tokens: int) -> float:
    """What an automatic plan multiplies the learning rates by.

    For one shape, the best rate grows about as the cube root of the batch. But a larger batch comes with a
    larger proxy, whose best rate is lower, and too high a rate costs far more than too low a one.
    """
    return round(min(math.pow(batch_tokens / Proxy.batch_tokens, _RATE_POWER), _MOST_RATE_SCALE), 2)
