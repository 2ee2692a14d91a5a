"""The ways in which shapes differ, and how errors in their predicted loss are correlated along each."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from nas.scaling.features import Features
from nas.scaling.solver import Array

# The variance of the error between two shapes grows with this power of their distance. At 2 the error would
# be linear in a knob, and at 1 a random walk.
_ROUGHNESS = 1.5


class Knob(NamedTuple):
    """One way in which shapes differ.

    Attributes:
        place: Gives the shapes' coordinates. One unit matters about as much as an e-fold in aspect ratio.
        sd: The prior's error over one unit, in % of the loss. None if it is fitted, and otherwise assumed.
        covered: Published runs say something about it.
        needs: What a proxy must have in common with its target to show it.
    """

    place: Callable[[Features], Array]
    sd: float | None
    covered: bool = False
    needs: str | None = None


KNOBS: Mapping[str, Knob] = {
    "aspect": Knob(lambda shapes: shapes.aspect, None, covered=True),
    "size": Knob(lambda shapes: shapes.size, None, covered=True),
    "d_ff": Knob(lambda shapes: shapes.ff_ratio, 0.4, covered=True),
    "experts": Knob(lambda shapes: shapes.sparsity, 0.6, covered=True),
    "KV heads": Knob(lambda shapes: shapes.kv_ratio, 0.7, needs="context"),
    "windows": Knob(lambda shapes: shapes.hidden_context, 0.7, needs="context"),
    "latent attention": Knob(lambda shapes: shapes.latent, 0.7, needs="context"),
    "shared experts and dense layers": Knob(lambda shapes: 2 * shapes.unrouted, 0.5),
    "head size": Knob(lambda shapes: shapes.head_dim / 2, 0.6),
    "width schedules": Knob(lambda shapes: np.column_stack([2 * shapes.schedule, shapes.embedding]), 0.9),
    "tied embeddings": Knob(lambda shapes: shapes.tied, 0.7, needs="vocabulary"),
    "the vocabulary": Knob(lambda shapes: 4 * shapes.vocab, 0.7, needs="vocabulary"),
    "norms and biases": Knob(lambda shapes: shapes.options, 0.7),
}

ASSUMED_SDS = {name: knob.sd for name, knob in KNOBS.items() if knob.sd is not None}

# By knob, each shape's coordinates, with the baseline at the origin.
Places = Mapping[str, Array]


def places(shapes: Features, baseline: Features) -> Places:
    return {
        name: (knob.place(shapes) - knob.place(baseline)).reshape(len(shapes), -1)
        for name, knob in KNOBS.items()
    }


def squared_distances(rows: Array, columns: Array) -> Array:
    return np.asarray(
        sum(np.square(row[:, None] - column) for row, column in zip(rows.T, columns.T, strict=True))
    )


def variance(rows: Places, sds: Mapping[str, float]) -> Array:
    """The variance of each shape's error against the baseline, given some knobs' errors over one unit."""
    return np.asarray(sum(sd**2 * _from_origin(rows[name]) for name, sd in sds.items()))


def covariance(rows: Places, columns: Places, sds: Mapping[str, float]) -> Array:
    """The covariances of those errors: a sum of fractional Brownian motions that start at the baseline."""
    total = np.zeros((len(rows["size"]), len(columns["size"])))
    for name, sd in sds.items():
        if (ours := rows[name]).any() and (theirs := columns[name]).any():
            apart = squared_distances(ours, theirs) ** (_ROUGHNESS / 2)
            total += sd**2 * (_from_origin(ours)[:, None] + _from_origin(theirs) - apart) / 2
    return total


def _from_origin(place: Array) -> Array:
    return np.asarray(np.square(place).sum(axis=1) ** (_ROUGHNESS / 2))
