"""The optimisation problem, and the observations that a search has made of it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from nas.plugins import Draw, Knob
from nas.plugins.knobs import Value
from nas.plugins.metric import Cost
from nas.plugins.objectives import Goal
from nas.sampler.features import Array
from nas.shape import Shape


class Forecast(NamedTuple):
    """Each shape's mean, and the standard deviations of the error that runs can remove and of the rest."""

    mean: Array
    sd: Array
    lasting_sd: Array | float = 0.0


@dataclass(frozen=True)
class Criterion:
    """An objective (if `searched`), a constraint from `low` to `high`, or both.

    Attributes:
        fidelity: Whether it is measured at every rung, and not only at the last.
        limits: The bounds as they are now, in place of `low` and `high`, if they follow the baseline.
        predict: Its own model, in place of a Gaussian process, for tried shapes too. The values may have
            either sign, so their logarithm is never taken. An instant criterion of that kind needs
            `predict` too.
        prior: A guess at each shape's logarithm, up to a constant, and negated if more is better. Its
            Gaussian process starts from that, and learns how far it holds. For a quality, make it with
            `loss_prior`, since the published law at a proxy's own tokens misleads.
    """

    name: str
    cost: Cost
    goal: Goal = "min"
    searched: bool = True
    fidelity: bool = False
    low: float = -math.inf
    high: float = math.inf
    predict: Callable[[Sequence[Shape]], Forecast] | None = None
    prior: Callable[[Sequence[Shape]], Array] | None = None
    limits: Callable[[], tuple[float, float]] | None = None

    @property
    def bounds(self) -> tuple[float, float]:
        return self.limits() if self.limits else (self.low, self.high)


@dataclass(frozen=True)
class Problem:
    """A search space and its criteria. Every shape that it gives meets the limits on instant criteria.

    Attributes:
        candidates: A random sample of the valid shapes, or all of them.
        more: Draws up to so many further candidates.
        build: Returns the shape of some knob values, or None if they make no valid shape.
        facts: Returns a shape's values of the instant criteria.
        rungs: The training lengths in tokens, rising.
        in_order: Every candidate will be tried, so they are started in their own order.
    """

    knobs: Mapping[str, Knob]
    candidates: Sequence[Draw]
    more: Callable[[int], Sequence[Draw]]
    build: Callable[[Mapping[str, Value]], Shape | None]
    facts: Callable[[Shape], Mapping[str, float]]
    criteria: Sequence[Criterion]
    rungs: Sequence[int]
    in_order: bool = False

    @property
    def objectives(self) -> list[Criterion]:
        return [criterion for criterion in self.criteria if criterion.searched]

    @property
    def last_rung(self) -> int:
        return max(len(self.rungs) - 1, 0)


@dataclass(frozen=True)
class Observed:
    """What is known of one shape.

    Attributes:
        id: The trial's number, or None if the measurements are borrowed from other searches.
        values: Its knob values. The baseline and borrowed shapes have none.
        state: A `running` trial is training toward `rung + 1`; a `waiting` one may be promoted to it.
        rung: The index of the highest finished rung, or -1.
        readings: One value for each seed, by criterion and rung. Instant criteria have none.
    """

    id: int | None
    shape: Shape
    values: Mapping[str, Value] | None
    state: Literal["running", "waiting", "complete", "infeasible", "failed"]
    rung: int = -1
    readings: Mapping[str, Mapping[int, Sequence[float]]] = field(default_factory=dict)


@dataclass(frozen=True)
class Promote:
    """The decision to train a waiting trial on to its next rung."""

    trial: int
