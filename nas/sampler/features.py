"""A shape as numbers that loss and speed depend on, whichever space made it."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from nas.shape import Shape

Array = NDArray[np.float64]

# A feature that varies by less than this (most are logarithms) is not stretched to look important.
LEAST_SPREAD = 0.2
# The first few features count in full until data says otherwise, and the rest by this much.
MAJOR, MINOR_WEIGHT = 3, 0.5


def describe(shape: Shape) -> list[float]:
    layers, depth = shape.layers, shape.depth
    widths = np.log(shape.widths)
    relative = widths - math.log(shape.mean_width)
    ff_ratios = np.log([layer.d_ff * layer.active_experts / layer.width for layer in layers])
    return [
        math.log(depth),
        1 / depth,  # the second layer matters far more than the tenth
        math.log(shape.params.active - shape.params.embedding),
        math.log(shape.mean_width),
        math.log(shape.d_model),
        math.log(shape.kv_values_per_token),
        ff_ratios.mean(),
        relative.std(),
        relative[0],
        relative[-1],
        ff_ratios[-1] - ff_ratios[0],
        math.log(sum(layer.head_dim for layer in layers) / depth),
        math.log(sum(layer.heads / layer.kv_heads for layer in layers) / depth),
        math.log(sum(layer.experts / layer.active_experts for layer in layers) / depth),
        math.log(sum(layer.cached_tokens(2**14) for layer in layers) / depth),
        shape.tied,
        shape.resize == "pad",
        shape.family == "gpt2",
        shape.qk_norm,
    ]


class Features:
    """Features scaled by how much they vary among `typical` shapes, less those that never do."""

    def __init__(self, typical: Sequence[Shape]) -> None:
        self._described: dict[str, Array] = {}
        raw = self._raw(typical)
        self._centre, spread = raw.mean(axis=0), raw.std(axis=0)
        self._scale = np.hypot(spread, LEAST_SPREAD)
        self._varying = spread > 1e-9
        self._varying[:MAJOR] = True
        self._weights = np.where(np.arange(len(spread)) < MAJOR, 1.0, MINOR_WEIGHT)

    def __call__(self, shapes: Sequence[Shape]) -> Array:
        scores = (self._raw(shapes) - self._centre) / self._scale
        return np.asarray((scores * self._weights)[:, self._varying])

    def _raw(self, shapes: Sequence[Shape]) -> Array:
        for shape in shapes:
            if shape.id not in self._described:
                self._described[shape.id] = np.array(describe(shape), dtype=float)
        return np.array([self._described[shape.id] for shape in shapes])
