"""The shapes worth proposing: valid ones that meet the limits which cost nothing to check."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from nas.engine.measure.request import BoundObjective, within
from nas.engine.measure.sandbox import Sandbox
from nas.engine.plan.plan import Plan
from nas.errors import BadInput
from nas.hardware.figures import Figure
from nas.metric_names import MetricName
from nas.pareto.where import SHAPE_FACTS, Condition
from nas.plugins import Draw
from nas.plugins.knobs import Value
from nas.plugins.metric import Outcome
from nas.plugins.spaces import build_valid, draws
from nas.sampler import Criterion, Forecast, Problem, loss_prior
from nas.sampler.features import Array
from nas.shape import Shape
from nas.units import NORMAL_MARGIN, format_quantity

Predict = Callable[[Sequence[Shape]], Forecast]

INITIAL_CANDIDATES = 300
# The space counts as exhausted when the limits rule out this many shapes in a row.
MAX_RULED_OUT = 3_000
# Shapes of one budget take about the same memory, so far fewer show that none fits.
_MAX_MISFITS = 300
# An objective that has failed this often, and never given a value, counts as broken.
FAILURES_TO_STOP = 3
# After this long, a slow or hanging plug-in makes for fewer candidates, not for a longer wait.
_FILTER_SECONDS = 5


class CandidateFilter:
    """Draws shapes from the space, measures their instant objectives, and drops those that break a limit."""

    def __init__(self, plan: Plan, sandbox: Sandbox, trials: int | None = None) -> None:
        self._plan, self._sandbox, self._trials = plan, sandbox, trials or plan.trials
        self._space = plan.space.plugin.open()
        self._names = [
            name for name in plan.criteria if plan.cost(name) == "instant" and not plan.is_gap(name)
        ]
        self._limits = [limit for limit in plan.limits if self._is_known_in_advance(limit.name)]
        criteria = {MetricName.parse(name).base for name in plan.criteria}
        self._timings = [timings for name, timings in plan.timings.items() if name in criteria]
        self._models = {
            name: objective.load_cost_model()
            for name, objective in plan.objectives.items()
            if objective.modelled and name in criteria
        }
        # A listed shape is never dropped for a prediction: as a trial, it says why it is infeasible.
        screens = {} if plan.space.listed else self._models
        self._must_fit = {model.serving: model for model in screens.values() if model.serving.hardware}
        self._screened = [limit for limit in plan.limits if limit.name in screens and self._screens(limit)]
        self._outcomes: dict[tuple[str, str], Outcome] = {}
        self._worst: dict[str, float] = {}
        self._nearest_miss: tuple[float, str] = (math.inf, "")
        self._smallest_misfit: tuple[float, str] = (math.inf, "")
        self._any_fits = not self._must_fit
        tries_all = plan.space.listed and self._trials >= plan.space.default_trials
        self._in_order = tries_all and plan.spec.run.sampler == "auto"
        self._passing = self._draws()
        self._drawn, self._failures, self._seconds = 0, 0, 0.0
        self.exhausted = False

    def outcome(self, objective: BoundObjective, shape: Shape) -> Outcome:
        """An instant objective's outcome, which is measured only once."""
        key = (objective.name, shape.id)
        if key not in self._outcomes:
            request = self._plan.request(objective, shape, self._plan.spec.seed)
            outcome = self._outcomes[key] = self._sandbox.measure(request)
            self._seconds += outcome.seconds
            self._failures += outcome.state == "failed"
        return self._outcomes[key]

    def draw(self, count: int) -> list[Draw]:
        """The next candidates. Once filtering has been slow, only twice as many as the search needs."""
        found: list[Draw] = []
        with within(self._plan.context.folder):
            while len(found) < count and not (self.exhausted or self._too_slow()):
                if (draw := next(self._passing, None)) is None:
                    self.exhausted = True
                else:
                    found.append(draw)
                    self._drawn += 1
        return found

    def possible_trials(self, shapes: Iterable[Shape], wanted: int) -> int:
        """How many of the wanted trials there can be, given the shapes that were drawn."""
        distinct = {*shapes, self._plan.space.baseline} - {None}
        return min(wanted, len(distinct)) if self.exhausted else wanted

    def require_any(self) -> None:
        """Refuse a spec that leaves nothing to propose."""
        if self.draw(1):
            return
        if miss := self._nearest_miss[1]:
            raise BadInput(f"limits: no shape of the space meets them; the nearest miss has {miss}")
        if misfit := self._smallest_misfit[1]:
            raise BadInput(f"devices: no shape of the space fits. Take the smallest: {misfit}")
        paths = " and ".join(str(timings.path) for timings in self._timings)
        raise BadInput(f"{paths}: no shape that was timed is in this space; run `nas time` with this spec")

    def problem(self, predict_gap: Predict | None = None) -> Problem:
        """The search as the sampler sees it. One that has a gap among its criteria needs `predict_gap`."""
        plan = self._plan
        criteria = [self._criterion(name, predict_gap) for name in plan.criteria]
        initial, rungs = self.draw(INITIAL_CANDIDATES), [rung.tokens for rung in plan.rungs]
        return Problem(
            plan.space.knobs, initial, self.draw, self._build, self._facts, criteria, rungs, self._in_order
        )

    def _too_slow(self) -> bool:
        never_valued = any(name not in self._worst for name in self._names)
        broken = never_valued and self._failures >= FAILURES_TO_STOP
        return self._seconds > _FILTER_SECONDS and (broken or self._drawn >= 2 * self._trials)

    def _is_known_in_advance(self, name: str) -> bool:
        """The prior gives the gap, unless the runs of earlier searches are still to be added to it."""
        plan = self._plan
        if not plan.is_gap(name):
            return plan.cost(name) == "instant"
        assert plan.full_size is not None
        return bool(plan.full_size.estimator.runs) or not plan.spec.prior.searches

    def _screens(self, limit: Condition) -> bool:
        """Whether it bounds a measured time that is calibrated. Predicted memory counts more than tensors."""
        objective = self._plan.objectives[limit.name]
        is_timed = objective.metric.cost != "instant" and objective.prediction != "memory"
        return is_timed and limit.operator != "==" and bool(self._models[limit.name].hardware.calibration)

    def _criterion(self, name: str, predict_gap: Predict | None) -> Criterion:
        plan, parsed, metric = self._plan, MetricName.parse(name), self._plan.metric_of(name)
        assert metric is not None
        low, high = -math.inf, math.inf
        for limit in plan.limits:
            if limit.name == name and limit.operator in (">", ">=", "=="):
                low = max(low, limit.threshold(plan.unit(name)))
            if limit.name == name and limit.operator in ("<", "<=", "=="):
                high = min(high, limit.threshold(plan.unit(name)))
        searched, goal = name in plan.spec.objectives, metric.goal_of(parsed.field)
        criterion = Criterion(name, metric.cost, goal, searched, low=low, high=high)
        if plan.is_gap(name):
            return replace(criterion, fidelity=metric.cost == "expensive", predict=predict_gap)
        is_loss = metric.role == "quality" and parsed.field is None
        prior = loss_prior(plan.prior, plan.context.proxy.context) if is_loss else None
        if name in self._models and metric.cost != "instant":
            prior = partial(self._log_predictions, name, 1 if goal == "min" else -1)
        return replace(criterion, fidelity=plan.objectives[parsed.base].trains, prior=prior)

    def _predict(self, name: str, shape: Shape) -> Figure:
        figure: Figure = getattr(self._models[name], str(self._plan.objectives[name].prediction))(shape)
        return figure

    def _log_predictions(self, name: str, sign: int, shapes: Sequence[Shape]) -> Array:
        return sign * np.log([self._predict(name, shape).value for shape in shapes])

    def _draws(self) -> Iterator[Draw]:
        plan, misses = self._plan, 0
        source = draws(self._space, plan.space.budget, plan.spec.seed, in_order=self._in_order)
        if self._timings:  # only the shapes in the file can be searched
            source = filter(self._in_space, self._timings[0].draws)
        for draw in source:
            if self._admits(draw.shape):
                misses = 0
                yield draw
            elif (misses := misses + 1) >= (MAX_RULED_OUT if self._any_fits else _MAX_MISFITS):
                return

    def _in_space(self, draw: Draw) -> bool:
        knobs, budget = self._plan.space.knobs, self._plan.space.budget
        return (
            draw.values.keys() == knobs.keys()
            and all(draw.values[name] in knobs[name] for name in knobs)
            and build_valid(self._space, draw.values, budget) == draw.shape
        )

    def _build(self, values: Mapping[str, Value]) -> Shape | None:
        with within(self._plan.context.folder):
            shape = build_valid(self._space, values, self._plan.space.budget)
        return shape if shape is not None and self._admits(shape) else None

    def _admits(self, shape: Shape) -> bool:
        if any(shape.id not in timings.outcomes for timings in self._timings):
            return False
        if not self._fits(shape):
            return False
        for name in self._names:
            self._value(name, shape)
        distance, misses = 0.0, []
        for limit in self._screened:
            figure, unit = self._predict(limit.name, shape), self._plan.unit(limit.name)
            # A shape that is dropped is never timed, so it gets twice the interval.
            ends = (figure.value * (end / figure.value) ** 2 for end in (figure.low, figure.high))
            if not any(limit.holds(end, unit) for end in ends):
                distance += limit.shortfall(figure.value, unit)
                misses.append(f"a predicted {limit.name} of {format_quantity(figure.value, unit)}")
        for limit in self._limits:
            gap, unit = self._plan.is_gap(limit.name), self._plan.unit(limit.name)
            value = self._best_gap(limit, shape) if gap else self._value(limit.name, shape)
            if value is not None and not limit.holds(value, unit):
                distance += limit.shortfall(value, unit)
                misses.append(f"{limit.name} = {format_quantity(value, unit)}")
        if misses:
            self._nearest_miss = min(self._nearest_miss, (distance, " and ".join(misses)))
        return not misses

    def _fits(self, shape: Shape) -> bool:
        for model in self._must_fit.values():
            if reason := model.objection(shape):
                size = model.runtime.weight_bytes(shape) + model.runtime.cache_bytes(shape)
                self._smallest_misfit = min(self._smallest_misfit, (size, reason))
                return False
        self._any_fits = True
        return True

    def _best_gap(self, limit: Condition, shape: Shape) -> float:
        """The gap before this search's runs or, if some will follow, the better end of its interval."""
        full_size = self._plan.full_size
        assert full_size is not None
        if full_size.quality is None:
            return float(full_size.estimator.mean([shape])[0])
        (mean,), (sd,) = full_size.estimator.predict([shape])
        ends = mean - NORMAL_MARGIN * sd, mean + NORMAL_MARGIN * sd
        return float(min(ends, key=lambda end: limit.shortfall(end, self._plan.unit(limit.name))))

    def _value(self, name: str, shape: Shape) -> float | None:
        if (objective := self._plan.objective_of(name)) is None:
            return SHAPE_FACTS[name](shape)
        outcome, field = self.outcome(objective, shape), MetricName.parse(name).field
        value = outcome.metrics.get(field) if field else outcome.value
        if value is not None:
            worse = max if objective.metric.goal_of(field) == "min" else min
            self._worst[name] = worse(value, self._worst.get(name, value))
        return value

    def _facts(self, shape: Shape) -> dict[str, float]:
        """Where a plug-in failed, the sampler is told the worst value so far. The trial gets the failure."""
        values, full_size = {name: self._value(name, shape) for name in self._names}, self._plan.full_size
        if full_size and full_size.metric and full_size.metric.cost == "instant":
            values[full_size.metric.name] = float(full_size.estimator.mean([shape])[0])
        return {
            name: self._worst.get(name, 1.0) if value is None else value for name, value in values.items()
        }
