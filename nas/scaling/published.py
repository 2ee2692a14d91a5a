"""What published runs say about shapes, and the constants that benchmarks/full_size_fit.py fits to them."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from nas.scaling.features import Features
from nas.scaling.solver import Array

CONSTANTS = Path(__file__).with_name("published.json")
CREDIT = (
    "Depth, width and tokens: Gemstones (McLeish et al., arXiv 2502.06857, MIT licence). Experts: the runs "
    "of Clark et al. (github.com/google-deepmind/scaling_laws_for_routing, CC-BY-4.0). d_ff: Scaling Laws "
    "Meet Model Architecture (arXiv 2510.18245)."
)
# A Gemstones model has BLOCK x depth x width^2 + EMBEDDING x width parameters.
BLOCK, EMBEDDING = 15, 2 * 50_304
# The law's variables are relative to these.
_ASPECT, _PARAMS, _TOKENS = 38.4, 3e8, 5e10
# The best aspect ratio grows with size. Beyond the runs it does so at this share of that rate, which keeps
# it near those of production models, where the full rate would make a 400B model 20 layers deep.
_RATE_BEYOND = 0.5


@dataclass(frozen=True)
class Published:
    """The fitted constants.

    Attributes:
        law: Those of `log_loss`.
        params, tokens: The range of the runs.
        slope: Those of `token_slope`.
        experts: Those of `effective_size`.
        error: How far off the law was on size classes that it had not seen. See `Prior.error`.
        proxies: How proxies departed from the published runs. See `Evidence`.
    """

    law: Sequence[float]
    params: Sequence[float]
    tokens: Sequence[float]
    slope: Sequence[float]
    experts: Sequence[float]
    error: Mapping[str, float]
    proxies: Mapping[str, float]

    @staticmethod
    @cache
    def shipped() -> "Published":
        return Published(**json.loads(CONSTANTS.read_text()))

    def log_loss(self, aspect: Array, params: Array, tokens: Array | float) -> Array:
        """The log loss of Gemstones models, from the logarithms of their aspect ratio, size and tokens.

        The loss is a floor plus a soft maximum of two power laws, in size and in tokens. That part is
        multiplied by a parabola in the aspect ratio, whose lowest point moves toward wider shapes in larger
        models, and early in the training of small ones.
        """
        floor, by_size, size_power, by_tokens, tokens_power, softness, *parabola = self.law
        tilt, curvature, tilt_by_size, tilt_early = parabola
        aspect, size = aspect - math.log(_ASPECT), params - math.log(_PARAMS)
        size_term, tokens_term = -size_power * size, -tokens_power * (tokens - math.log(_TOKENS))
        reducible = np.logaddexp(softness * (by_size + size_term), softness * (by_tokens + tokens_term))
        size = size - (1 - _RATE_BEYOND) * np.maximum(params - math.log(self.params[1]), 0)
        slope = tilt + tilt_by_size * size + tilt_early * np.exp(size_term + tokens_term)
        return np.asarray(
            np.log(floor + np.exp(reducible / softness + aspect * (slope + curvature * aspect)))
        )

    def token_slope(self, params: Array, tokens: Array) -> Array:
        """How fast the log loss falls with the log tokens, from the logarithms of size and tokens.

        It has a fit of its own, since that of `log_loss` cares little for what all shapes have in common.
        """
        level, by_size, by_tokens = self.slope
        tokens = np.maximum(tokens, math.log(self.tokens[0])) - math.log(_TOKENS)
        return np.asarray(np.exp(level + by_size * (params - math.log(_PARAMS)) + by_tokens * tokens))

    def effective_size(self, shapes: Features) -> Array:
        """The log size of a dense model that is as good. Each doubling of the experts adds less."""
        power, saturation = self.experts
        return np.asarray(shapes.size + power * shapes.sparsity / (1 + saturation * shapes.sparsity))


def ff_factor(log_ratio: Array | float) -> Array:
    """The log of the published factor on the loss, by the feed-forward parameters over attention's."""
    return np.asarray(np.log(0.3870 + 0.0063 * log_ratio + 0.0065 * np.exp(-log_ratio)))
