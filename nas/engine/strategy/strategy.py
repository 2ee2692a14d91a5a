"""The choice that is made whenever a worker is free."""

from collections.abc import Sequence
from statistics import fmean

from nas.engine.strategy.pool import Pool
from nas.engine.strategy.problem import Observed, Problem, Promote, Step
from nas.engine.strategy.study import Proposer, stock_sampler
from nas.errors import unknown

SAMPLERS = ("auto", "tpe", "nsga2", "gp", "random", "grid")


class Strategy:
    """Starts shapes and promotes trials. All that it knows comes from the history that it is shown."""

    def __init__(self, problem: Problem, sampler: str, seed: int) -> None:
        if sampler not in SAMPLERS:
            raise unknown("sampler", sampler, SAMPLERS)
        self._problem, self._sampler, self._seed = problem, sampler, seed
        self._proposer: Proposer | None = None

    def step(self, history: Sequence[Observed], starts_left: int) -> Step | None:
        """The next piece of work, or None if there is none until a running trial reports."""
        trials = [each for each in history if each.id is not None]
        if self._proposer is None:
            name = "tpe" if self._sampler == "auto" else self._sampler
            stock = stock_sampler(name, self._problem, self._seed, len(trials))
            self._proposer = Proposer(self._problem, Pool(self._problem), *stock)
        if starts_left > 0 and (draw := self._proposer.propose(trials)) is not None:
            return draw
        for rung in range(len(self._problem.rungs) - 1):
            peers = sorted((t for t in trials if t.rung >= rung), key=lambda t: self._score(t, rung))
            for trial in peers[: -(-len(peers) // 2)]:
                if trial.state == "waiting" and trial.rung == rung and trial.id is not None:
                    return Promote(trial.id)
        return None

    def _score(self, trial: Observed, rung: int) -> float:
        for each in self._problem.criteria:
            if each.fidelity and (values := trial.readings.get(each.name, {}).get(rung)):
                return fmean(values) * (1 if each.goal == "min" else -1)
        return 0.0
