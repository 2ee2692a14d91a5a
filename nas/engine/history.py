"""The stored trials, and what other searches measured alike, in the form that a strategy reads."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nas.engine.plan import Plan
from nas.engine.stages import Stages
from nas.engine.strategy.problem import Observed
from nas.metric_names import MetricName
from nas.store import Journal, Standings, TrialRecord
from nas.store.tally import Tallier

# Of each metric: enough to warm the sampler up without slowing it down.
MOST_BORROWED = 600


class History:
    def __init__(self, plan: Plan, journal: Journal, stages: Stages) -> None:
        self._plan, self._search, self._stages = plan, journal.search, stages
        self._names = [name for name in plan.criteria if plan.cost(name) != "instant"]
        self._borrowed = [] if self._search.fresh else self._borrow(journal)

    def observed(self, under_way: Callable[[TrialRecord], bool]) -> list[Observed]:
        standings, history = Standings(self._search), []
        barred = self._plan.domain.baseline_objection is not None
        for trial in (each for each in self._search.trials if not (each.baseline and barred)):
            state: Any = trial.state
            if state in ("queued", "running", "stopped"):
                state = "running" if under_way(trial) else "waiting"
            rung = max(self._stages.next_stage(trial)[0] - 1, -1)
            history.append(
                Observed(trial.id, trial.shape, trial.values, state, rung, self._readings(standings, trial))
            )
        ours = {trial.shape.id for trial in self._search.trials}
        return history + [each for each in self._borrowed if each.shape.id not in ours]

    def _readings(self, standings: Standings, trial: TrialRecord) -> dict[str, dict[int, list[float]]]:
        rungs: dict[int | None, int] = {None: self._stages.last} | {
            each: rung for rung, each in enumerate(self._plan.rungs)
        }
        readings = {
            name: {
                rungs[tokens]: [standings.value_of(reading, name) for reading in found]
                for tokens, found in standings.by_rung(trial, name).items()
                if tokens in rungs
            }
            for name in self._names
        }
        return {name: found for name, found in readings.items() if found}

    def _borrow(self, journal: Journal) -> list[Observed]:
        trials: dict[str, TrialRecord] = {}
        for base in {MetricName.parse(name).base for name in self._names}:
            for shape, reading in journal.store.alike(self._plan.instruments[base].metric, MOST_BORROWED):
                trials.setdefault(shape.id, TrialRecord(0, shape, None)).readings.append(reading)
        theirs = replace(self._search, trials=list(trials.values()))
        standings = Standings(replace(theirs, tally=Tallier(theirs).tally()))
        borrowed = []
        for trial in sorted(trials.values(), key=lambda each: each.shape.id):
            # Shapes of another size would teach the sampler more about size than about shape.
            if self._plan.domain.budget.objection(trial.shape) is None and (
                readings := self._readings(standings, trial)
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
