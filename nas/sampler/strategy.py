"""The choice that is made whenever a worker is free."""

from collections.abc import Sequence

from optuna import Study

from nas.plugins import Draw
from nas.sampler.planner import Options, Planner
from nas.sampler.problem import Observed, Problem, Step
from nas.sampler.sampler import PlannedSampler
from nas.sampler.study import Proposer, stock_sampler
from nas.sampler.untried import Untried


class Strategy:
    """Starts shapes and promotes trials. All that it knows comes from the history that it is shown."""

    def __init__(self, problem: Problem, sampler: str, seed: int) -> None:
        self._problem, self._sampler, self._seed = problem, sampler, seed
        self._pool = Untried(problem)
        self._planner = Planner(problem, self._pool, seed)
        self._plan = Options()
        self._proposer: Proposer | None = None

    def step(self, history: Sequence[Observed], starts_left: int) -> Step | None:
        """The next piece of work, or None if there is none until a running trial reports."""
        trials = [each for each in history if each.id is not None]
        ours = self._sampler == "auto"
        needed = ours or any(each.state == "waiting" for each in trials)
        plan = self._plan = self._planner.plan(history, starts_left) if needed else Options()
        # A stock sampler does not start the shape that we would, so it is credited with an average one.
        rival = plan.start_rate if ours else plan.blind_rate
        if starts_left <= 0 or (plan.promotion is not None and plan.promotion_rate >= rival):
            return plan.promotion
        if self._proposer is None:
            self._proposer = self._open_study(resumed=len(trials))
        return self._proposer.propose(trials) or plan.promotion

    def _open_study(self, resumed: int) -> Proposer:
        if self._sampler == "auto":
            sampler = PlannedSampler(self._problem.knobs, self._planned, self._seed)
            return Proposer(self._problem, self._pool, sampler, attempts=1)
        stock = stock_sampler(self._sampler, self._problem, self._seed, resumed)
        return Proposer(self._problem, self._pool, *stock)

    def _planned(self, study: Study) -> Draw:
        assert self._plan.start is not None
        return self._plan.start
