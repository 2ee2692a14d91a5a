"""The Optuna study that every proposal goes through, kept in step with the history."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import optuna
from optuna.samplers import BaseSampler, GridSampler, NSGAIISampler
from optuna.trial import Trial, TrialState

from nas.engine.strategy.distributions import distance, distribution, grid
from nas.engine.strategy.pool import Pool
from nas.engine.strategy.problem import Criterion, Observed, Problem
from nas.plugins import Draw
from nas.plugins.knobs import Value

# Optuna's 50 would leave most searches in their first, random generation.
POPULATION = 10


class _Grid(GridSampler):
    def after_trial(self, *args: Any, **kwargs: Any) -> None:
        """Optuna's stops the study at the last cell, which is an error under ask and tell."""


def stock_sampler(name: str, problem: Problem, seed: int, resumed: int) -> tuple[BaseSampler, int]:
    """One of Optuna's samplers, and how often to ask it for a new, valid shape before helping it."""
    if name == "grid":
        axes = grid(problem.knobs)
        return _Grid(axes, seed=seed % 2**32), math.prod(map(len, axes.values()))
    seed = (seed + 7919 * resumed) % 2**32  # with the same seed, it would repeat its first proposals
    if name == "tpe":
        return optuna.samplers.TPESampler(seed=seed), 5
    if name == "nsga2":
        return NSGAIISampler(population_size=POPULATION, seed=seed), 20
    if name == "gp":
        return optuna.samplers.GPSampler(seed=seed), 1  # it takes seconds, and would say the same again
    return optuna.samplers.RandomSampler(seed=seed), 20


class Proposer:
    """Asks a study for shapes, and tells it each trial's first results, so that like meets like."""

    def __init__(self, problem: Problem, pool: Pool, sampler: BaseSampler, attempts: int) -> None:
        self._problem, self._pool, self._attempts = problem, pool, attempts
        self._distributions = {name: distribution(knob) for name, knob in problem.knobs.items()}
        self._searched = [criterion for criterion in problem.criteria if criterion.searched]
        self._open: dict[str, Trial] = {}
        self._told: set[str] = set()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        directions = [f"{criterion.goal}imize" for criterion in self._searched]
        self.study = optuna.create_study(directions=directions, sampler=sampler)

    def propose(self, trials: Sequence[Observed]) -> Draw | None:
        """A shape that is not among `trials`, or None if the space has run out."""
        for trial in trials:
            if trial.values is not None and trial.shape.id not in self._told:
                self._tell(trial, trial.values)
        seen = {trial.shape.id for trial in trials}
        if not (unseen := self._pool.unseen(seen)):
            return None
        for _ in range(self._attempts):
            asked = self.study.ask(self._distributions)
            shape = self._problem.build(asked.params)
            if shape is not None and shape.id not in seen:
                self._open[shape.id] = asked
                return Draw(asked.params, shape)
            self.study.tell(asked, state=TrialState.FAIL)
        wanted = asked.params
        return min(unseen, key=lambda draw: distance(self._problem.knobs, draw.values, wanted))

    def _tell(self, trial: Observed, values: Mapping[str, Value]) -> None:
        key = trial.shape.id
        if key not in self._open:
            self._open[key] = self._adopt(values)
        ended = trial.state not in ("running", "waiting")
        facts = self._problem.facts(trial.shape)
        results = {each.name: _first(each, trial, facts) for each in self._problem.criteria}
        known = {name: value for name, value in results.items() if value is not None}
        if not ended and len(known) < len(results):
            return
        asked = self._open.pop(key)
        self._told.add(key)
        if trial.state == "failed":
            self.study.tell(asked, state=TrialState.FAIL)
            return
        self.study.tell(asked, [known.get(each.name, 0.0) for each in self._searched])

    def _adopt(self, values: Mapping[str, Value]) -> Trial:
        """A trial for knob values that the sampler did not propose in this study."""
        self.study.enqueue_trial(dict(values))
        asked = self.study.ask(self._distributions)
        if isinstance(sampler := self.study.sampler, NSGAIISampler):
            # It breeds only from trials that have a generation.
            sampler.get_trial_generation(self.study, self.study.get_trials(deepcopy=False)[asked.number])
        return asked


def _first(criterion: Criterion, trial: Observed, facts: Mapping[str, float]) -> float | None:
    if criterion.cost == "instant":
        return float(facts[criterion.name])
    readings = trial.readings.get(criterion.name)
    return fmean(readings[min(readings)]) if readings else None
