"""What is known of a shape before it is a trial, and whether that already rules it out."""

from typing import NamedTuple

from nas.engine.measure.request import BoundObjective
from nas.engine.measure.run import measure
from nas.engine.measure.sandbox import Sandbox
from nas.engine.plan.plan import Plan
from nas.hardware.figures import Figure
from nas.metric_names import MetricName
from nas.pareto.where import SHAPE_FACTS, Condition, Limit
from nas.plugins.metric import Outcome
from nas.shape import Shape
from nas.units import NORMAL_MARGIN, format_quantity

# An objective that has failed this often, and never given a value, counts as broken.
FAILURES_TO_STOP = 3


class Miss(NamedTuple):
    """Why a shape is ruled out. The lesser of two is the nearer.

    `distance` is the limits' relative shortfalls added up or, for a `misfit` on the hardware, its bytes.
    """

    misfit: bool
    distance: float
    text: str


class _Range(NamedTuple):
    """A value that is known in advance, and what measuring the shape could still make of it."""

    value: float
    low: float
    high: float


class LimitFilter:
    """Measures instant objectives, and applies the limits on those, on the gap and on calibrated timings."""

    def __init__(self, plan: Plan, sandbox: Sandbox) -> None:
        self._plan, self._sandbox = plan, sandbox
        self._names = [
            name for name in plan.criteria if plan.cost(name) == "instant" and not plan.is_gap(name)
        ]
        criteria = {MetricName.parse(name).base for name in plan.criteria}
        self.models = {
            name: objective.load_cost_model()
            for name, objective in plan.objectives.items()
            if objective.modelled and name in criteria
        }
        # A listed shape is never dropped for a prediction: as a trial, it says why it is infeasible.
        self._predictors = {} if plan.space.listed else self.models
        self._must_fit = {
            model.serving: model for model in self._predictors.values() if model.serving.hardware
        }
        self._outcomes: dict[tuple[str, str], Outcome] = {}
        self._worst: dict[str, float] = {}
        self._failures, self.seconds = 0, 0.0
        self.limits = [
            condition.limit(plan.unit, self._of_baseline)
            for condition in plan.limits
            if all(self._is_known_in_advance(name, condition) for name in condition.names)
        ]

    @property
    def only_asks_for_gains(self) -> bool:
        """Whether some limits are set against the baseline, and it meets all the others."""
        plain = [limit for limit in self.limits if not (limit.relative or self._plan.is_gap(limit.names[0]))]
        baseline = self._plan.space.baseline
        return bool(
            baseline
            and len(plain) < len(self.limits)
            and not any(self._miss(limit, baseline) for limit in plain)
        )

    @property
    def is_broken(self) -> bool:
        return self._failures >= FAILURES_TO_STOP and any(name not in self._worst for name in self._names)

    def outcome(self, objective: BoundObjective, shape: Shape) -> Outcome:
        """An instant objective's outcome, which is measured only once."""
        key = (objective.name, shape.id)
        if key not in self._outcomes:
            request = self._plan.request(objective, shape, self._plan.spec.seed)
            outcome = measure(request) if objective.trusted else self._sandbox.measure(request)
            self._outcomes[key] = outcome
            self.seconds += 0 if objective.trusted else outcome.seconds
            self._failures += outcome.state == "failed"
        return self._outcomes[key]

    def miss(self, shape: Shape) -> Miss | None:
        for model in self._must_fit.values():
            if reason := model.objection(shape):
                size = model.runtime.weight_bytes(shape) + model.runtime.cache_bytes(shape)
                return Miss(True, size, reason)
        misses = [miss for limit in self.limits if (miss := self._miss(limit, shape))]
        if not misses:
            return None
        return Miss(False, sum(miss.distance for miss in misses), " and ".join(miss.text for miss in misses))

    def facts(self, shape: Shape) -> dict[str, float]:
        """Where a plug-in failed, the sampler is told the worst value so far. The trial gets the failure."""
        values, full_size = self.values(shape), self._plan.full_size
        if full_size and full_size.metric and full_size.metric.cost == "instant":
            values[full_size.metric.name] = float(full_size.estimator.mean([shape])[0])
        return {
            name: self._worst.get(name, 1.0) if value is None else value for name, value in values.items()
        }

    def values(self, shape: Shape) -> dict[str, float | None]:
        """Those of the instant criteria."""
        return {name: self._value(name, shape) for name in self._names}

    def predict(self, name: str, shape: Shape) -> Figure:
        figure: Figure = getattr(self.models[name], str(self._plan.objectives[name].prediction))(shape)
        return figure

    def _is_known_in_advance(self, name: str, condition: Condition) -> bool:
        plan = self._plan
        if plan.is_gap(name):  # from the prior, unless the runs of earlier searches are still to be added
            assert plan.full_size is not None
            return bool(plan.full_size.estimator.runs) or not plan.spec.prior.searches
        if plan.cost(name) == "instant":
            return True
        if name not in self._predictors or condition.operator == "==":
            return False
        # Predicted memory counts more than the tensors that are measured.
        return plan.objectives[name].prediction != "memory" and bool(self.models[name].hardware.calibration)

    def _of_baseline(self, name: str) -> float | None:
        assert self._plan.space.baseline is not None
        known = self._range(name, self._plan.space.baseline)
        return known.value if known else None

    def _miss(self, limit: Limit, shape: Shape) -> Miss | None:
        ranges = [known for name in limit.names if (known := self._range(name, shape))]
        if len(ranges) < len(limit.names):  # a plug-in failed, which the trial will show
            return None
        value, *ends = map(sum, zip(*ranges, strict=True))
        if not all(map(limit.is_broken, ends)):
            return None
        shown = format_quantity(value, limit.unit)
        text = f"{limit.name} = {shown}" if ends[0] == ends[1] else f"a predicted {limit.name} of {shown}"
        if limit.relative:
            text += f", where {limit.bound} is {format_quantity(limit.threshold, limit.unit)}"
        return Miss(False, min(map(limit.shortfall, ends)), text)

    def _range(self, name: str, shape: Shape) -> _Range | None:
        plan = self._plan
        if plan.full_size and plan.is_gap(name):
            if plan.full_size.quality is None:  # no run will move it
                return _Range(*[float(plan.full_size.estimator.mean([shape])[0])] * 3)
            (mean,), (sd,) = plan.full_size.estimator.predict([shape])
            return _Range(float(mean), float(mean - NORMAL_MARGIN * sd), float(mean + NORMAL_MARGIN * sd))
        if plan.cost(name) == "instant":
            return None if (value := self._value(name, shape)) is None else _Range(value, value, value)
        figure = self.predict(name, shape)
        # A shape that is dropped is never timed, so it gets twice the interval.
        return _Range(figure.value, figure.low**2 / figure.value, figure.high**2 / figure.value)

    def _value(self, name: str, shape: Shape) -> float | None:
        if (objective := self._plan.objective_of(name)) is None:
            return SHAPE_FACTS[name](shape)
        outcome, field = self.outcome(objective, shape), MetricName.parse(name).field
        value = outcome.metrics.get(field) if field else outcome.value
        if value is not None:
            worse = max if objective.metric.goal_of(field) == "min" else min
            self._worst[name] = worse(value, self._worst.get(name, value))
        return value
