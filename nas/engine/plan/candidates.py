"""The shapes worth proposing: valid ones that meet the limits which cost nothing to check."""

import math
from collections.abc import Iterable, Iterator, Mapping

from nas.engine.measure.request import BoundObjective, within
from nas.engine.measure.sandbox import Sandbox
from nas.engine.plan.plan import Plan
from nas.engine.search.stopping import FAILURES_TO_STOP
from nas.errors import BadInput
from nas.metric_names import MetricName
from nas.pareto.where import SHAPE_FACTS
from nas.plugins import Draw
from nas.plugins.knobs import Value
from nas.plugins.outcome import Outcome
from nas.plugins.spaces import build_valid, draws
from nas.sampler.problem import Criterion, Problem
from nas.shape import Shape
from nas.units import format_quantity

POOL = 300
# The space counts as used up when the limits rule out this many shapes in a row.
MOST_RULED_OUT = 3_000
# A slow or hanging plug-in makes the pool smaller, not the wait longer.
_POOL_SECONDS = 5


class CandidateFilter:
    def __init__(self, plan: Plan, sandbox: Sandbox, trials: int | None = None) -> None:
        self._plan, self._sandbox = plan, sandbox
        self._space = plan.domain.space.open()
        self._names = [name for name in plan.criteria if plan.cost(name) == "instant"]
        self._limits = [limit for limit in plan.limits if plan.cost(limit.name) == "instant"]
        self._outcomes: dict[tuple[str, str], Outcome] = {}
        self._worst: dict[str, float] = {}
        self._nearest: tuple[float, str] = (math.inf, "")
        bases = {MetricName.parse(name).base for name in plan.criteria}
        self._carried = [timings for name, timings in plan.timings.items() if name in bases]
        self._passing = self._draws()
        self._trials, self._given, self._failures, self._seconds = trials or plan.trials, 0, 0, 0.0
        self.ran_out = False

    def outcome(self, instrument: BoundObjective, shape: Shape) -> Outcome:
        """An instant objective's outcome, which is worked out only once."""
        key = (instrument.name, shape.id)
        if key not in self._outcomes:
            request = self._plan.request(instrument, shape, None, self._plan.spec.seed)
            outcome = self._outcomes[key] = self._sandbox.measure(request)
            self._seconds += outcome.seconds
            self._failures += outcome.state == "failed"
        return self._outcomes[key]

    def more(self, count: int) -> list[Draw]:
        """The next shapes. Once screening has been slow, only twice as many as the search needs."""
        found: list[Draw] = []
        with within(self._plan.setting.folder):
            while len(found) < count and not (self.ran_out or self._enough()):
                if (draw := next(self._passing, None)) is None:
                    self.ran_out = True
                else:
                    found.append(draw)
                    self._given += 1
        return found

    def most_trials(self, shapes: Iterable[Shape], wanted: int) -> int:
        """How many of the wanted trials there can be, given the shapes that `more` has given."""
        distinct = {*shapes, *filter(None, [self._plan.domain.baseline])}
        return min(wanted, len(distinct)) if self.ran_out else wanted

    def _enough(self) -> bool:
        only_failed = (
            any(name not in self._worst for name in self._names) and self._failures >= FAILURES_TO_STOP
        )
        return self._seconds > _POOL_SECONDS and (only_failed or self._given >= 2 * self._trials)

    def require_any(self) -> None:
        """Refuse a spec that leaves nothing to propose."""
        if self.more(1):
            return
        if self._nearest[1]:
            raise BadInput(
                f"limits: no shape of the space meets them; the nearest miss has {self._nearest[1]}"
            )
        paths = " and ".join(str(timings.path) for timings in self._carried)
        raise BadInput(f"{paths}: no shape that was timed is in this space; run `nas time` with this spec")

    def problem(self) -> Problem:
        plan = self._plan
        criteria = [self._criterion(name) for name in plan.criteria]
        return Problem(
            plan.domain.knobs, self.more(POOL), self.more, self._build, self._facts, criteria, plan.rungs
        )

    def _criterion(self, name: str) -> Criterion:
        plan, instrument = self._plan, self._plan.instrument(name)
        bounds = [
            (each.operator, each.threshold(plan.unit(name))) for each in plan.limits if each.name == name
        ]
        return Criterion(
            name,
            instrument.metric.cost,
            instrument.metric.goal_of(MetricName.parse(name).field),
            searched=name in plan.spec.objectives,
            fidelity=instrument.fidelity,
            low=max(
                (bound for operator, bound in bounds if operator in (">", ">=", "==")), default=-math.inf
            ),
            high=min(
                (bound for operator, bound in bounds if operator in ("<", "<=", "==")), default=math.inf
            ),
        )

    def _draws(self) -> Iterator[Draw]:
        plan, misses = self._plan, 0
        every = draws(self._space, plan.domain.budget, plan.spec.seed)
        if self._carried:
            every = (draw for draw in self._carried[0].draws if self._in_space(draw))
        for draw in every:
            if self._admits(draw.shape):
                misses = 0
                yield draw
            elif (misses := misses + 1) >= MOST_RULED_OUT:
                return

    def _in_space(self, draw: Draw) -> bool:
        knobs = self._plan.domain.knobs
        within_knobs = draw.values.keys() == knobs.keys() and all(
            draw.values[name] in knobs[name] for name in knobs
        )
        return within_knobs and build_valid(self._space, draw.values, self._plan.domain.budget) == draw.shape

    def _build(self, values: Mapping[str, Value]) -> Shape | None:
        with within(self._plan.setting.folder):
            shape = build_valid(self._space, values, self._plan.domain.budget)
        return shape if shape is not None and self._admits(shape) else None

    def _admits(self, shape: Shape) -> bool:
        if any(shape.id not in timings.outcomes for timings in self._carried):
            return False
        for name in self._names:
            self._value(name, shape)
        distance, misses = 0.0, []
        for limit in self._limits:
            value, unit = self._value(limit.name, shape), self._plan.unit(limit.name)
            if value is not None and not limit.holds(value, unit):
                distance += limit.shortfall(value, unit)
                misses.append(f"{limit.name} = {format_quantity(value, unit)}")
        if misses:
            self._nearest = min(self._nearest, (distance, " and ".join(misses)))
        return not misses

    def _value(self, name: str, shape: Shape) -> float | None:
        parsed = MetricName.parse(name)
        if parsed.base not in self._plan.instruments:
            return SHAPE_FACTS[name](shape)
        instrument = self._plan.instrument(name)
        outcome = self.outcome(instrument, shape)
        value = outcome.metrics.get(parsed.field) if parsed.field else outcome.value
        if value is not None:
            worse = max if instrument.metric.goal_of(parsed.field) == "min" else min
            self._worst[name] = worse(value, self._worst.get(name, value))
        return value

    def _facts(self, shape: Shape) -> dict[str, float]:
        """Where a plug-in failed, the sampler is told the worst value so far. The trial gets the failure."""
        values = {name: self._value(name, shape) for name in self._names}
        return {
            name: self._worst.get(name, 1.0) if value is None else value for name, value in values.items()
        }
