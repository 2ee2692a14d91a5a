"""A search's results in the form that the sampler takes."""

from dataclasses import replace

from nas.engine.plan.plan import Plan
from nas.engine.search.gap import ProxyRuns
from nas.metric_names import MetricName
from nas.sampler import Observed
from nas.store import Estimator, SearchWriter, TrialRecord
from nas.store.index import StatsCounter

# Readings per metric: enough to warm the sampler up without slowing it down.
MAX_BORROWED = 600
_TO_REPEAT = "so this spec and seed may give other shapes elsewhere. Set run.reproducible to prevent that."
WARM_STARTED = f"The sampler also learned from other searches in this database, {_TO_REPEAT}"
REUSED = f"Reused measurements took no time, which can change what is tried next, {_TO_REPEAT}"


class History:
    """Stored readings in the form that the sampler takes, and its warm start from other searches."""

    def __init__(self, plan: Plan, writer: SearchWriter, runs: ProxyRuns | None) -> None:
        self._plan, self._writer, self._search, self._runs = plan, writer, writer.search, runs
        self._names = [
            name for name in plan.criteria if plan.cost(name) != "instant" and not plan.is_gap(name)
        ]
        self._rungs: dict[int | None, int] = {rung.tokens: index for index, rung in enumerate(plan.rungs)}
        self._rungs[None] = len(plan.rungs) - 1  # timings count as results of the last rung
        self._borrowed = [] if self._search.fresh or plan.spec.run.reproducible else self._borrow(writer)

    def readings(self, estimator: Estimator, trial: TrialRecord) -> dict[str, dict[int, list[float]]]:
        """The trial's values, by criterion and by rung."""
        found: dict[str, dict[int, list[float]]] = {}
        for name in self._names:
            for tokens, readings in estimator.by_rung(trial, name).items():
                if tokens in self._rungs:
                    values = [estimator.value_of(reading, name) for reading in readings]
                    found.setdefault(name, {})[self._rungs[tokens]] = values
        return found

    def gaps(self) -> dict[int, dict[str, dict[int, list[float]]]]:
        """By trial, its current gap in the form of `readings`. Any run can change them all."""
        trials, last = self._search.trials, len(self._plan.rungs) - 1
        names = [name for name in self._plan.criteria if self._plan.is_gap(name)]
        if self._runs is None or not (names and trials):
            return {trial.id: {} for trial in trials}
        means = self._runs.estimator.mean([trial.shape for trial in trials]).tolist()
        return {
            trial.id: {name: {last: [mean]} for name in names}
            for trial, mean in zip(trials, means, strict=True)
        }

    def borrowed(self, noted: bool) -> list[Observed]:
        """The shapes that other searches measured under the same conditions, and that this one lacks.

        They are `noted` in the results if they can change what is tried.
        """
        own = {trial.shape.id for trial in self._search.trials}
        borrowed = [observed for observed in self._borrowed if observed.shape.id not in own]
        if borrowed and noted:
            self._note(WARM_STARTED)
        return borrowed

    def note_reuse(self) -> None:
        """For a search whose course depends on the order of its results, or on what they cost."""
        readings = (reading for trial in self._search.trials for reading in trial.readings)
        saved = any(
            reading.reused and self._search.metrics[reading.metric].cost != "instant" for reading in readings
        )
        if saved and not self._plan.spec.run.reproducible and WARM_STARTED not in self._search.notes:
            self._note(REUSED)

    def _note(self, text: str) -> None:
        if text not in self._search.notes:
            self._writer.update(notes=[*self._search.notes, text])

    def _borrow(self, writer: SearchWriter) -> list[Observed]:
        trials: dict[str, TrialRecord] = {}
        for base in {MetricName.parse(name).base for name in self._names}:
            for shape, reading in writer.store.comparable(self._plan.objectives[base].metric, MAX_BORROWED):
                trials.setdefault(shape.id, TrialRecord(0, shape, None)).readings.append(reading)
        others = replace(self._search, trials=list(trials.values()))
        estimator = Estimator(replace(others, stats=StatsCounter(others).stats()))
        borrowed = []
        for _, trial in sorted(trials.items()):
            # Shapes of another size would teach the sampler more about size than about shape.
            if self._plan.space.budget.objection(trial.shape) is not None:
                continue
            if readings := self.readings(estimator, trial):
                rungs = [max(readings[name]) for name in readings if self._plan.cost(name) == "expensive"]
                borrowed.append(
                    Observed(None, trial.shape, None, "complete", max(rungs, default=-1), readings)
                )
        return borrowed
