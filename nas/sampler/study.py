"""The Optuna study that every proposal goes through, kept in step with the history."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import optuna
from optuna import Study
from optuna.samplers import BaseSampler, GridSampler, NSGAIISampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, Trial, TrialState

from nas.plugins import Draw
from nas.plugins.knobs import Value
from nas.sampler.distributions import distance, distribution, grid
from nas.sampler.problem import Criterion, Observed, Problem
from nas.sampler.untried import Untried

# Optuna's 50 would leave most searches in their first, random generation.
POPULATION = 10
_DIRECTIONS = {"min": StudyDirection.MINIMIZE, "max": StudyDirection.MAXIMIZE}


@contextmanager
def quiet() -> Iterator[None]:
    """Silences Optuna, without doing so for the user's own studies."""
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)


class _Grid(GridSampler):
    """Says when its last cell has been handed out, since it then repeats itself, and slowly."""

    def __init__(self, axes: Mapping[str, Sequence[Value]], seed: int) -> None:
        super().__init__(axes, seed)
        self.cells, self.exhausted = math.prod(map(len, axes.values())), False

    def before_trial(self, study: Study, trial: FrozenTrial) -> None:
        self.exhausted = trial.number + 1 >= self.cells
        super().before_trial(study, trial)

    def after_trial(self, *args: Any, **kwargs: Any) -> None:
        """Optuna's stops the study at the last cell, which is an error under ask and tell."""


def stock_sampler(name: str, problem: Problem, seed: int, resumed: int) -> tuple[BaseSampler, int]:
    """One of Optuna's samplers, and how often to ask it for a new, valid shape before helping it."""
    if name == "grid":
        sampler = _Grid(grid(problem.knobs), seed % 2**32)
        return sampler, sampler.cells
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

    def __init__(self, problem: Problem, pool: Untried, sampler: BaseSampler, attempts: int) -> None:
        self._problem, self._pool, self._attempts = problem, pool, attempts
        self._distributions = {name: distribution(knob) for name, knob in problem.knobs.items()}
        self._searched = [criterion for criterion in problem.criteria if criterion.searched]
        self._limited = [
            each
            for each in problem.criteria
            if each.cost != "instant" and (math.isfinite(each.low) or math.isfinite(each.high))
        ]
        self._worst: dict[str, float] = {}
        self._open: dict[str, Trial] = {}
        self._told: set[str] = set()
        directions = [_DIRECTIONS[criterion.goal] for criterion in self._searched]
        with quiet():
            self.study = optuna.create_study(directions=directions, sampler=sampler)

    @quiet()
    def propose(self, trials: Sequence[Observed]) -> Draw | None:
        """A shape that is not among `trials`, or None if the space has run out."""
        for trial in trials:
            if trial.values is not None and trial.shape.id not in self._told:
                self._tell(trial, trial.values)
        seen = {trial.shape.id for trial in trials}
        if not (unseen := self._pool.unseen(seen)):
            return None
        wanted = unseen[0].values
        for _ in range(self._attempts):
            if isinstance(sampler := self.study.sampler, _Grid) and sampler.exhausted:
                break
            asked = self.study.ask(self._distributions)
            wanted = asked.params
            shape = self._problem.build(asked.params)
            if shape is not None and shape.id not in seen:
                self._open[shape.id] = asked
                return Draw(asked.params, shape)
            self.study.tell(asked, state=TrialState.FAIL)
        return min(unseen, key=lambda draw: distance(self._problem.knobs, draw.values, wanted))

    def _tell(self, trial: Observed, values: Mapping[str, Value]) -> None:
        key = trial.shape.id
        if key not in self._open:
            self._open[key] = self._adopt(values)
        if trial.state in ("running", "waiting") and trial.rung < 0:
            return
        facts = self._problem.facts(trial.shape)
        results = [_first(each, trial, facts) for each in self._searched]
        if trial.state in ("running", "waiting") and None in results:
            return
        asked = self._open.pop(key)
        self._told.add(key)
        if self._limited:
            asked.set_constraint("limits", self._excess(trial))
        # Optuna learns only from complete trials, so what an infeasible one lacks is the worst yet.
        told = []
        for each, result in zip(self._searched, results, strict=True):
            if result is not None:
                worse = max if each.goal == "min" else min
                self._worst[each.name] = worse(result, self._worst.get(each.name, result))
            if each.name in self._worst:
                told.append(self._worst[each.name] if result is None else result)
        if trial.state == "failed" or len(told) < len(results):
            self.study.tell(asked, state=TrialState.FAIL)
        else:
            self.study.tell(asked, told)

    def _excess(self, trial: Observed) -> float:
        """By how much the trial breaks its worst limit; at most zero if it breaks none."""
        last, excesses = max(len(self._problem.rungs) - 1, 0), []
        for each in self._limited:
            if readings := trial.readings.get(each.name, {}).get(last):
                value = fmean(readings)
                excesses.append(max(value - each.high, each.low - value) / (abs(value) or 1))
        excess = max(excesses, default=0.0)
        return 1.0 if trial.state == "infeasible" and excess <= 0 else excess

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
