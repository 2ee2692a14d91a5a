"""A search's Optuna study, which proposes every shape, and the choice between starting and promoting."""

import math
from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import optuna
from optuna import Study
from optuna.samplers import BaseSampler, GridSampler, NSGAIISampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, Trial, TrialState

from nas.plugins import Choice, Draw, Knob
from nas.plugins.knobs import Value
from nas.sampler.acquisition import Acquisition
from nas.sampler.candidate_pool import MIN_RANDOM, CandidatePool
from nas.sampler.problem import Criterion, Observed, Problem, Promote
from nas.sampler.sampler import BATCH, OBSERVED, STARTS_LEFT, distribution, search_sampler
from nas.shape import Shape

# Optuna's default of 50 would leave most searches in their first, random generation.
POPULATION = 10
GRID_POINTS, MAX_GRID_CELLS = 7, 5_000
_DIRECTIONS = {"min": StudyDirection.MINIMIZE, "max": StudyDirection.MAXIMIZE}


@contextmanager
def quiet() -> Iterator[None]:
    """Silence Optuna's log within the block, so that the user's own studies still log."""
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)


class Strategy:
    """Decides what a free worker does next. It can be rebuilt from the history at any time."""

    def __init__(self, problem: Problem, sampler: str, seed: int) -> None:
        self._sampler = sampler
        self._acquisition = Acquisition(problem, CandidatePool(problem), seed)
        self._study: SearchStudy | None = None

    def step(self, history: Sequence[Observed], starts_left: int) -> Draw | Promote | None:
        """Return a shape to start or a trial to promote, or None until a running trial reports."""
        promotion, beats_start = self._best_promotion(history, starts_left)
        if beats_start or starts_left <= 0:
            return promotion
        return next(iter(self.starts(history, starts_left, 1)), promotion)

    def starts(self, history: Sequence[Observed], starts_left: int, count: int) -> list[Draw]:
        """Return up to `count` shapes to start. Several are only for a problem that is known in advance."""
        if self._acquisition.problem.in_order:
            tried = {observed.shape.id for observed in history if observed.id is not None}
            return self._acquisition.candidates.untried(tried)[:count]
        if self._study is None and self._sampler == "auto":
            self._study = DefaultStudy(self._acquisition)
        elif self._study is None:
            resumed = sum(observed.id is not None for observed in history)
            self._study = StockStudy(self._acquisition, self._sampler, resumed)
        return self._study.propose(history, starts_left, count)

    def _best_promotion(self, history: Sequence[Observed], starts_left: int) -> tuple[Promote | None, bool]:
        """Return the best promotion, if any is worthwhile, and whether it beats starting a new trial."""
        if not any(observed.state == "waiting" for observed in history):
            return None, False
        scores = self._acquisition.score(history, starts_left)
        if not scores.promotions:
            return None, False
        trial, value = max(scores.promotions.items(), key=lambda item: item[1])
        if self._sampler == "auto":
            return Promote(trial), all(value >= start for _, start in scores.starts)
        # A stock sampler does not maximise the acquisition function, so its start counts as an average one.
        return Promote(trial), value >= scores.mean_start


class SearchStudy(ABC):
    """An in-memory Optuna study that is brought up to date with the history before each proposal."""

    def __init__(self, acquisition: Acquisition, sampler: BaseSampler, attempts: int) -> None:
        self._problem, self._candidates = acquisition.problem, acquisition.candidates
        self._attempts = attempts
        self._distributions = {name: distribution(knob) for name, knob in self._problem.knobs.items()}
        self._trials: dict[str, Trial] = {}  # by shape id
        directions = [_DIRECTIONS[objective.goal] for objective in self._problem.objectives]
        with quiet():
            self.study = optuna.create_study(directions=directions, sampler=sampler)

    @abstractmethod
    def _update(self, history: Sequence[Observed], starts_left: int, count: int) -> None: ...

    def _shape(self, values: Mapping[str, Value]) -> Shape | None:
        return self._problem.build(values)

    @quiet()
    def propose(self, history: Sequence[Observed], starts_left: int, count: int = 1) -> list[Draw]:
        """Ask the study for valid, untried shapes. Return fewer if the space has run out."""
        tried = {observed.shape.id for observed in history if observed.id is not None}
        untried = self._candidates.untried(tried, max(MIN_RANDOM, count))
        self._update(history, starts_left, count := min(count, len(untried)))
        proposed = []
        for _ in range(count):
            proposed.append(draw := self._ask(tried, untried[0].values))
            tried.add(draw.shape.id)
        return proposed

    def _ask(self, tried: Container[str], wanted: Mapping[str, Value]) -> Draw:
        """If the sampler finds no shape in its attempts, take the candidate nearest to its last proposal."""
        for _ in range(self._attempts):
            if isinstance(sampler := self.study.sampler, _Grid) and sampler.exhausted:
                break
            trial = self.study.ask(self._distributions)
            wanted = trial.params
            shape = self._shape(wanted)
            if shape is not None and shape.id not in tried:
                self._trials[shape.id] = trial
                return Draw(dict(wanted), shape)
            self.study.tell(trial, state=TrialState.FAIL)
        return self._candidates.nearest(wanted, tried)


class DefaultStudy(SearchStudy):
    """The study of a `ShapeSampler`. It has a trial for every observation, with all rungs and seeds.

    Its trials stay open, since Optuna freezes a finished trial, and repeats bring new readings at any time.
    """

    def __init__(self, acquisition: Acquisition) -> None:
        self._sampler = search_sampler(acquisition)
        super().__init__(acquisition, self._sampler, attempts=1)
        self._held: dict[str, Observed] = {}

    def _shape(self, values: Mapping[str, Value]) -> Shape | None:
        return self._sampler._shape(values)  # which has built it already

    def _update(self, history: Sequence[Observed], starts_left: int, count: int) -> None:
        self.study.set_user_attr(STARTS_LEFT, starts_left)
        self.study.set_user_attr(BATCH, count)
        current = {
            f"borrowed {observed.shape.id}" if observed.id is None else observed.shape.id: observed
            for observed in history
        }
        for key in self._held | current:
            if key not in self._trials:
                self._trials[key] = self.study.ask()
            if current.get(key) != self._held.get(key):
                self._trials[key].set_user_attr(OBSERVED, current.get(key))
        self._held = current


class StockStudy(SearchStudy):
    """The study of one of Optuna's samplers. It gets each trial's first results, which are comparable."""

    def __init__(self, acquisition: Acquisition, name: str, resumed: int) -> None:
        super().__init__(acquisition, *_stock_sampler(name, acquisition.problem, acquisition.seed, resumed))
        self._told: set[str] = set()
        self._worst: dict[str, float] = {}
        self._limited = [
            criterion
            for criterion in self._problem.criteria
            if criterion.cost != "instant" and (criterion.limits or any(map(math.isfinite, criterion.bounds)))
        ]

    def _update(self, history: Sequence[Observed], starts_left: int, count: int) -> None:
        for observed in history:
            if observed.values is not None and (key := observed.shape.id) not in self._told:
                if key not in self._trials:
                    self._trials[key] = self._adopt(observed.values)
                self._tell(self._trials[key], observed)

    def _adopt(self, values: Mapping[str, Value]) -> Trial:
        """Add a trial for knob values that the sampler did not propose in this study."""
        self.study.enqueue_trial(dict(values))
        trial = self.study.ask(self._distributions)
        if isinstance(sampler := self.study.sampler, NSGAIISampler):
            # It breeds only from trials that have a generation.
            sampler.get_trial_generation(self.study, self.study.get_trials(deepcopy=False)[trial.number])
        return trial

    def _tell(self, trial: Trial, observed: Observed) -> None:
        """Finish the trial, unless it still waits for the first reading of an objective."""
        unfinished = observed.state in ("running", "waiting")
        if unfinished and observed.rung < 0:
            return
        objectives, facts = self._problem.objectives, self._problem.facts(observed.shape)
        results = [_first_result(objective, observed, facts) for objective in objectives]
        if unfinished and None in results:
            return
        self._told.add(observed.shape.id)
        if self._limited:
            trial.set_constraint("limits", self._violation(observed))
        # Optuna learns only from complete trials, so a missing value is imputed as the worst so far.
        values = []
        for objective, result in zip(objectives, results, strict=True):
            if result is not None:
                worse = max if objective.goal == "min" else min
                self._worst[objective.name] = worse(result, self._worst.get(objective.name, result))
            if objective.name in self._worst:
                values.append(self._worst[objective.name] if result is None else result)
        if observed.state == "failed" or len(values) < len(results):
            self.study.tell(trial, state=TrialState.FAIL)
        else:
            self.study.tell(trial, values)

    def _violation(self, observed: Observed) -> float:
        """Return the largest relative violation of a limit, which is at most zero if none is broken."""
        violations = []
        for criterion in self._limited:
            if readings := observed.readings.get(criterion.name, {}).get(self._problem.last_rung):
                value, (low, high) = fmean(readings), criterion.bounds
                violations.append(max(value - high, low - value, -1e9) / (abs(value) or 1))
        violation = max(violations, default=0.0)
        return 1.0 if observed.state == "infeasible" and violation <= 0 else violation


def _first_result(objective: Criterion, observed: Observed, facts: Mapping[str, float]) -> float | None:
    if objective.cost == "instant":
        return float(facts[objective.name])
    readings = observed.readings.get(objective.name)
    return fmean(readings[min(readings)]) if readings else None


def _stock_sampler(name: str, problem: Problem, seed: int, resumed: int) -> tuple[BaseSampler, int]:
    """Return one of Optuna's samplers, and how many attempts it gets at a valid, untried shape."""
    if name == "grid":
        sampler = _Grid(problem.knobs, seed % 2**32)
        return sampler, sampler.cells
    seed = (seed + 7919 * resumed) % 2**32  # with the same seed, it would repeat its first proposals
    if name == "tpe":
        return optuna.samplers.TPESampler(seed=seed), 5
    if name == "nsga2":
        return NSGAIISampler(population_size=POPULATION, seed=seed), 20
    if name == "gp":
        return optuna.samplers.GPSampler(seed=seed), 1  # it takes seconds, and would propose the same again
    return optuna.samplers.RandomSampler(seed=seed), 20


class _Grid(GridSampler):
    """A grid over the knobs that says when it is exhausted. Optuna's then repeats itself, and slowly."""

    def __init__(self, knobs: Mapping[str, Knob], seed: int) -> None:
        axes = {name: _axis(knob) for name, knob in knobs.items()}
        while (cells := math.prod(map(len, axes.values()))) > MAX_GRID_CELLS:
            longest = max(axes, key=lambda name: len(axes[name]))
            axes[longest] = axes[longest][::2]
        super().__init__(axes, seed)
        self.cells, self.exhausted = cells, False

    def before_trial(self, study: Study, trial: FrozenTrial) -> None:
        self.exhausted = trial.number + 1 >= self.cells
        super().before_trial(study, trial)

    def after_trial(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing. Optuna's stops the study at the last cell, which is an error under ask and tell."""


def _axis(knob: Knob) -> list[Value]:
    """Return all of a knob's values if they are few, and otherwise evenly spaced ones."""
    if isinstance(knob, Choice):
        return list(knob.options)
    if knob.options is not None and len(knob.options) <= 4 * GRID_POINTS:
        return list(knob.options)
    return list(dict.fromkeys(knob.at(step / (GRID_POINTS - 1)) for step in range(GRID_POINTS)))
