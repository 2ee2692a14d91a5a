"""Fitting factors on the cost model's constants to timings."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from nas.hardware.operations import Array

# The log error of a typical timing. One that is much further off counts for less.
NOISE = 0.05


def fit_factors(
    log_errors: Callable[[Mapping[str, float]], Array], spreads: Mapping[str, float], weight: float = 1.0
) -> dict[str, float]:
    """The factors that best explain some timings, given that each is 1 within its log spread.

    `weight` is the share of an independent timing that each counts for.
    """
    from scipy.optimize import least_squares  # slow to import

    def factors(steps: Array) -> dict[str, float]:
        return {name: math.exp(step * sd) for (name, sd), step in zip(spreads.items(), steps, strict=True)}

    def residuals(steps: Array) -> Array:
        errors = log_errors(factors(steps)) / NOISE
        softened = errors * np.sqrt(2 / (1 + np.sqrt(1 + errors**2)))  # the pseudo-Huber loss, once squared
        return np.concatenate([math.sqrt(weight) * softened, steps])

    return factors(least_squares(residuals, np.zeros(len(spreads)), bounds=(-8, 8), ftol=1e-5).x)


def scaled(constants: Mapping[str, float], *factors: Mapping[str, float]) -> dict[str, float]:
    """The product of these tables, name by name. A name that one lacks counts as 1 there."""
    product = dict(constants)
    for table in factors:
        for name, factor in table.items():
            product[name] = product.get(name, 1.0) * factor
    return product
