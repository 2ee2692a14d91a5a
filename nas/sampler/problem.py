"""What a strategy is told: the problem once, and the history before every step."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from nas.plugins import Draw, Knob
from nas.plugins.knobs import Value
from nas.plugins.metric import Cost
from nas.plugins.objectives import Goal
from nas.shape import Shape


@dataclass(frozen=True)
class Criterion:
    """A metric that is searched, limited to the range from `low` to `high`, or both."""

    name: str
    cost: Cost
    goal: Goal = "min"
    searched: bool = True
    fidelity: bool = False
    low: float = -math.inf
    high: float = math.inf


@dataclass(frozen=True)
class Problem:
    """`candidates` is a random sample of the valid shapes, or all of them; `more` gives the next ones.

    `build` gives None for knob values that make no valid shape. Shapes from all three already meet the
    limits on instant criteria, whose values `facts` gives. `rungs` are token counts, rising.
    """

    knobs: Mapping[str, Knob]
    candidates: Sequence[Draw]
    more: Callable[[int], Sequence[Draw]]
    build: Callable[[Mapping[str, Value]], Shape | None]
    facts: Callable[[Shape], Mapping[str, float]]
    criteria: Sequence[Criterion]
    rungs: Sequence[int]


@dataclass(frozen=True)
class Observed:
    """A trial of this search, or (with `id` None) a shape that other searches measured alike.

    `values` are its knobs; the baseline and other searches' shapes have none. `readings` gives, for each
    timed or expensive criterion, one value for each seed at each rung's index; a criterion without
    fidelity has them under the last index. `rung` is the highest rung finished, or -1.
    A `running` trial is on its way to rung `rung + 1`; a `waiting` one may be promoted to it.
    """

    id: int | None
    shape: Shape
    values: Mapping[str, Value] | None
    state: Literal["running", "waiting", "complete", "infeasible", "failed"]
    rung: int = -1
    readings: Mapping[str, Mapping[int, Sequence[float]]] = field(default_factory=dict)


@dataclass(frozen=True)
class Promote:
    """Train a waiting trial on to its next rung."""

    trial: int


Step = Draw | Promote
