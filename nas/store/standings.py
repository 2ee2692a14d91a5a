"""Where a search's trials stand: means, intervals, limits and the front, from its readings alone."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, median

from nas.errors import BadInput, unknown
from nas.pareto.dominance import best, undominated
from nas.pareto.estimate import Estimate, Noise, pooled, relative
from nas.pareto.names import MetricName
from nas.pareto.where import SHAPE_FACTS, Condition, parse_conditions
from nas.plugins.metric import Metric
from nas.store.records import Reading, SearchRecord, TrialRecord
from nas.units import format_quantity


class Standings:
    """A view of a search as it is now. Make a new one after the search changes."""

    def __init__(self, search: SearchRecord) -> None:
        self.search = search
        self.objectives = [str(MetricName.parse(name)) for name in search.spec.objectives]
        self.limits = parse_conditions(search.spec.limits)
        self._references: dict[str, list[float]] = {}
        self._scales: dict[str, float] = {}
        self._noise: dict[str, Noise] = {}

    def names(self) -> list[str]:
        """Every metric, each followed by its further values."""
        fields = {name: dict.fromkeys(metric.fields) for name, metric in self.search.metrics.items()}
        for trial in self.search.trials:
            for reading in trial.readings:
                fields[reading.metric].update(dict.fromkeys(reading.outcome.metrics))
        return [
            str(MetricName.parse(base)._replace(field=field))
            for base in fields
            for field in (None, *fields[base])
        ]

    def resolve(self, name: str, facts: bool = False) -> str:
        """A metric's full name. A further value may be named alone if only one objective gives it."""
        names = [*self.names(), *self.objectives, *(SHAPE_FACTS if facts else ())]
        if name in names:
            return name
        if len(full := {each for each in names if each.partition(".")[2] == name}) == 1:
            return full.pop()
        raise BadInput(f"{unknown('metric', name, set(names))} (nas evaluate adds one to a search)")

    def metric(self, name: str) -> Metric:
        return self.search.metrics[MetricName.parse(name).base]

    def is_fact(self, name: str) -> bool:
        return name in SHAPE_FACTS and name not in self.search.metrics

    def unit(self, name: str) -> str:
        return "" if self.is_fact(name) else self.metric(name).unit_of(MetricName.parse(name).field)

    def goal(self, name: str) -> str:
        return self.metric(name).goal_of(MetricName.parse(name).field)

    def by_rung(self, trial: TrialRecord, name: str) -> dict[int | None, list[Reading]]:
        """The trial's good readings that hold this value, by their tokens."""
        parsed = MetricName.parse(name)
        base, rungs = parsed.base, dict[int | None, list[Reading]]()
        for reading in trial.readings:
            if reading.metric == base and reading.ok and parsed.field in (None, *reading.outcome.metrics):
                rungs.setdefault(reading.tokens, []).append(reading)
        return rungs

    def final(self, trial: TrialRecord, name: str) -> list[Reading]:
        """The readings at the last rung: the only ones that are compared."""
        return self.by_rung(trial, name).get(self.metric(name).tokens, [])

    def value_of(self, reading: Reading, name: str) -> float:
        outcome, field = reading.outcome, MetricName.parse(name).field
        if field is not None:
            return outcome.metrics[field]
        assert outcome.value is not None
        return (
            outcome.value / outcome.reference * self.reference(name) if outcome.reference else outcome.value
        )

    def reference(self, name: str) -> float:
        """The one reading of the reference model that all ratios are multiplied by: the median."""
        if name not in self._scales:
            self._scales[name] = median(self._reference_readings(name))
        return self._scales[name]

    def _reference_readings(self, name: str) -> list[float]:
        if name not in self._references:
            readings = (reading for trial in self.search.trials for reading in trial.readings)
            found = (reading.outcome.reference for reading in readings if reading.metric == name)
            self._references[name] = [value for value in found if value]
        return self._references[name]

    def mean(self, trial: TrialRecord, name: str) -> float | None:
        if self.is_fact(name):
            return float(SHAPE_FACTS[name](trial.shape))
        readings = self.final(trial, name)
        return fmean(self.value_of(reading, name) for reading in readings) if readings else None

    def noise(self, name: str) -> Noise:
        """The noise of one reading, pooled over the trials that were repeated. For timings it is a share."""
        if name not in self._noise:
            groups = [
                [self.value_of(each, name) for each in self.final(trial, name)]
                for trial in self.search.trials
            ]
            self._noise[name] = pooled(map(relative, groups) if self._reference_readings(name) else groups)
        return self._noise[name]

    def estimate(self, trial: TrialRecord, name: str) -> Estimate | None:
        """The trial's value at the longest rung that it finished."""
        if not (rungs := self.by_rung(trial, name)):
            return None
        metric, tokens = self.metric(name), max(rungs, key=lambda each: each or 0)
        readings, references = rungs[tokens], self._reference_readings(name)
        value = fmean(self.value_of(reading, name) for reading in readings)
        conditions = metric.conditions | ({} if tokens is None else {"tokens": tokens})

        repeats = self.noise(name) if tokens == metric.tokens else Noise()
        repeats = repeats.scaled(value if references else 1).of_mean(len(readings))
        groups = [reading.outcome.samples for reading in readings if MetricName.parse(name).field is None]
        within = pooled(map(relative, groups)).scaled(value) if references else pooled(groups)
        error = max(
            repeats, within.of_mean(sum(map(len, groups)) or 1), key=lambda noise: (noise.sd, noise.dof)
        )
        reach, interval = (
            error.reach,
            "seed noise only" if error is repeats and metric.cost == "expensive" else "spread",
        )
        if references:
            # The whole spread, not that of its mean: the next day's machine is one more draw from it.
            reach, interval = (
                math.hypot(reach, pooled([relative(references)]).reach * value),
                "spread and drift",
            )
            conditions["reference_value"] = self.reference(name)
        low, high = (value - reach, value + reach) if error.dof else (None, None)
        if references and low is not None:
            low = value / (1 + reach / value)  # drift multiplies, and no time is negative
        source = str(readings[0].outcome.source)
        return Estimate(
            value,
            self.unit(name),
            low,
            high,
            len(readings),
            source,
            conditions,
            interval if error.dof else None,
            error,
        )

    def broken(self, trial: TrialRecord, conditions: Sequence[Condition]) -> list[Condition]:
        """The conditions that the trial's means are known not to meet."""
        means = ((each, self.mean(trial, each.name)) for each in conditions)
        return [
            each for each, mean in means if mean is not None and not each.holds(mean, self.unit(each.name))
        ]

    def describe_miss(self, trial: TrialRecord, condition: Condition) -> str:
        value = format_quantity(self.mean(trial, condition.name) or 0, self.unit(condition.name))
        return f"{condition.name} is {value}, not {condition.operator} {condition.bound}"

    def measured(self, names: Sequence[str]) -> list[TrialRecord]:
        """The complete trials that have all of these values."""
        complete = (trial for trial in self.search.trials if trial.state == "complete")
        return [trial for trial in complete if all(self.mean(trial, name) is not None for name in names)]

    def points(self, trials: Sequence[TrialRecord], names: Sequence[str]) -> list[list[float]]:
        """The trials' means, with those to be maximised negated."""
        signs = [1 if self.goal(name) == "min" else -1 for name in names]
        return [
            [sign * (self.mean(trial, name) or 0) for name, sign in zip(names, signs, strict=True)]
            for trial in trials
        ]

    def eligible(self, names: Sequence[str], where: Sequence[Condition] = ()) -> list[TrialRecord]:
        conditions = [*self.limits, *where]
        measured = self.measured([*names, *(each.name for each in conditions)])
        barred = self.search.inputs["baseline_objection"] is not None
        return [
            trial for trial in measured if not (self.broken(trial, conditions) or (trial.baseline and barred))
        ]

    def front(self, names: Sequence[str] | None = None, where: Sequence[Condition] = ()) -> list[TrialRecord]:
        """Of the complete trials that meet the limits and `where`, those that no other beats."""
        trials = self.eligible(names or self.objectives, where)
        return [trials[index] for index in undominated(self.points(trials, names or self.objectives))]

    def choose(
        self, trials: Sequence[TrialRecord], weights: Mapping[str, float], front: Sequence[TrialRecord]
    ) -> TrialRecord:
        """The best of `trials` by score, with each objective scaled to its range on `front`."""
        names = list(weights)
        return trials[best(self.points(trials, names), list(weights.values()), self.points(front, names))]

    def confirmed(self, trial: TrialRecord, names: Sequence[str]) -> bool:
        """Whether each noisy value has been repeated, and as often as the spec asks."""
        noisy = (name for name in names if self.metric(name).noisy)
        return all(len(self.final(trial, name)) >= max(self.metric(name).repeats, 2) for name in noisy)
