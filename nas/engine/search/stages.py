"""The order in which a trial is measured, cheap facts first, and the state that its readings give it."""

from collections.abc import Iterator
from typing import NamedTuple

from nas.engine.measure.request import BoundObjective
from nas.engine.plan.plan import Plan
from nas.metric_names import MetricName
from nas.store import Estimator, SearchRecord, TrialRecord
from nas.store.write import Verdict


class Work(NamedTuple):
    """A measurement that a trial is to get."""

    trial: TrialRecord
    instrument: BoundObjective
    tokens: int | None
    seed: int

    @property
    def key(self) -> tuple[int, str, int | None, int]:
        return self.trial.id, self.instrument.name, self.tokens, self.seed

    @property
    def done(self) -> bool:
        return any((each.metric, each.tokens, each.seed) == self.key[1:] for each in self.trial.readings)


def one_job(work: list[Work]) -> list[Work]:
    """The first piece of work, with all that shares its training run."""
    first = work[0]
    if first.instrument.needs != "trained":
        return [first]
    run = (first.trial.id, first.tokens, first.seed)
    return [
        each
        for each in work
        if each.instrument.needs == "trained" and (each.trial.id, each.tokens, each.seed) == run
    ]


class Stages:
    def __init__(self, plan: Plan, search: SearchRecord) -> None:
        self._plan, self._search = plan, search
        self.last = len(plan.rungs) - 1
        self._essential = {MetricName.parse(name).base for name in plan.criteria}
        self._cheap_limits = [limit for limit in plan.limits if plan.cost(limit.name) != "expensive"]

    def _stages(self, trial: TrialRecord) -> Iterator[tuple[int, list[Work]]]:
        plan, seed = self._plan, self._plan.spec.seed
        for cost in ("instant", "timed"):
            yield -1, [Work(trial, each, None, seed) for each in plan.of_cost(cost)]
        for rung, tokens in enumerate(plan.rungs):
            instruments = (each for each in plan.of_cost("expensive") if each.fidelity or rung == self.last)
            yield rung, [Work(trial, each, tokens, seed) for each in instruments]

    def next_stage(self, trial: TrialRecord) -> tuple[int, list[Work]]:
        """The first rung with work left (-1 before training) and that work. Past the last, if none."""
        for rung, stage in self._stages(trial):
            if left := [work for work in stage if not work.done]:
                return rung, left
        return self.last + 1, []

    def reached_expensive(self, trial: TrialRecord) -> bool:
        return any(reading.tokens is not None for reading in trial.readings)

    def counts(self, trial: TrialRecord) -> bool:
        """Whether the trial uses up one of `run.trials`. One that cheap facts ended does not."""
        if self._plan.of_cost("expensive"):
            return self.reached_expensive(trial) or trial.state not in ("infeasible", "failed")
        return trial.state != "infeasible"

    def verdict(self, trial: TrialRecord, running: bool) -> Verdict:
        for reading in trial.readings:
            outcome, first = reading.outcome, reading.seed == self._plan.spec.seed
            if reading.metric not in self._essential or outcome.state == "ok":
                continue
            # A repeat that merely fails leaves the trial unconfirmed. One that diverges condemns it.
            if first or outcome.state == "infeasible":
                return outcome.state, f"{reading.metric}: {outcome.error}"
        if not (trial.baseline or trial.state == "complete" or self.reached_expensive(trial)):
            estimator = Estimator(self._search)
            if broken := estimator.broken(trial, self._cheap_limits):
                return "infeasible", f"ruled out by a limit: {estimator.describe_miss(trial, broken[0])}"
        if self.next_stage(trial)[0] > self.last:
            return "complete", None
        return "running" if running else "queued", None
