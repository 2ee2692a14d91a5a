"""The inputs of the Gaussian processes: numbers that describe a shape, whichever space made it."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from nas.shape import Shape

Array = NDArray[np.float64]

# A floor on a feature's scale, so that one which hardly varies is not magnified. Most are logarithms.
MIN_SCALE = 0.2
# The prior relevance is 1 for the first MAJOR features, and MINOR_WEIGHT for the rest.
MAJOR, MINOR_WEIGHT = 3, 0.5


def describe(shape: Shape) -> list[float]:
    layers, depth = shape.layers, shape.depth
    widths = np.log(shape.widths)
    relative = widths - math.log(shape.mean_width)
    ff_ratios = np.log([max(layer.active_d_ff, 1) / layer.width for layer in layers])
    return [
        math.log(depth),
        1 / depth,  # the second layer matters far more than the tenth
        math.log(shape.params.active - shape.params.embedding),
        math.log(shape.mean_width),
        math.log(shape.d_model),
        math.log(max(shape.kv_values_per_token, 1)),
        ff_ratios.mean(),
        relative.std(),
        relative[0],
        relative[-1],
        ff_ratios[-1] - ff_ratios[0],
        math.log(sum(layer.head_dim for layer in layers) / depth),
        math.log(sum(layer.attention.compression for layer in layers) / depth),
        math.log(sum(layer.experts / layer.active_experts for layer in layers) / depth),
        math.log(max(sum(layer.cached_tokens(2**14) for layer in layers) / depth, 1)),
        shape.tied,
        shape.resize == "pad",
        shape.family == "gpt2",
        shape.qk_norm,
        sum(layer.window is not None for layer in layers) / depth,
        sum(math.log(layer.window or 2**14) for layer in layers) / depth,
        sum(layer.kv_rank is not None for layer in layers) / depth,
        sum(layer.shared_d_ff / layer.active_d_ff for layer in layers if layer.shared_d_ff) / depth,
        sum(layer.experts == 1 for layer in layers) / depth
        if any(layer.experts > 1 for layer in layers)
        else 0,
    ]


class Features:
    """Standardises features over the `typical` shapes, and drops minor ones that are constant among them."""

    def __init__(self, typical: Sequence[Shape]) -> None:
        self._described: dict[str, Array] = {}
        raw = self._raw(typical)
        self._centre, spread = raw.mean(axis=0), raw.std(axis=0)
        self._scale = np.hypot(spread, MIN_SCALE)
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
