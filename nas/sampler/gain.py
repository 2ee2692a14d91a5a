"""The hypervolume that a shape is expected to add to the front, in all and for the tokens that it costs."""

from functools import cache

import moocore
import numpy as np
from scipy.special import ndtr, ndtri
from scipy.stats import qmc

from nas.sampler.features import Array

# The reference point lies this share of the front's extent beyond its worst values.
MARGIN = 0.1
FRONT_SAMPLES = 15
POINTS = 2048
# How a short run may turn out, best first: standard scores, and the probability that each stands for.
_EDGES = np.array([0, 0.01, 0.04, 0.1, 0.2, 0.35, 0.5, 0.7, 1])
_OUTCOMES = np.diff(-np.exp(-(ndtri(_EDGES) ** 2) / 2)) / np.diff(_EDGES) / np.sqrt(2 * np.pi)


def reference_point(mean: Array, deviation: Array, rng: np.random.Generator) -> Array:
    """A point just beyond the worst values of the front that these shapes will probably turn out to have."""
    ends = []
    for _ in range(FRONT_SAMPLES):
        front = moocore.filter_dominated(mean + deviation * rng.standard_normal(mean.shape))
        ends.append([front.min(axis=0), front.max(axis=0)])
    best, worst = np.median(ends, axis=0)
    # A front of one point has no extent.
    extent = np.maximum(worst - best, np.hypot(mean.std(axis=0), deviation.mean(axis=0)))
    return np.asarray(worst + MARGIN * np.where(extent > 0, extent, 1))


@cache
def _unit_points(dimensions: int) -> Array:
    return np.asarray(qmc.Sobol(dimensions, seed=0).random(POINTS)) if dimensions else np.zeros((1, 0))


class Gains:
    """Expected gains of independent normal outcomes, as shares of the front's own hypervolume.

    The integral is exact along the first objective and quasi-random across the others. Above each point
    across, the front reaches some level; a shape gains there if it covers the point and goes lower.
    This costs the same for six objectives as for two, which no exact decomposition does.
    """

    def __init__(self, front: Array, reference: Array, mean: Array, deviation: Array) -> None:
        self._mean, self._deviation = mean[:, 0], deviation[:, 0]
        corner = np.vstack([mean - 2 * deviation, front, reference]).min(axis=0)[1:]
        points = corner + (reference[1:] - corner) * _unit_points(len(corner))
        covered = np.ones((len(points), len(front)), dtype=bool)
        covers = np.ones((len(mean), len(points)))
        for axis, across in enumerate(points.T, 1):
            covered &= front[:, axis] <= across[:, None]
            ahead, unsure = across - mean[:, axis, None], deviation[:, axis] > 0
            covers[~unsure] *= ahead[~unsure] >= 0
            covers[unsure] *= ndtr(ahead[unsure] / deviation[unsure, axis, None])
        levels = np.where(covered, front[:, 0], np.inf).min(axis=1, initial=reference[0])
        order = np.argsort(levels)
        self._levels, firsts = np.unique(levels[order], return_index=True)
        volume = (reference[0] - levels).sum()
        self._weights = np.add.reduceat(covers[:, order], firsts, axis=1) / (volume or 1e-9)
        self.expected = self._gain(self._mean, self._deviation)

    def rates(self, revealed: Array, costs: Array) -> Array:
        """The best gain for the cost that a shape offers, if it may be dropped after one more look.

        `costs[r]` is what is left to pay to finish rung r. A cheap look at an uncertain shape is worth much,
        because the long run is paid for only after a good outcome: this is a Gittins index with one stop.
        """
        best = self.expected / costs[-1]
        for look, cost in zip(revealed, costs, strict=False):
            rest = np.sqrt(np.maximum(self._deviation**2 - look**2, 0))
            gains = np.array([self._gain(self._mean + score * look, rest) for score in _OUTCOMES])
            gained = np.cumsum(gains * np.diff(_EDGES)[:, None], axis=0)
            paid = cost + _EDGES[1:, None] * (costs[-1] - cost)
            best = np.maximum(best, (gained / paid).max(axis=0))
        return np.asarray(best)

    def _gain(self, mean: Array, deviation: Array) -> Array:
        ahead, spread = self._levels - mean[:, None], np.maximum(deviation[:, None], 1e-12)
        scores = np.clip(ahead / spread, -30, 30)
        improvement = ahead * ndtr(scores) + spread * np.exp(-(scores**2) / 2) / np.sqrt(2 * np.pi)
        return np.asarray((self._weights * np.maximum(improvement, 0)).sum(axis=1))
