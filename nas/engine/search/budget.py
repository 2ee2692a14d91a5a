"""Keeping an automatic plan within its compute: what is left of it, and what further work would take."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from statistics import fmean

from nas.engine.plan.plan import Plan
from nas.engine.search.dispatcher import Work
from nas.store import SearchWriter

# Several runs of a new size may start before the first has shown what it takes, so they get this margin.
_UNTRIED_MARGIN = 1.5


class ComputeBudget:
    """A snapshot. The plan's estimates are rescaled by what this search's measurements really took."""

    def __init__(self, plan: Plan, writer: SearchWriter, busy: Collection[Work]) -> None:
        assert plan.proxy_plan is not None
        self._plan = plan.proxy_plan
        self._timings: defaultdict[str, list[float]] = defaultdict(list)
        # By objective: the seconds that runs took, over those that were expected.
        self._slowdowns: defaultdict[str, list[float]] = defaultdict(list)
        self._objectives = [objective.name for objective in plan.all_objectives]
        for objective in plan.all_objectives:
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
        left = self.compute - writer.search.compute
        if (time := plan.spec.run.time) is not None:
            left = min(left, (time - writer.seconds) * plan.compute_rate)
        self.left = left - self.total(busy)

    def seconds(self, work: Work) -> float:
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
