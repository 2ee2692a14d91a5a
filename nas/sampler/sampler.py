"""The default Optuna sampler, which maximises the acquisition function over the candidates."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import islice
from threading import Lock
from typing import Any

from optuna import Study
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import BaseSampler, RandomSampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, Trial, TrialState

from nas.arguments import checked
from nas.errors import BadInput, NoMatch
from nas.plugins import Budget, Choice, Draw, Knob, Space
from nas.plugins.spaces import build_valid, draws, resolve_knobs
from nas.sampler.acquisition import Acquisition
from nas.sampler.candidate_pool import CandidatePool
from nas.sampler.priors import loss_prior
from nas.sampler.problem import Criterion, Observed, Problem
from nas.shape import Shape

FIRST_CANDIDATES = 500
# Optuna has no intermediate values for several objectives, so a search's study holds these user attributes.
OBSERVED = "observed"  # of a trial: its `Observed`, or None if it does not count
STARTS_LEFT = "starts_left"  # of the study: how many more trials the search may start
BATCH = "batch"  # of the study: how many shapes it will ask for before it tells of any


class ShapeSampler(BaseSampler):
    """The default sampler, for a plain Optuna study whose objective calls `suggest_shape(trial)`.

    `known` maps the position of each objective that is cheap to compute to the function that does so.
    The others are learned, as are constraints set with `trial.set_constraint`. `loss` is the position
    of an objective that measures a trained model's quality, such as its loss. Its model then starts from
    what published runs say about shapes.
    """

    @checked
    def __init__(
        self,
        space: Space,
        budget: Budget,
        known: Mapping[int, Callable[[Shape], float]] | None = None,
        seed: int = 0,
        loss: int | None = None,
    ) -> None:
        self._known, self._loss, self._prior = dict(known or {}), loss, loss_prior()
        if loss in self._known:
            raise BadInput(f"loss is {loss}, which is also a key of known; a known objective needs no prior")
        stream = draws(space, budget, seed)
        problem = Problem(
            knobs=resolve_knobs(space, budget),
            candidates=list(islice(stream, FIRST_CANDIDATES)),
            more=lambda count: list(islice(stream, count)),
            build=lambda values: build_valid(space, values, budget),
            facts=lambda shape: {str(position): fact(shape) for position, fact in self._known.items()},
            criteria=(),  # read from the study
            rungs=(1,),
        )
        if not problem.candidates:
            raise BadInput(
                f"the space has no shape of {budget.params:,} parameters; widen a knob or the tolerance"
            )
        self._set_up(Acquisition(problem, CandidatePool(problem), seed), in_search=False)

    def _set_up(self, acquisition: Acquisition, in_search: bool) -> None:
        self._acquisition, self._in_search = acquisition, in_search
        self._space = {name: distribution(knob) for name, knob in acquisition.problem.knobs.items()}
        self._independent = RandomSampler(acquisition.seed % 2**32)
        self._shapes: dict[tuple[Any, ...], Shape | None] = {}
        self._batch: deque[Draw] = deque()
        self._lock = Lock()

    @checked
    def suggest_shape(self, trial: Trial) -> Shape:
        """Set an Optuna trial's knobs and give their shape. Raises NoMatch once all have been tried."""
        # With n_jobs, a thread must see the others' shapes before it chooses its own.
        with self._lock:
            values = {name: _suggest(trial, name, knob) for name, knob in self._space.items()}
        if (shape := self._shape(values)) is None:
            raise BadInput(f"the knobs {values} make no shape within the budget")
        return shape

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        """Called by Optuna: all knobs are sampled together."""
        return self._space

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        """Called by Optuna: return the knobs of the best candidate, given the study's trials."""
        if self._batch:
            return self._values_of(self._batch.popleft())
        trials = study.get_trials(deepcopy=False)
        if self._in_search:
            history = [observed for past in trials if (observed := past.user_attrs.get(OBSERVED))]
            starts_left, count = study.user_attrs[STARTS_LEFT], study.user_attrs[BATCH]
            if count > 1:
                self._batch.extend(self._acquisition.best_known(history, count))
                return self._values_of(self._batch.popleft())
        else:
            self._read_criteria(study, trials)
            history = [_observed(past, shape) for past in trials if (shape := self._shape(past.params))]
            starts_left = 1
        if not (starts := self._acquisition.score(history, starts_left).starts):
            raise NoMatch(f"all {len(history)} shapes of the space have been tried; widen a knob for more")
        best, _ = max(starts, key=lambda start: start[1])
        return self._values_of(best)

    def _values_of(self, draw: Draw) -> dict[str, Any]:
        self._shapes[tuple(draw.values[name] for name in self._space)] = draw.shape
        return dict(draw.values)

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        """Called by Optuna: a parameter that is not a knob is sampled at random."""
        return self._independent.sample_independent(study, trial, param_name, param_distribution)

    def _shape(self, params: Mapping[str, Any]) -> Shape | None:
        if not params.keys() >= self._space.keys():
            return None
        values = {name: params[name] for name in self._space}
        if (key := tuple(values.values())) not in self._shapes:
            self._shapes[key] = self._acquisition.problem.build(values)
        return self._shapes[key]

    def _read_criteria(self, study: Study, trials: list[FrozenTrial]) -> None:
        """Take the objectives and constraints from a plain study. A new constraint starts a new model."""
        count = len(study.directions)
        if not self._known.keys() <= set(range(count)):
            raise BadInput(f"known has the keys {list(self._known)}, and the objectives are 0 to {count - 1}")
        if self._loss is not None and self._loss not in range(count):
            raise BadInput(f"loss is {self._loss}, and the objectives are 0 to {count - 1}")
        criteria = [
            Criterion(
                str(position),
                "instant" if position in self._known else "expensive",
                "max" if direction == StudyDirection.MAXIMIZE else "min",
                prior=self._prior if position == self._loss else None,
            )
            for position, direction in enumerate(study.directions)
        ]
        limits = sorted({name for trial in trials for name in trial.constraints})
        criteria += [Criterion(f"limit {name}", "expensive", searched=False, high=0) for name in limits]
        old = self._acquisition
        if criteria != old.problem.criteria:
            self._acquisition = Acquisition(replace(old.problem, criteria=criteria), old.candidates, old.seed)


def search_sampler(acquisition: Acquisition) -> ShapeSampler:
    """Return a `ShapeSampler` for a search's own study, whose problem comes from a spec."""
    sampler = ShapeSampler.__new__(ShapeSampler)
    sampler._set_up(acquisition, in_search=True)
    return sampler


def distribution(knob: Knob) -> BaseDistribution:
    if isinstance(knob, Choice):
        return CategoricalDistribution(knob.options)
    if knob.whole:
        return IntDistribution(int(knob.low), int(knob.high), log=knob.log)
    return FloatDistribution(knob.low, knob.high, log=knob.log)


def _suggest(trial: Trial, name: str, knob: BaseDistribution) -> Any:
    if isinstance(knob, CategoricalDistribution):
        return trial.suggest_categorical(name, knob.choices)
    if isinstance(knob, IntDistribution):
        return trial.suggest_int(name, knob.low, knob.high, log=knob.log)
    assert isinstance(knob, FloatDistribution)
    return trial.suggest_float(name, knob.low, knob.high, log=knob.log)


def _observed(trial: FrozenTrial, shape: Shape) -> Observed:
    if not trial.state.is_finished():
        return Observed(trial.number, shape, trial.params, "running")
    if trial.state != TrialState.COMPLETE:
        return Observed(trial.number, shape, trial.params, "failed")
    values = {str(position): value for position, value in enumerate(trial.values)}
    values |= {f"limit {name}": value for name, value in trial.constraints.items()}
    readings = {name: {0: [value]} for name, value in values.items()}
    return Observed(trial.number, shape, trial.params, "complete", 0, readings)
