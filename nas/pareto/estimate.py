"""Values with their uncertainty. Every interval is a 90% interval."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Standard deviations in half of an interval, where they are known exactly.
NORMAL_REACH = 1.645


class Noise(NamedTuple):
    """A standard deviation, and the degrees of freedom that it rests on. With none, it is unknown."""

    sd: float = 0.0
    dof: int = 0

    @classmethod
    def of_squares(cls, total: float, dof: int) -> "Noise":
        return cls(math.sqrt(max(total, 0) / dof), dof) if dof else cls()

    def of_mean(self, count: int) -> "Noise":
        return Noise(self.sd / math.sqrt(count), self.dof)

    def scaled(self, factor: float) -> "Noise":
        return Noise(self.sd * abs(factor), self.dof)

    @property
    def reach(self) -> float:
        """Half the width of the interval, by Student's t."""
        return _student(self.dof) * self.sd if self.dof else 0.0


@cache
def _student(dof: int) -> float:
    from scipy.special import stdtrit  # slow to import, and exact values need none of it

    return float(stdtrit(dof, 0.95))


def pooled(groups: Iterable[Sequence[float]]) -> Noise:
    """The noise within groups of repeats, taken to be the same in each."""
    repeated = [group for group in groups if len(group) > 1]
    return Noise.of_squares(sum(map(squares, repeated)), sum(len(group) - 1 for group in repeated))


def squares(values: Sequence[float]) -> float:
    """The sum of squared deviations from the mean; exactly zero if all are equal."""
    shifted = [value - values[0] for value in values]
    mean = sum(shifted) / len(shifted)
    return sum([(value - mean) * (value - mean) for value in shifted])


def relative(values: Sequence[float]) -> list[float]:
    """The values as shares of their mean, for noise that grows with the value."""
    mean = sum(values) / len(values) if values else 0.0
    return [value / mean for value in values] if mean else []


@dataclass(frozen=True)
class Difference:
    """One value less another, with a 90% interval if both have known noise.

    `share` is the change over the other value. The `verdict` is better, worse, or tie if noise explains it.
    """

    change: float
    low: float | None
    high: float | None
    share: float | None
    verdict: str


@dataclass(frozen=True)
class Estimate:
    """A metric's mean over `n` measurements.

    `interval` says what `low` and `high` cover. `error` is the part of that which differs from one
    trial to the next, and so decides ties: a drift that all timings share cannot reorder them.
    """

    value: float
    unit: str
    low: float | None
    high: float | None
    n: int
    source: str
    conditions: Mapping[str, Any]
    interval: str | None = None
    error: Noise = field(default=Noise(), repr=False)

    def against(self, other: "Estimate", goal: str = "min") -> Difference:
        """The difference from an estimate of the same metric, under the same conditions."""
        change, errors = self.value - other.value, (self.error, other.error)
        reach = max(Noise(1, each.dof).reach for each in errors) * math.hypot(*(each.sd for each in errors))
        low, high = (change - reach, change + reach) if all(each.dof for each in errors) else (None, None)
        verdict = "tie" if abs(change) <= reach else "better" if (change < 0) == (goal == "min") else "worse"
        return Difference(change, low, high, change / abs(other.value) if other.value else None, verdict)

    def to_dict(self) -> dict[str, Any]:
        """The JSON form."""
        return vars(self) | {"error": {"sd": self.error.sd, "dof": self.error.dof}}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Estimate":
        given = {each.name: data[each.name] for each in fields(cls)}
        given["error"] = Noise(**data["error"])
        return cls(**given)


def tied(ours: Sequence[Estimate], theirs: Sequence[Estimate]) -> NDArray[np.bool_]:
    """For each pair, whether the difference is within its own interval."""
    value, sd, factor = (np.array(part).reshape(-1, 1) for part in _parts(ours))
    other, other_sd, other_factor = map(np.array, _parts(theirs))
    return np.asarray(np.abs(value - other) <= np.maximum(factor, other_factor) * np.hypot(sd, other_sd))


def _parts(estimates: Sequence[Estimate]) -> tuple[list[float], ...]:
    factors = [Noise(1, each.error.dof).reach for each in estimates]
    return [each.value for each in estimates], [each.error.sd for each in estimates], factors
