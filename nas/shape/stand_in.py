"""A part of a model that is too large to time whole."""

from dataclasses import replace

from nas.settings import Serving
from nas.shape.shape import Shape
from nas.units import DTYPE_BYTES

# Several times any cache, or the weights would stay in it and the time come out too low.
STACK_BYTES = 2 * 2**30
# Of a device's memory, for one model. The reference takes as much again, and on the CPU so may other jobs.
_SHARE = {"cpu": 0.25, "cuda": 0.4}


def allowance(memory: int, serving: Serving) -> int:
    return int(_SHARE[serving.device] * memory)


def served_bytes(shape: Shape, serving: Serving) -> int:
    """The weights and the KV cache."""
    cache = shape.kv_bytes(serving.context, serving.batch, serving.kv_dtype)
    return shape.params.total * DTYPE_BYTES[serving.dtype] + cache


def stand_in(shape: Shape, serving: Serving, allowed: int) -> Shape:
    """The shape if it takes at most so many bytes. Or else some of its layers, and as much of its vocabulary.

    A step's time is then that of the stand-in, times the ratio of their FLOPs. It has at least one layer.
    """
    if (whole := served_bytes(shape, serving)) <= allowed:
        return shape
    # A CPU is slow enough for a larger stack to cost more time than it is worth.
    wanted = min(allowed, STACK_BYTES) if serving.device == "cpu" else allowed
    count = max(1, int(shape.depth * wanted / whole))

    def flops(part: Shape) -> int:
        return replace(part, vocab=1, resize="carry").flops_per_token(serving.context)

    # One from the middle of each run of layers, by size, so that wide and narrow ones keep their shares.
    by_size = sorted(
        range(shape.depth),
        key=lambda at: flops(replace(shape, layers=shape.layers[at : at + 1], resize="carry")),
    )
    chosen = sorted(by_size[(2 * each + 1) * shape.depth // (2 * count)] for each in range(count))
    part = replace(shape, layers=tuple(shape.layers[at] for at in chosen), resize="carry")
    return replace(part, vocab=max(1, round(shape.vocab * flops(part) / flops(shape))))
