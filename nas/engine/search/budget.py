"""Keeping an automatic plan within its compute: what is left of it, and what further work would take."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from statistics import fmean

from nas.engine.plan.plan import Plan
from nas.engine.plan.planner import timing_count
from nas.engine.search.dispatcher import Work
from nas.store import SearchRecord, SearchWriter

# Several runs of a new size may start before the first has shown what it takes, so they get this margin.
_UNTRIED_MARGIN = 1.5


def compute_spent(plan: Plan, search: SearchRecord) -> float:
    """In seconds. A reproducible plan counts what its measurements were expected to take, reused or not."""
    if not (plan.spec.run.reproducible and plan.proxy_plan):
        return search.compute
    runs, timings = {}, set()
    for objective in plan.all_objectives:
        lengths = {fidelity.tokens: fidelity for fidelity in objective.fidelities}
        for id, readings in search.readings_of(objective.name).items():
            for reading in readings:
                if reading.tokens in lengths:
                    runs[id, lengths[reading.tokens], reading.seed] = search.trials[id - 1].shape
                elif objective.metric.cost == "timed":
                    timings.add((id, reading.seed))
    trained = math.fsum(plan.run_seconds(shape, fidelity) for (_, fidelity, _), shape in runs.items())
    return trained + len(timings) * _planned_timing(plan) - search.planned_before


def _planned_timing(plan: Plan) -> float:
    assert plan.proxy_plan is not None
    return plan.proxy_plan.split.get("timings", 0) / timing_count(plan.spec, plan.proxy_plan.trials)


class ComputeBudget:
    """A snapshot. Unless the search is reproducible, estimates are rescaled by what its runs really took."""

    def __init__(self, plan: Plan, writer: SearchWriter, busy: Collection[Work]) -> None:
        assert plan.proxy_plan is not None
        self._plan = plan.proxy_plan
        self._timings: defaultdict[str, list[float]] = defaultdict(list)
        # By objective: the seconds that runs took, over those that were expected.
        self._slowdowns: defaultdict[str, list[float]] = defaultdict(list)
        self._objectives = [objective.name for objective in plan.all_objectives]
        self._fixed_timing = _planned_timing(plan) if plan.spec.run.reproducible else None
        for objective in plan.all_objectives if self._fixed_timing is None else ():
            lengths = {fidelity.tokens: fidelity for fidelity in objective.fidelities}
            for trial in writer.search.trials:
                for reading in trial.readings:
                    if reading.metric != objective.name or not (reading.ok and reading.outcome.seconds):
                        continue
                    if reading.tokens in lengths:
                        work = Work(trial, objective, lengths[reading.tokens], reading.seed)
                        seconds = objective.charge * reading.outcome.seconds
                        self._slowdowns[objective.name].append(seconds / self._nominal(work))
                    else:
                        self._timings[objective.name].append(reading.outcome.seconds)
        self.compute = self._plan.compute
        left = self.compute - compute_spent(plan, writer.search)
        if (time := plan.spec.run.time) is not None:
            left = min(left, (time - writer.seconds) * plan.compute_rate)
        self.left = left - self.total(busy)

    def seconds(self, work: Work) -> float:
        if self._fixed_timing is not None:
            return self._fixed_timing if work.tokens is None else self._nominal(work)
        if work.tokens is None:
            return fmean(self._timings[work.objective.name] or [0])
        # A size with no runs yet is taken to be as far off as the nearest smaller one.
        earlier = self._objectives[: self._objectives.index(work.objective.name) + 1]
        slowdowns = next(filter(None, (self._slowdowns[name] for name in reversed(earlier))), [1])
        margin = 1 if self._slowdowns[work.objective.name] else _UNTRIED_MARGIN
        return margin * self._nominal(work) * fmean(slowdowns)

    def total(self, work: Iterable[Work]) -> float:
        return sum(map(self.seconds, work))

    def _nominal(self, work: Work) -> float:
        return self._plan.seconds(work.fidelity.proxy_shape(work.trial.shape), work.fidelity.tokens)
