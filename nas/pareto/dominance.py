"""Fronts, scores and hypervolume. A point is a row of objective values, all to be minimised."""

from collections.abc import Sequence

import numpy as np

Points = Sequence[Sequence[float]]

# Scores are measured from just beyond the best values, so that no weight is ever multiplied by zero.
_MARGIN = 1e-3


def undominated(points: Points) -> list[int]:
    """The indices of the points that no other beats. Equal points all stay."""
    if not points:
        return []
    import moocore  # slow to import, and some queries need no front

    array = np.asarray(points, dtype=float)
    kept = (
        array[:, 0] == array.min()
        if array.shape[1] == 1
        else moocore.is_nondominated(array, keep_weakly=True)
    )
    return [int(index) for index in np.flatnonzero(kept)]


def best(points: Points, weights: Sequence[float], front: Points) -> int:
    """The index of the point whose worst weighted shortfall is least (Chebyshev's score).

    Each objective is scaled to run from 0 at its best on `front` to 1 at its worst. A weighted sum can
    never choose a point in a hollow of the front; this score chooses any point, given the right weights.
    """
    low, span = np.min(front, axis=0), np.ptp(front, axis=0)
    scaled = (np.asarray(points, dtype=float) - low) / np.where(
        span > 0, span, np.maximum(np.abs(low), 1e-12)
    )
    weighted = (scaled + _MARGIN * (span > 0)) * (np.asarray(weights) / max(weights))
    keys = (scaled[:, 0], scaled.sum(1), weighted.sum(1).round(12), weighted.max(1).round(12))
    return int(np.lexsort(keys)[0])


def hypervolume_gain(points: Points, last: int) -> float:
    """The share of the points' hypervolume that only the `last` of them cover."""
    import moocore

    array = np.asarray(points, dtype=float)
    span = np.ptp(array, axis=0)
    scaled = (array - array.min(0)) / np.where(span > 0, span, 1)
    if scaled.shape[1] == 1:
        scaled = np.pad(scaled, ((0, 0), (0, 1)))
    corner = np.full(scaled.shape[1], 1.1)
    return float(
        1 - moocore.hypervolume(scaled[:-last], ref=corner) / moocore.hypervolume(scaled, ref=corner)
    )
