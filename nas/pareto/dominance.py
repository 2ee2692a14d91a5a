"""Fronts, scores and hypervolume. A point is a row of objective values, all to be minimised."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Points = Sequence[Sequence[float]] | NDArray[np.float64]

# Scores are measured from just beyond the best values, so that no weight is ever multiplied by zero.
_MARGIN = 1e-3
# Hypervolumes reach this far beyond the worst values, with the best at 0 and the worst at 1.
CORNER = 1.1


def undominated(points: Points) -> list[int]:
    """The indices of the points that no other beats. Equal points all stay."""
    if not len(points):
        return []
    import moocore  # slow to import, and some queries need no front

    array = np.asarray(points, dtype=float)
    kept = (
        array[:, 0] == array.min()
        if array.shape[1] == 1
        else moocore.is_nondominated(array, keep_weakly=True)
    )
    return np.flatnonzero(kept).tolist()


def ranked(points: NDArray[np.float64], fronts: int) -> NDArray[np.intp]:
    """1 for the front, 2 for the front of the rest, and so on; 0 for the points behind all `fronts`."""
    ranks = np.zeros(len(points), np.intp)
    for rank in range(1, fronts + 1):
        left = np.flatnonzero(ranks == 0)
        ranks[left[undominated(points[left])]] = rank
    return ranks


def _scaled(points: Points, front: Points) -> NDArray[np.float64]:
    """From 0 at each objective's best on the front to 1 at its worst."""
    low, span = np.min(front, axis=0), np.ptp(front, axis=0)
    unit = np.where(span > 0, span, np.maximum(np.abs(low), 1e-12))
    return np.asarray((np.asarray(points, dtype=float) - low) / unit)


def knee(front: Points) -> int:
    """The index of the point with the least sum of scaled objectives, where the front bends most."""
    scaled = _scaled(front, front)
    return int(np.lexsort((scaled[:, 0], scaled.max(1).round(12), scaled.sum(1).round(12)))[0])


def best(points: Points, weights: Sequence[float], front: Points) -> int:
    """The index of the point whose worst weighted shortfall is least (Chebyshev's score).

    A weighted sum can never choose a point in a non-convex part of the front; this score chooses any point,
    given the right weights.
    """
    scaled = _scaled(points, front)
    weighted = (scaled + _MARGIN * (np.ptp(front, axis=0) > 0)) * (np.asarray(weights) / max(weights))
    keys = (scaled[:, 0], scaled.sum(1), weighted.sum(1).round(12), weighted.max(1).round(12))
    return int(np.lexsort(keys)[0])


def hypervolume(points: NDArray[np.float64], low: NDArray[np.float64], span: NDArray[np.float64]) -> float:
    """The volume that the points dominate, with objectives scaled to 0 at `low` and 1 at `low + span`."""
    import moocore

    scaled = (points - low) / np.where(span > 0, span, 1)
    scaled = scaled[(scaled < CORNER).all(1)]
    if not len(scaled) or scaled.shape[1] == 1:
        return float(CORNER - scaled.min(initial=CORNER))
    return float(moocore.hypervolume(scaled, ref=np.full(scaled.shape[1], CORNER)))


def hypervolume_gain(points: Points, last: int) -> float:
    """The share of the points' hypervolume that only the `last` of them cover."""
    array = np.asarray(points, dtype=float)
    scale = array.min(0), np.ptp(array, axis=0)
    return 1 - hypervolume(array[:-last], *scale) / hypervolume(array, *scale)
