"""How much one metric has changed from an earlier trial to a new one, in relative terms, with its noise."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from nas.pareto.estimate import Estimate, Noise
from nas.pareto.gap import further_names, gaps_among
from nas.results.layout import described
from nas.results.schemas import Change
from nas.results.types import Trial
from nas.units import format_quantity

# Shapes that are trained on the same seeds share some of their luck. This correlation is assumed.
_CORRELATION = 0.5
_REFERENCE, _REFERENCE_VALUE = "reference", "reference_value"


class Pair(NamedTuple):
    """`worsening` is a share of the earlier value, and so is `noise`, which is None if it is unknown."""

    name: str
    old: Trial
    new: Trial
    worsening: float
    noise: Noise | None

    @classmethod
    def of(cls, name: str, old: Trial, new: Trial, goal: str, noisy: bool) -> "Pair":
        was, now, gaps = old.metrics[name], new.metrics[name], gaps_among(old.metrics)
        # A gap is compared as the loss, in % of the baseline's.
        offset = 100 if name in (*gaps, *further_names(gaps)) else 0
        as_ratios = _drift(was, now) is not None
        (before, error), (after, new_error) = (_level(one, offset, as_ratios) for one in (was, now))
        size = abs(before) or abs(after) or 1
        noise = _combined(error, new_error, was.n / now.n, size) if noisy or name in gaps else Noise()
        return cls(name, old, new, (after - before) / size * (1 if goal == "min" else -1), noise)

    @property
    def is_noisy(self) -> bool:
        return bool(self.noise and self.noise.sd)

    @property
    def margin(self) -> float | None:
        return None if self.noise is None else self.noise.margin

    @property
    def drift(self) -> float | None:
        """By what share the reference model's value has moved, if the pair is compared by ratios to that."""
        return _drift(self.old.metrics[self.name], self.new.metrics[self.name])

    def is_significant(self, level: float) -> bool:
        """By a one-sided t-test."""
        if self.noise is None or not self.noise.sd:
            return self.noise is not None and self.worsening > 0
        from scipy.special import stdtrit  # slow to import

        return bool(self.worsening > self.noise.sd * stdtrit(self.noise.dof, 1 - level))

    def __str__(self) -> str:
        was, now = (format_quantity(one.value, one.unit) for one in self._estimates)
        moved = f"is {format_worsening(self.worsening, self.margin)} ({was} to {now})"
        if self.old.shape == self.new.shape:
            return f"{self.name} of trial {self.new.id} ({described(self.new)}) {moved}"
        earlier = f"its trial {self.old.id} ({described(self.old)})"
        return f"{self.name} of trial {self.new.id}, the best match for {earlier}, {moved}"

    def to_change(self) -> Change:
        was, now = self._estimates
        return Change(
            metric=self.name,
            shape=described(self.old),
            trial=self.new.id,
            earlier_trial=self.old.id,
            value=now.value,
            earlier=was.value,
            unit=now.unit,
            worsening=self.worsening,
            margin=self.margin,
        )

    @property
    def _estimates(self) -> tuple[Estimate, Estimate]:
        return self.old.metrics[self.name], self.new.metrics[self.name]


def average(pairs: Sequence[Pair]) -> Pair:
    """Of one metric, over several shapes."""
    noises, noise = [pair.noise for pair in pairs if pair.noise is not None], None
    if len(noises) == len(pairs):
        variance = fmean(one.sd**2 for one in noises) * (_CORRELATION + (1 - _CORRELATION) / len(pairs))
        noise = Noise(math.sqrt(variance), min((one.dof for one in noises if one.sd), default=0))
    return pairs[0]._replace(worsening=fmean(pair.worsening for pair in pairs), noise=noise)


def format_worsening(worsening: float, margin: float | None) -> str:
    """Such as `10.2% ±1.1% worse`."""
    digits = 1 if abs(worsening) >= 0.01 else 2
    spread = f" ±{margin:.{digits}%}" if margin and round(100 * margin, digits) else ""
    return f"{abs(worsening):.{digits}%}{spread} {'worse' if worsening > 0 else 'better'}"


def settings(estimate: Estimate) -> dict[str, Any]:
    """Its conditions, except the reference model."""
    return {
        key: value for key, value in estimate.conditions.items() if key not in (_REFERENCE, _REFERENCE_VALUE)
    }


def _drift(was: Estimate, now: Estimate) -> float | None:
    """None unless both were timed against one model under the same conditions."""
    before, after = (estimate.conditions.get(_REFERENCE_VALUE) for estimate in (was, now))
    alike = {**was.conditions, _REFERENCE_VALUE: None} == {**now.conditions, _REFERENCE_VALUE: None}
    return after / before - 1 if before and after and alike else None


def _level(estimate: Estimate, offset: float, as_ratio: bool) -> tuple[float, Noise]:
    """A timing that is not taken as a ratio to its reference has the machine's drift among its noise."""
    reference, error = estimate.conditions.get(_REFERENCE_VALUE), estimate.error
    if as_ratio and reference:
        return estimate.value / reference, error.scaled(1 / reference)
    if reference and estimate.high is not None and error.margin:
        error = error.scaled((estimate.high - estimate.value) / error.margin)
    return estimate.value + offset, error


def _combined(old: Noise, new: Noise, runs: float, size: float) -> Noise | None:
    """Of their difference, over `size`. An unknown one follows from the other; `runs` is old over new."""
    if not (old.dof or new.dof):
        return None
    old, new = old if old.dof else new.scaled(runs**-0.5), new if new.dof else old.scaled(runs**0.5)
    if not (variance := old.sd**2 + new.sd**2):
        return Noise()
    dof = variance**2 / (old.sd**4 / old.dof + new.sd**4 / new.dof)  # Welch's
    return Noise(math.sqrt(variance) / size, max(1, int(dof + 1e-9)))
