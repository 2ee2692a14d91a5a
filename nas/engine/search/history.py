"""The stored trials, and what other searches measured alike, in the form that a strategy reads."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nas.engine.plan.plan import Plan
from nas.engine.search.stages import Stages
from nas.metric_names import MetricName
from nas.sampler.problem import Observed
from nas.store import Estimator, SearchWriter, TrialRecord
from nas.store.index import StatsCounter

# Of each metric: enough to warm the sampler up without slowing it down.
MOST_BORROWED = 600


class History:
    def __init__(self, plan: Plan, writer: SearchWriter, stages: Stages) -> None:
        self._plan, self._search, self._stages = plan, writer.search, stages
        self._names = [name for name in plan.criteria if plan.cost(name) != "instant"]
        self._borrowed = [] if self._search.fresh else self._borrow(writer)

    def observed(self, under_way: Callable[[TrialRecord], bool]) -> list[Observed]:
        estimator, history = Estimator(self._search), []
        barred = self._plan.domain.baseline_objection is not None
        for trial in (each for each in self._search.trials if not (each.baseline and barred)):
            state: Any = trial.state
            if state in ("queued", "running", "stopped"):
                state = "running" if under_way(trial) else "waiting"
            rung = max(self._stages.next_stage(trial)[0] - 1, -1)
            history.append(
                Observed(trial.id, trial.shape, trial.values, state, rung, self._readings(estimator, trial))
            )
        ours = {trial.shape.id for trial in self._search.trials}
        return history + [each for each in self._borrowed if each.shape.id not in ours]

    def _readings(self, estimator: Estimator, trial: TrialRecord) -> dict[str, dict[int, list[float]]]:
        rungs: dict[int | None, int] = {None: self._stages.last} | {
            each: rung for rung, each in enumerate(self._plan.rungs)
        }
        readings = {
            name: {
                rungs[tokens]: [estimator.value_of(reading, name) for reading in found]
                for tokens, found in estimator.by_rung(trial, name).items()
                if tokens in rungs
            }
            for name in self._names
        }
        return {name: found for name, found in readings.items() if found}

    def _borrow(self, writer: SearchWriter) -> list[Observed]:
        trials: dict[str, TrialRecord] = {}
        for base in {MetricName.parse(name).base for name in self._names}:
            for shape, reading in writer.store.alike(self._plan.instruments[base].metric, MOST_BORROWED):
                trials.setdefault(shape.id, TrialRecord(0, shape, None)).readings.append(reading)
        theirs = replace(self._search, trials=list(trials.values()))
        estimator = Estimator(replace(theirs, stats=StatsCounter(theirs).stats()))
        borrowed = []
        for trial in sorted(trials.values(), key=lambda each: each.shape.id):
            # Shapes of another size would teach the sampler more about size than about shape.
            if self._plan.domain.budget.objection(trial.shape) is None and (
                readings := self._readings(estimator, trial)
            ):
                trained = (
                    rung
                    for name in readings
                    if self._plan.cost(name) == "expensive"
                    for rung in readings[name]
                )
                borrowed.append(
                    Observed(None, trial.shape, None, "complete", max(trained, default=-1), readings)
                )
        return borrowed
