"""Extrapolating the loss of full-size candidates from a few small, short runs of each.

The model is hierarchical. All candidates share an irreducible loss and two power laws, in size and in tokens.
Each has its own factors and exponents, with priors that keep them near the shared ones.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from nas.errors import BadInput
from nas.pareto.estimate import Noise
from nas.scaling.form import VARIED
from nas.scaling.solver import Array, LeastSquares, interval
from nas.units import NORMAL_MARGIN

Id = TypeVar("Id", bound=Hashable)

MIN_POINTS = 4
_FAR = 30
_DRAWS = 200
_NOISE = Noise(0.004, 2)
# Prior means and deviations of the logarithms of the irreducible loss, both factors and both exponents.
_SHARED = [
    (math.log(median), sd) for median, sd in ((0.45, 0.6), (0.25, 1), (0.25, 1), (0.3, 0.5), (0.35, 0.5))
]
# The standard deviations of a candidate's departures from the last four.
_OWN = (0.12, 0.2, 0.08, 0.08)
# A residual that all candidates share, as Gaussian bumps on a grid. As noise, it would blur their gaps.
_BUMPS, _BUMP_SD = 3, 0.006
# The error of log loss per e-fold beyond the ladder.
_DRIFT = 0.012


class Point(NamedTuple, Generic[Id]):
    """One run of a candidate's proxy. `params` leaves out the embeddings. Each seed is a point."""

    candidate: Id
    params: float
    tokens: float
    loss: float


class Target(NamedTuple):
    """A candidate's real size, without embeddings, and the length of its real run."""

    params: float
    tokens: float


class Prediction(NamedTuple):
    """A loss, with its 90% interval."""

    loss: float
    low: float
    high: float


@dataclass(frozen=True)
class Extrapolation(Generic[Id]):
    candidates: Mapping[Id, Prediction]
    warnings: list[str]


def extrapolate_ladder(points: Iterable[Point[Id]], targets: Mapping[Id, Target]) -> Extrapolation[Id]:
    """Predict each candidate's loss at its target.

    Points of candidates without a target still inform the shared constants.
    """
    points = list(points)
    _check(points, targets)
    names = list(dict.fromkeys(point[0] for point in points))
    logs, asked = np.log([point[1:] for point in points]), np.log(list(targets.values()))
    inputs, level = logs[:, :2], logs[:, 2].mean()
    ladder = _Curves(inputs, [names.index(point[0]) for point in points], len(names), inputs)
    goal = _Curves(asked, [names.index(name) for name in targets], len(names), inputs)
    prior = np.array([*_SHARED, *[(0, sd) for sd in _OWN for _ in names], *[(0, _BUMP_SD)] * _BUMPS**2]).T
    problem = LeastSquares(ladder, logs[:, 2] - level, np.ones(len(points)), *prior)
    best, noise = problem.fit(_NOISE)
    draws = problem.sample_posterior(best, noise, _DRAWS, np.random.default_rng(0))
    fits = goal(np.vstack([best, draws]))[0] + level

    beyond = np.maximum(np.maximum(asked - inputs.max(0), inputs.min(0) - asked), 0)
    distance = np.linalg.norm(beyond, axis=1)
    low, high = np.exp(interval(fits[0], fits[1:], np.hypot(NORMAL_MARGIN * _DRIFT * distance, noise.margin)))
    figures = np.column_stack([np.exp(fits[0]), low, high])
    return Extrapolation(
        {name: Prediction(*row) for name, row in zip(targets, figures.tolist(), strict=True)},
        list(_warnings(inputs, asked, beyond.max(0), noise)),
    )


class _Curves:
    """Log loss and its gradients at rows of log size and log tokens. `owners` gives each row's candidate."""

    def __init__(self, inputs: Array, owners: Sequence[int], candidates: int, ladder: Array) -> None:
        self.offsets, self.own = inputs - ladder.mean(0), np.eye(candidates)[list(owners)]
        steps = (inputs - ladder.min(0)) / np.maximum(np.ptp(ladder, axis=0), 1) * (_BUMPS - 1)
        size, tokens = np.exp(-((steps.T[..., None] - np.arange(_BUMPS)) ** 2))
        self.bumps = (size[:, :, None] * tokens[:, None]).reshape(len(inputs), -1)

    def __call__(self, constants: Array) -> tuple[Array, Array]:
        fits, (rows, candidates) = len(constants), self.own.shape
        shared, own, bumps = np.split(constants, [len(_SHARED), -(_BUMPS**2)], axis=1)
        by_row = shared[:, None, 1:] + self.own @ own.reshape(fits, len(_OWN), candidates).mT
        powers = -np.exp(by_row[..., 2:]) * self.offsets
        irreducible, terms = np.exp(shared[:, None, :1]), np.exp(by_row[..., :2] + powers)
        total = irreducible + terms.sum(-1, keepdims=True)
        slopes = np.concatenate([terms, terms * powers], axis=-1) / total
        gradients = [
            irreducible / total,
            slopes,
            (slopes[..., None] * self.own[:, None]).reshape(fits, rows, -1),
            np.broadcast_to(self.bumps, (fits, *self.bumps.shape)),
        ]
        return np.log(total[..., 0]) + bumps @ self.bumps.T, np.concatenate(gradients, axis=-1)


def _check(points: Sequence[Point[Id]], targets: Mapping[Id, Target]) -> None:
    for name, *numbers in (*points, *((name, *target) for name, target in targets.items())):
        if not all(0 < number < math.inf for number in numbers):  # type: ignore[operator]
            raise BadInput(f"candidate {name!r}: sizes, tokens and losses must be above zero, not {numbers}")
    sizes: dict[Id, list[float]] = {}
    for name, params, _, _ in points:
        sizes.setdefault(name, []).append(math.log(params))
    if untrained := [name for name in targets if name not in sizes]:
        raise BadInput(f"candidate {untrained[0]!r} has a target but no run; train it, or leave it out")
    if len({point[:3] for point in points}) < MIN_POINTS or max(map(np.ptp, sizes.values())) < VARIED:
        raise BadInput(
            f"too little data: a ladder needs at least {MIN_POINTS} distinct runs, and a candidate that was "
            "trained at two sizes"
        )


def _warnings(inputs: Array, asked: Array, beyond: Array, noise: Noise) -> Iterator[str]:
    far = [
        f"{math.exp(log):,.0f} times in {name}"
        for name, log in zip(("size", "tokens"), beyond, strict=True)
        if log > math.log(_FAR)
    ]
    if far:
        yield f"The target is far beyond the ladder ({' and '.join(far)}), so the losses are rough guesses."
    ratios, wanted = np.exp(inputs @ [-1, 1]), math.exp(np.median(asked @ [-1, 1]))
    if not ratios.min() / 3 <= wanted <= ratios.max() * 3:
        yield (
            f"The target trains on {wanted:,.4g} tokens per parameter, and the ladder on {ratios.min():,.4g} "
            f"to {ratios.max():,.4g}. Short runs are biased toward shallow shapes."
        )
    basis = np.vander(inputs[:, 0] - inputs[:, 0].mean(), 2)
    if np.ptp(inputs[:, 1] - basis @ np.linalg.lstsq(basis, inputs[:, 1])[0]) < VARIED:
        yield "The ladder has one length at each size, so what more tokens bring is assumed, not measured."
    if noise.sd > 0.02:
        yield f"The runs lie {noise.sd:.1%} off the curves; look for one that diverged, or train longer."
