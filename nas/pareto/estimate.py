"""Values with their uncertainty. Every interval is a 90% interval."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from statistics import fmean, variance
from typing import Any, NamedTuple


class Noise(NamedTuple):
    """A standard deviation, and the degrees of freedom that it rests on. With none, it is unknown."""

    sd: float = 0.0
    dof: int = 0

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
    dof = sum(len(group) - 1 for group in repeated)
    if not dof:
        return Noise()
    return Noise(math.sqrt(sum(variance(group) * (len(group) - 1) for group in repeated) / dof), dof)


def relative(values: Sequence[float]) -> list[float]:
    """The values as shares of their mean, for noise that grows with the value."""
    mean = fmean(values) if values else 0.0
    return [value / mean for value in values] if mean else []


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

    def ties(self, other: "Estimate") -> bool:
        """Whether the difference is within its own interval."""
        dof = min((error.dof for error in (self.error, other.error) if error.dof), default=0)
        return abs(self.value - other.value) <= Noise(math.hypot(self.error.sd, other.error.sd), dof).reach

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "error"}
