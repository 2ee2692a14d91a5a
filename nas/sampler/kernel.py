"""The covariance of a metric between shapes and between rungs, and what is believed of it beforehand."""

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.gaussian_process.kernels import Kernel

from nas.sampler.features import Array

# Every hyperparameter is log-normal, with this median and this deviation of its logarithm.
# Variances are in units of the readings' own.
PRIORS = {
    "trend": (0.15, 1.0),  # variance of a linear trend
    "bend": (0.5, 1.0),  # variance of smooth departures from it
    "reach": (3.0, 0.5),  # their length scale
    "quirk": (0.02, 1.2),  # variance that is a shape's own, at all of its rungs
    "noise": (0.03, 1.2),  # variance that is one reading's own
    "drift": (0.1, 1.0),  # decay of the correlation between rungs, for each e-fold of tokens
    "growth": (1.0, 0.2),  # how much wider shapes lie apart with an e-fold fewer tokens
}
# Timings follow a shape's size far more closely than a training run's outcome does.
STEADY = {"quirk": (0.002, 1.2), "noise": (0.002, 1.2)}
RELEVANCE = (1.0, 0.6)  # of each feature
# Each rung has a level of its own, of which next to nothing is assumed.
LEVEL = 25.0


def prior(features: int, steady: bool = False) -> tuple[Array, Array]:
    """The mean and the deviation of the hyperparameters' logarithms."""
    priors = PRIORS | STEADY if steady else PRIORS
    medians, deviations = np.array([*priors.values(), *[RELEVANCE] * features]).T
    return np.log(medians), deviations


class RungKernel(Kernel):  # type: ignore[misc]
    """(linear + Matern 5/2 + own) over shapes, times an exponential over rungs, plus levels and noise.

    A row is a shape's features, then the logarithm of how many times fewer tokens than the last rung it had.
    """

    def __init__(self, logs: Array) -> None:
        self.logs = logs

    @property
    def theta(self) -> Array:
        return self.logs

    @theta.setter
    def theta(self, logs: Array) -> None:
        self.logs = logs

    @property
    def bounds(self) -> Array:
        mean, deviation = prior(len(self.logs) - len(PRIORS))
        return np.column_stack([mean - 5 * deviation, mean + 4 * deviation])

    def is_stationary(self) -> bool:
        return False

    def diag(self, rows: Array) -> Array:
        return self.within(rows[:, :-1], rows[:, -1], rows[:, -1]) + LEVEL

    def within(self, features: Array, one: Array | float, other: Array | float) -> Array:
        """The covariance of each shape's readings at two rungs, the rungs' levels aside."""
        trend, bend, _, quirk, noise, drift, growth, *relevance = np.exp(self.logs)
        shapes = trend * np.square(features * relevance).sum(axis=1) + bend + quirk + noise * (one == other)
        return np.asarray(shapes * growth ** (one + other) * np.exp(-drift * np.abs(one - other)))

    def __call__(
        self, rows: Array, others: Array | None = None, eval_gradient: bool = False
    ) -> Array | tuple[Array, Array]:
        trend, bend, reach, quirk, noise, drift, growth, *relevance = np.exp(self.logs)
        columns = rows if others is None else others
        x, y = rows[:, :-1] * relevance, columns[:, :-1] * relevance
        apart, summed = np.abs(rows[:, -1:] - columns[:, -1]), rows[:, -1:] + columns[:, -1]
        rungs = np.exp(np.log(growth) * summed - drift * apart)
        far = cdist(x, y) * (5**0.5 / reach)
        decay = bend * rungs * np.exp(-far)
        linear, smooth = trend * rungs * (x @ y.T), decay * (1 + far + far**2 / 3)
        own = quirk * rungs * (far == 0)
        scatter = np.diag(noise * rungs.diagonal()) if others is None else 0.0
        varying = linear + smooth + own + scatter
        covariance: Array = varying + LEVEL * (apart == 0)
        if not eval_gradient:
            return covariance
        slope = decay * (1 + far) / 3
        scalars = [linear, smooth, slope * far**2, own, scatter, -drift * apart * varying, summed * varying]
        by_feature = (2 * trend * rungs)[..., None] * x[:, None] * y
        by_feature -= (slope * 5 / reach**2)[..., None] * np.square(x[:, None] - y)
        return covariance, np.dstack([*scalars, by_feature])
