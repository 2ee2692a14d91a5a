"""Stand-ins: a sample of the layers of a model that is too large to time whole."""

from dataclasses import replace

from nas.plugins import Runtime
from nas.settings import Serving
from nas.shape import Shape

# Several times any CPU cache. Smaller weights would stay in the cache, and the time would be too low.
STACK_BYTES = 2 * 2**30
# One model's share of a device's memory. The reference takes as much, and on the CPU so may other workers.
_SHARE = {"cpu": 0.25, "cuda": 0.4}


def allowance(memory: int, serving: Serving) -> int:
    return int(_SHARE[serving.device] * memory)


def served_bytes(shape: Shape, runtime: Runtime) -> int:
    return runtime.weight_bytes(shape) + runtime.cache_bytes(shape)


def stand_in(shape: Shape, runtime: Runtime, allowed: int) -> Shape:
    """The shape if it fits in `allowed` bytes, or else some of its layers and that share of its vocabulary.

    The shape's time is then the stand-in's, times the ratio of their FLOPs. At least one layer is kept.
    """
    serving, whole = runtime.serving, served_bytes(shape, runtime)
    if whole <= allowed:
        return shape
    # On a CPU, a larger stand-in takes much longer to time for little gain.
    wanted = min(allowed, STACK_BYTES) if serving.device == "cpu" else allowed
    count = max(1, int(shape.depth * wanted / whole))

    def flops(part: Shape) -> int:
        return replace(part, vocab=1, resize="carry").flops_per_token(serving.context)

    # Evenly spaced in order of size, so that wide and narrow layers keep their shares.
    by_size = sorted(
        range(shape.depth),
        key=lambda at: flops(replace(shape, layers=shape.layers[at : at + 1], resize="carry")),
    )
    chosen = sorted(by_size[(2 * rank + 1) * shape.depth // (2 * count)] for rank in range(count))
    part = replace(shape, layers=tuple(shape.layers[at] for at in chosen), resize="carry")
    return replace(part, vocab=max(1, round(shape.vocab * flops(part) / flops(shape))))
