"""From a trial's readings to means and intervals, given the search's noise and reference times."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import cast

from nas.errors import BadInput, unknown
from nas.metric_names import MetricName, Source
from nas.pareto.estimate import Estimate, Noise, pooled, relative
from nas.pareto.where import SHAPE_FACTS, Condition, Limit, parse_conditions
from nas.plugins.metric import Metric
from nas.plugins.objectives import Goal
from nas.store.records import Reading, SearchRecord, TrialRecord


def unscaled(reading: Reading, field: str | None) -> float:
    """The reading's value, or its ratio to the reference if it was timed against one."""
    outcome = reading.outcome
    if field is not None:
        return outcome.metrics[field]
    assert outcome.value is not None
    return outcome.value / (outcome.reference or 1)


class Estimator:
    """Reads the search's statistics, and only those trials that it is given.

    `scales` has, for each timing, the median reference time, which turns its ratios into times.
    `read` gives a trial by its id, if `search` was loaded without them.
    """

    def __init__(self, search: SearchRecord, read: Callable[[int], TrialRecord] | None = None) -> None:
        self.search, self._read = search, read or (lambda id: search.trials[id - 1])
        self.objectives = [str(MetricName.parse(name)) for name in search.spec.objectives]
        self.conditions = parse_conditions(search.spec.limits)
        self.scales = {name: spread[0] for name, spread in search.stats.references.items()}

    @cached_property
    def baseline(self) -> TrialRecord | None:
        return None if (id := self.search.stats.baseline) is None else self._read(id)

    @property
    def limits(self) -> list[Limit]:
        """The spec's."""
        return list(map(self.limit, self.conditions))

    def limit(self, condition: Condition) -> Limit:
        """The condition, with the baseline's present means."""
        return condition.limit(
            self.unit, lambda name: self.mean(self.baseline, name) if self.baseline else None
        )

    @cached_property
    def names(self) -> list[str]:
        """Every metric, each followed by its further values."""
        return [
            str(MetricName.parse(base)._replace(field=field))
            for base, metric in self.search.metrics.items()
            for field in dict.fromkeys([None, *metric.fields, *self.search.stats.fields.get(base, ())])
        ]

    def resolve(self, name: str, facts: bool = False) -> str:
        """A metric's full name. A further value may be named alone if only one objective gives it."""
        names = [*self.names, *self.objectives, *(SHAPE_FACTS if facts else ())]
        if name in names:
            return name
        if len(full := {known for known in names if known.partition(".")[2] == name}) == 1:
            return full.pop()
        raise BadInput(f"{unknown('metric', name, set(names))} (nas evaluate adds one to a search)")

    def metric(self, name: str) -> Metric:
        return self.search.metrics[MetricName.parse(name).base]

    def is_fact(self, name: str) -> bool:
        return name in SHAPE_FACTS and name not in self.search.metrics

    def unit(self, name: str) -> str:
        return "" if self.is_fact(name) else self.metric(name).unit_of(MetricName.parse(name).field)

    def goal(self, name: str) -> Goal:
        return self.metric(name).goal_of(MetricName.parse(name).field)

    def sign(self, name: str) -> int:
        """The factor that makes less of this value better."""
        return 1 if self.goal(name) == "min" else -1

    def by_rung(self, trial: TrialRecord, name: str) -> dict[int | None, list[Reading]]:
        """The trial's good readings that hold this value, by their tokens."""
        parsed = MetricName.parse(name)
        base = parsed.base
        rungs: dict[int | None, list[Reading]] = {}
        for reading in trial.readings:
            if reading.metric == base and reading.ok and parsed.field in (None, *reading.outcome.metrics):
                rungs.setdefault(reading.tokens, []).append(reading)
        return rungs

    def final(self, trial: TrialRecord, name: str) -> list[Reading]:
        """The readings at the last rung: the only ones that are compared."""
        return self.by_rung(trial, name).get(self.metric(name).tokens, [])

    def value_of(self, reading: Reading, name: str) -> float:
        return unscaled(reading, MetricName.parse(name).field) * self.scales.get(name, 1)

    def mean(self, trial: TrialRecord, name: str) -> float | None:
        if self.is_fact(name):
            return float(SHAPE_FACTS[name](trial.shape))
        return self._mean(readings, name) if (readings := self.final(trial, name)) else None

    def _mean(self, readings: Sequence[Reading], name: str) -> float:
        field = MetricName.parse(name).field
        total = math.fsum([unscaled(reading, field) for reading in readings])
        return total / len(readings) * self.scales.get(name, 1)

    def noise(self, name: str) -> Noise:
        """The noise of one reading, pooled over the trials that were repeated. For timings it is relative."""
        return Noise.of_squares(*self.search.stats.squares.get(name, (0, 0)))

    def estimate(self, trial: TrialRecord, name: str) -> Estimate | None:
        """The trial's mean at the longest rung that it finished, with its 90% confidence interval."""
        if not (rungs := self.by_rung(trial, name)):
            return None
        metric, field = self.metric(name), MetricName.parse(name).field
        tokens = max(filter(None, rungs), default=None)
        readings, references = rungs[tokens], self.search.stats.references.get(name)
        value, unit, first = self._mean(readings, name), metric.unit_of(field), readings[0].outcome
        source = cast(Source, first.source)
        conditions = metric.conditions | ({} if tokens is None else {"tokens": tokens})
        if first.interval and field is None:
            low, high, standard_error = first.interval
            noise = Noise(standard_error, dof=1000)  # so many that the distribution is normal
            return Estimate(value, unit, low, high, 1, source, conditions, "prediction", noise)
        # A prediction's interval is that of its own value, and a single number has no spread.
        if first.interval or not (metric.pooled or references or first.samples or len(readings) > 1):
            return Estimate(value, unit, None, None, 1, source, conditions)

        if metric.pooled:
            repeats = self.noise(name).scaled(value if references else 1)
        else:
            repeats = pooled([[self.value_of(reading, name) for reading in readings]])
        error = repeats = repeats.of_mean(len(readings)) if tokens == metric.tokens else Noise()
        groups = [reading.outcome.samples for reading in readings if reading.outcome.samples]
        if groups and field is None:
            within = pooled(map(relative, groups)).scaled(value) if references else pooled(groups)
            error = max(repeats, within.of_mean(sum(map(len, groups))))
        margin = error.margin
        covers = "seed noise only" if error is repeats and metric.cost == "expensive" else "spread"
        low = value - margin
        if references:
            # A later timing meets a new draw of the machine's speed, so its spread is not divided by n.
            drift = Noise(references[1], references[2] - 1).margin
            margin, covers = math.hypot(margin, drift * value), "spread and drift"
            low = value / (1 + margin / value)  # drift multiplies, and no time is negative
            conditions["reference_value"] = self.scales[name]
        if not error.dof:
            return Estimate(value, unit, None, None, len(readings), source, conditions)
        return Estimate(value, unit, low, value + margin, len(readings), source, conditions, covers, error)

    def total(self, trial: TrialRecord, condition: Condition) -> float:
        """What the condition bounds, or NaN if the trial lacks a value."""
        return float(condition.total(lambda name: self.mean(trial, name)))

    def misses(self, trial: TrialRecord, limits: Sequence[Limit]) -> list[str]:
        """In words, the limits that the trial's means are known not to meet."""
        totals = ((limit, self.total(trial, limit)) for limit in limits)
        return [limit.describe_miss(total) for limit, total in totals if limit.is_broken(total)]
