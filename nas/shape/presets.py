"""Well-known models, as the sizes in their published configs."""

import math
from collections.abc import Mapping

from nas.shape.layer import Layer
from nas.shape.shape import Shape
from nas.units import format_count


def _gpt2(depth: int, width: int, heads: int) -> Shape:
    layers = (Layer(width, 4 * width, heads),) * depth
    return Shape(family="gpt2", vocab=50257, d_model=width, tied=True, layers=layers)


def _llama(depth: int, layer: Layer, vocab: int, rope_base: float, tied: bool = False) -> Shape:
    return Shape(vocab=vocab, d_model=layer.width, tied=tied, layers=(layer,) * depth, rope_base=rope_base)


PRESETS: Mapping[str, Shape] = {
    "gpt2": _gpt2(12, 768, 12),
    "gpt2-medium": _gpt2(24, 1024, 16),
    "gpt2-large": _gpt2(36, 1280, 20),
    "gpt2-xl": _gpt2(48, 1600, 25),
    "smollm2-135m": _llama(30, Layer(576, 1536, 9, 3), 49152, 1e5, tied=True),
    "llama-3.1-8b": _llama(32, Layer(4096, 14336, 32, 8), 128256, 5e5),
    "llama-3.1-70b": _llama(80, Layer(8192, 28672, 64, 8), 128256, 5e5),
    "llama-3.1-405b": _llama(126, Layer(16384, 53248, 128, 8), 128256, 5e5),
    "mixtral-8x7b": _llama(32, Layer(4096, 14336, 32, 8, experts=8, active_experts=2), 32000, 1e6),
}


def nearest_presets(shape: Shape) -> list[str]:
    """Their names, the nearest in size, depth and width first."""

    def place(model: Shape) -> list[float]:
        return [math.log(size) for size in (model.params.non_embedding, model.depth, model.mean_width)]

    own = place(shape)
    return sorted(PRESETS, key=lambda name: math.dist(place(PRESETS[name]), own))


def describe_preset(name: str) -> str:
    """Such as `gpt2 (12 x 768, 124M)`."""
    known = PRESETS[name]
    return f"{name} ({known.depth} x {known.d_model}, {format_count(known.params.total)})"
