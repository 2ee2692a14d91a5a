"""Values with their uncertainty. Every interval is a 90% interval."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, with_config

from nas import serialization
from nas.arguments import checked
from nas.errors import BadInput, brief
from nas.metric_names import Source

_NEVER_CERTAIN = 1e-9


class Noise(NamedTuple):
    """A standard deviation, and its degrees of freedom. With zero degrees, the noise is unknown."""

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
    def margin(self) -> float:
        """The margin of error: half the width of the interval, by Student's t."""
        return _t_factor(self.dof) * self.sd


# In JSON a Noise is an object, not a pair.
_BY_NAME = serialization.written_as(dict[str, int | float], Noise._asdict, lambda parts: Noise(**parts))


@cache
def _t_factor(dof: int) -> float:
    if not dof:
        return 0.0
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
    """One value minus another, with a 90% interval if both have known noise.

    `share` is the change over the other value. The `verdict` is better, worse, or tie if noise explains it.
    """

    change: float
    low: float | None
    high: float | None
    share: float | None
    verdict: str


@with_config(serialization.ALL_FIELDS)
@dataclass(frozen=True)
class Estimate:
    """A metric's mean over `n` measurements.

    `interval` says what `low` and `high` cover. `error` is the part of that which differs from one
    trial to the next, and so decides ties: a drift that all timings share cannot reorder them.
    """

    value: float
    unit: str
    low: Annotated[float | None, Field(description="With `high`, a 90% interval.")]
    high: float | None
    n: int
    source: Source
    conditions: Mapping[str, Any]
    interval: str | None = None
    error: Annotated[Noise, _BY_NAME] = field(default=Noise(), repr=False)

    @checked
    def against(self, other: "Estimate", goal: str = "min") -> Difference:
        """The difference from an estimate of the same metric, under the same conditions."""
        if not isinstance(other, Estimate):
            raise BadInput(f"other must be an Estimate, not {brief(other)}")
        change, ours, theirs = self.value - other.value, self.error, other.error
        margin = max(_t_factor(ours.dof), _t_factor(theirs.dof)) * math.hypot(ours.sd, theirs.sd)
        low, high = (change - margin, change + margin) if ours.dof and theirs.dof else (None, None)
        verdict = "tie" if abs(change) <= margin else "better" if (change < 0) == (goal == "min") else "worse"
        return Difference(change, low, high, change / abs(other.value) if other.value else None, verdict)

    def to_dict(self) -> dict[str, Any]:
        """The JSON form."""
        return serialization.to_dict(self)


def chance_no_worse(ours: Estimate, theirs: Estimate, goal: str, noisy: bool) -> float | None:
    """The probability that the first true value is at least as good. None if the noise is unknown."""
    lead = (theirs.value - ours.value) * (1 if goal == "min" else -1)
    if noisy and not (ours.error.dof and theirs.error.dof):
        return None
    if not (sd := math.hypot(ours.error.sd, theirs.error.sd)):
        return float(lead >= 0)
    from scipy.special import stdtr

    chance = stdtr(min(error.dof for error in (ours.error, theirs.error) if error.sd), lead / sd)
    return min(max(float(chance), _NEVER_CERTAIN), 1 - _NEVER_CERTAIN)


def tied(ours: Sequence[Estimate], theirs: Sequence[Estimate]) -> NDArray[np.bool_]:
    """A matrix with a row for each of `ours`: whether each difference is within its own interval."""
    value, sd, factor = _as_rows(ours)[:, :, None]
    other, other_sd, other_factor = _as_rows(theirs)
    return np.asarray(np.abs(value - other) <= np.maximum(factor, other_factor) * np.hypot(sd, other_sd))


def _as_rows(estimates: Sequence[Estimate]) -> NDArray[np.float64]:
    """Three rows: the values, their standard errors, and Student's factors."""
    parts = [(estimate.value, estimate.error.sd, _t_factor(estimate.error.dof)) for estimate in estimates]
    return np.reshape(parts, (-1, 3)).T
