"""Our Optuna sampler: the valid shape with the most expected hypervolume gain for its cost."""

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

from nas.errors import BadInput, NoMatch
from nas.plugins import Budget, Draw, Knob, Space
from nas.plugins.spaces import build_valid, draws, resolve_knobs
from nas.sampler.distributions import distribution
from nas.sampler.planner import Planner
from nas.sampler.problem import Criterion, Observed, Problem
from nas.sampler.untried import Untried
from nas.shape import Shape

POOL = 500


class PlannedSampler(BaseSampler):
    """Sets all knobs at once, to those of the shape that `choose` gives. Other parameters are random."""

    def __init__(self, knobs: Mapping[str, Knob], choose: Callable[[Study], Draw], seed: int) -> None:
        self._space = {name: distribution(knob) for name, knob in knobs.items()}
        self._choose, self._random = choose, RandomSampler(seed % 2**32)

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self._space

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return dict(self._choose(study).values)

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return self._random.sample_independent(study, trial, param_name, param_distribution)


class ShapeSampler(PlannedSampler):
    """The default sampler, for a plain Optuna study whose objective calls `suggest_shape(trial)`.

    `known` maps the position of each objective that is cheap to compute to the function that does so.
    The others are learned, as are constraints set with `trial.set_constraint`.
    """

    def __init__(
        self,
        space: Space,
        budget: Budget,
        known: Mapping[int, Callable[[Shape], float]] | None = None,
        seed: int = 0,
    ) -> None:
        self._knobs = resolve_knobs(space, budget)
        super().__init__(self._knobs, self._best, seed)
        self._known, self._seed = dict(known or {}), seed
        stream = draws(space, budget, seed)
        self._problem = Problem(
            knobs=self._knobs,
            candidates=list(islice(stream, POOL)),
            more=lambda count: list(islice(stream, count)),
            build=lambda values: build_valid(space, values, budget),
            facts=lambda shape: {str(position): fact(shape) for position, fact in self._known.items()},
            criteria=(),
            rungs=(1,),
        )
        if not self._problem.candidates:
            raise BadInput(
                f"the space has no shape of {budget.params:,} parameters; widen a knob or the tolerance"
            )
        self._pool = Untried(self._problem)
        self._planner: Planner | None = None
        self._shapes: dict[tuple[Any, ...], Shape | None] = {}
        self._lock = Lock()

    def suggest_shape(self, trial: Trial) -> Shape:
        """Set an Optuna trial's knobs and give their shape. Raises NoMatch once all have been tried."""
        # With n_jobs, a thread must see the others' shapes before it chooses its own.
        with self._lock:
            values = {name: _suggest(trial, name, each) for name, each in self._space.items()}
        if (shape := self._shape(values)) is None:
            raise BadInput(f"the knobs {values} make no shape within the budget")
        return shape

    def _shape(self, params: Mapping[str, Any]) -> Shape | None:
        if not params.keys() >= self._knobs.keys():
            return None
        values = {name: params[name] for name in self._knobs}
        if (key := tuple(values.values())) not in self._shapes:
            self._shapes[key] = self._problem.build(values)
        return self._shapes[key]

    def _best(self, study: Study) -> Draw:
        trials = study.get_trials(deepcopy=False)
        criteria = self._criteria(study, trials)
        if self._planner is None or criteria != self._problem.criteria:
            self._problem = replace(self._problem, criteria=criteria)
            self._planner = Planner(self._problem, self._pool, self._seed)
        history = [_observed(trial, shape) for trial in trials if (shape := self._shape(trial.params))]
        if (draw := self._planner.plan(history, starts_left=1).start) is None:
            raise NoMatch(f"all {len(history)} shapes of the space have been tried; widen a knob for more")
        return draw

    def _criteria(self, study: Study, trials: list[FrozenTrial]) -> list[Criterion]:
        count = len(study.directions)
        if not self._known.keys() <= set(range(count)):
            raise BadInput(f"known has the keys {list(self._known)}, and the objectives are 0 to {count - 1}")
        objectives = [
            Criterion(
                str(position),
                "instant" if position in self._known else "expensive",
                "max" if direction == StudyDirection.MAXIMIZE else "min",
            )
            for position, direction in enumerate(study.directions)
        ]
        limits = sorted({name for trial in trials for name in trial.constraints})
        return objectives + [
            Criterion(f"limit {name}", "expensive", searched=False, high=0) for name in limits
        ]


def _observed(trial: FrozenTrial, shape: Shape) -> Observed:
    if not trial.state.is_finished():
        return Observed(trial.number, shape, trial.params, "running")
    if trial.state != TrialState.COMPLETE:
        return Observed(trial.number, shape, trial.params, "failed")
    values = {str(position): value for position, value in enumerate(trial.values)}
    values |= {f"limit {name}": value for name, value in trial.constraints.items()}
    readings = {name: {0: [value]} for name, value in values.items()}
    return Observed(trial.number, shape, trial.params, "complete", 0, readings)


def _suggest(trial: Trial, name: str, knob: BaseDistribution) -> Any:
    if isinstance(knob, CategoricalDistribution):
        return trial.suggest_categorical(name, knob.choices)
    if isinstance(knob, IntDistribution):
        return trial.suggest_int(name, knob.low, knob.high, log=knob.log)
    assert isinstance(knob, FloatDistribution)
    return trial.suggest_float(name, knob.low, knob.high, log=knob.log)
