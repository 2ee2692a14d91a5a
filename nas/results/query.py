"""A query for a front or a pick, and its validation against a search."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from nas.errors import BadInput
from nas.pareto.where import Limit, parse_conditions
from nas.store import Estimator

MOST_OBJECTIVES, MOST_RANKS, MOST_JOINT = 10, 20, 20
_ONE_WAY = "choose by weights, by the best of one objective, or by the knee; not by several"


@dataclass(frozen=True)
class Query:
    """`joint` are further searches to take the front over, and `ranks` the number of fronts."""

    where: tuple[str, ...] = ()
    objectives: tuple[str, ...] = ()
    joint: tuple[str, ...] = ()
    ranks: int = 1
    weights: Mapping[str, float] | None = None
    knee: bool = False

    def __post_init__(self) -> None:
        parse_conditions(self.where)
        if not isinstance(self.ranks, int) or not 1 <= self.ranks <= MOST_RANKS:
            raise BadInput(f"ranks must be from 1 to {MOST_RANKS}, not {self.ranks!r}")
        if len(self.joint) > MOST_JOINT:
            raise BadInput(f"join at most {MOST_JOINT} other searches")
        if len({*self.objectives, *(self.weights or ())}) > MOST_OBJECTIVES:
            raise BadInput(f"take a front over at most {MOST_OBJECTIVES} objectives")
        for name, weight in (self.weights or {}).items():
            if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
                raise BadInput(f"the weight of {name} must be a number from zero up, not {weight!r}")
        if self.weights and not any(self.weights.values()):
            raise BadInput("at least one weight must be above zero")
        if self.weights and self.knee:
            raise BadInput(_ONE_WAY)

    def limits(self, estimator: Estimator) -> list[Limit]:
        """The conditions of `where`, with their metrics' full names and the baseline's values."""
        limits, search = [], estimator.search
        for condition in parse_conditions(self.where):
            if condition.relative and not (search.stats.baseline or search.inputs.get("baseline")):
                raise BadInput(f"in {str(condition)!r}: {search.name!r} has no baseline; give a number")
            limits.append(estimator.limit(condition.renamed(lambda name: estimator.resolve(name, True))))
        return limits

    def weighted_objectives(self, estimator: Estimator) -> dict[str, float]:
        """The objectives of the front, with their weights. Those that `weights` leaves out weigh nothing."""
        names = [estimator.resolve(name.strip()) for name in self.objectives or estimator.objectives]
        given = {estimator.resolve(name): weight for name, weight in (self.weights or {}).items()}
        return dict.fromkeys(names, 0.0 if given else 1.0) | given


def as_tuple(given: str | Iterable[str] | None, separator: str | None = None) -> tuple[str, ...]:
    """One text, several or none."""
    if isinstance(given, str):
        return tuple(given.split(separator)) if separator else (given,)
    return tuple(given or ())


def parse_weights(text: str | None) -> dict[str, float] | None:
    if text is None:
        return None
    weights: dict[str, float] = {}
    for part in text.split(","):
        name, _, number = map(str.strip, part.partition("="))
        if name in weights:
            raise BadInput(f"weights: {name} is given twice")
        try:
            weights[name] = float(number)
        except ValueError:
            raise BadInput(f"weights: cannot read {part!r}; write it like loss=2,latency=1") from None
    return weights


def pick_weights(best: str | None, weights: Mapping[str, float] | None) -> Mapping[str, float] | None:
    """The weights of a pick. Asking for the `best` in one objective gives it all the weight."""
    if best is not None and weights:
        raise BadInput(_ONE_WAY)
    return weights if best is None else {best: 1.0}
