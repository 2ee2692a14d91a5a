"""The shapes worth proposing: valid ones that meet the limits which cost nothing to check."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from nas.engine.measure.request import within
from nas.engine.measure.sandbox import Sandbox
from nas.engine.plan.limit_filter import LimitFilter, Miss
from nas.engine.plan.plan import Plan
from nas.errors import BadInput
from nas.metric_names import MetricName
from nas.pareto.where import Limit
from nas.plugins import Draw
from nas.plugins.knobs import Value
from nas.plugins.spaces import build_valid, draws
from nas.sampler import Criterion, Forecast, Problem, loss_prior
from nas.sampler.candidate_pool import mutated
from nas.sampler.features import Array
from nas.shape import Shape
from nas.shape.summary import summary

Predict = Callable[[Sequence[Shape]], Forecast]

INITIAL_CANDIDATES = 300
# The space counts as exhausted when the limits rule out this many shapes in a row.
MAX_RULED_OUT = 3_000
# If they rule out this many first shapes, a local search of so many steps starts from the nearest misses.
_FIRST_SHAPES, _LOCAL_STEPS, _LOCAL_PARENTS = 60, 150, 4
# If that ends within this share of the limits, a shape that meets them may still be drawn.
_CLOSE = 0.15
# After this long, a slow or hanging plug-in makes for fewer candidates, not for a longer wait.
_FILTER_SECONDS = 5


class CandidateFilter:
    """Draws shapes from the space, and drops those that its `screen` rules out."""

    def __init__(self, plan: Plan, sandbox: Sandbox, trials: int | None = None) -> None:
        self._plan, self._trials = plan, trials or plan.trials
        self._space, self.limit_filter = plan.space.plugin.open(), LimitFilter(plan, sandbox)
        criteria = {MetricName.parse(name).base for name in plan.criteria}
        self._timings = [timings for name, timings in plan.timings.items() if name in criteria]
        self._misses: list[tuple[Miss, Draw]] = []  # the nearest few
        tries_all = plan.space.listed and self._trials >= plan.space.default_trials
        self._in_order = tries_all and plan.spec.run.sampler == "auto"
        self._screened = self._draws()
        self._drawn = 0
        self.exhausted = False

    def draw(self, count: int, most_screened: float = math.inf) -> list[Draw]:
        """The next candidates. Once filtering has been slow, only twice as many as the search needs.

        After `most_screened` shapes, it is content with fewer, as long as it has one.
        """
        found: list[Draw] = []
        with within(self._plan.context.folder):
            while len(found) < count and (most_screened > 0 or not found) and not self._too_slow():
                if (screened := next(self._screened, None)) is None:
                    self.exhausted = True
                    break
                most_screened -= 1
                found += screened
                self._drawn += len(screened)
        return found

    def possible_trials(self, shapes: Iterable[Shape], wanted: int) -> int:
        """How many of the wanted trials there can be, given the shapes that were drawn."""
        distinct = {*shapes, self._plan.space.baseline} - {None}
        return min(wanted, len(distinct)) if self.exhausted else wanted

    def require_any(self) -> None:
        """Refuse a spec that leaves nothing to propose."""
        for limit in self.limit_filter.limits:
            if not limit.is_known:
                raise BadInput(f"limits: {limit} cannot be judged, as {self._why_unknown(limit)}")
        if self._drawn or self.draw(1):
            return
        if not self._misses:
            paths = " and ".join(str(timings.path) for timings in self._timings)
            raise BadInput(
                f"{paths}: no shape that was timed is in this space; run `nas time` with this spec"
            )
        miss, draw = self._misses[0]
        if miss.misfit:
            raise BadInput(f"devices: no shape of the space fits. Take the smallest: {miss.text}")
        keep = ". Keep the baseline, or loosen the limits." if self.limit_filter.only_asks_for_gains else ""
        raise BadInput(
            f"limits: no shape of the space meets them; the nearest miss has {miss.text} "
            f"({summary(draw.shape)}){keep}"
        )

    def problem(self, predict_gap: Predict | None, limits: Callable[[], Sequence[Limit]]) -> Problem:
        """The search as the sampler sees it. One that has a gap among its criteria needs `predict_gap`.

        `limits` gives them with the baseline's present values.
        """
        plan = self._plan
        criteria = [self._criterion(name, predict_gap, limits) for name in plan.criteria]
        initial, rungs = self.draw(INITIAL_CANDIDATES), [rung.tokens for rung in plan.rungs]
        facts = self.limit_filter.facts
        return Problem(
            plan.space.knobs, initial, self.draw, self._build, facts, criteria, rungs, self._in_order
        )

    def _why_unknown(self, limit: Limit) -> str:
        assert self._plan.space.baseline is not None
        objectives = filter(None, map(self._plan.objective_of, limit.names))
        instant = (objective for objective in objectives if objective.metric.cost == "instant")
        errors = (
            self.limit_filter.outcome(objective, self._plan.space.baseline).error for objective in instant
        )
        return f"the baseline has no value of {limit.name}: {next(filter(None, errors), 'none was returned')}"

    def _too_slow(self) -> bool:
        enough = self._drawn >= 2 * self._trials and not self._plan.spec.run.reproducible
        return self.limit_filter.seconds > _FILTER_SECONDS and (enough or self.limit_filter.is_broken)

    def _criterion(
        self, name: str, predict_gap: Predict | None, limits: Callable[[], Sequence[Limit]]
    ) -> Criterion:
        plan, parsed, metric = self._plan, MetricName.parse(name), self._plan.metric_of(name)
        assert metric is not None
        own = [condition for condition in plan.limits if condition.names == (name,)]
        low, high = _bounds(name, [condition.limit(plan.unit) for condition in own])
        searched, goal = name in plan.spec.objectives, metric.goal_of(parsed.field)
        criterion = Criterion(name, metric.cost, goal, searched, low=low, high=high)
        if any(condition.relative for condition in own):
            criterion = replace(criterion, limits=lambda: _bounds(name, limits()))
        if plan.is_gap(name):
            return replace(criterion, fidelity=metric.cost == "expensive", predict=predict_gap)
        is_loss = metric.role == "quality" and parsed.field is None
        prior = loss_prior(plan.prior, plan.context.proxy.context) if is_loss else None
        if name in self.limit_filter.models and metric.cost != "instant":
            prior = partial(self._log_predictions, name, 1 if goal == "min" else -1)
        return replace(criterion, fidelity=plan.objectives[parsed.base].trains, prior=prior)

    def _log_predictions(self, name: str, sign: int, shapes: Sequence[Shape]) -> Array:
        return sign * np.log([self.limit_filter.predict(name, shape).value for shape in shapes])

    def _draws(self) -> Iterator[list[Draw]]:
        """For each shape that is screened, the candidates that this gave."""
        plan, ruled_out, given = self._plan, 0, set[str]()
        source = draws(self._space, plan.space.budget, plan.spec.seed, in_order=self._in_order)
        if self._timings:  # only the shapes in the file can be searched
            source = filter(self._in_space, self._timings[0].draws)
        for draw in source:
            found = [draw] if draw.shape.id not in given and self._admits(draw) else []
            ruled_out = 0 if found else ruled_out + 1
            if ruled_out == _FIRST_SHAPES and not (given or plan.space.listed or self._timings):
                found = self._search_locally()
                if not found and ((miss := self._misses[0][0]).misfit or miss.distance > _CLOSE):
                    return
            given.update(candidate.shape.id for candidate in found)
            yield found
            if ruled_out >= MAX_RULED_OUT:
                return

    def _search_locally(self) -> list[Draw]:
        """A shape that meets the limits, if mutations of the nearest misses lead to one."""
        plan, rng = self._plan, random.Random(self._plan.spec.seed)
        for _ in range(_LOCAL_STEPS):
            _, parent = self._misses[int(len(self._misses) * rng.random() ** 2)]
            values = mutated(plan.space.knobs, parent.values, rng, sd=rng.choice([0.05, 0.15, 0.4]))
            if (shape := self._build(values)) is not None:
                return [Draw(values, shape)]
        return []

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
        return shape if shape is not None and self._admits(Draw(dict(values), shape)) else None

    def _admits(self, draw: Draw) -> bool:
        if any(draw.shape.id not in timings.outcomes for timings in self._timings):
            return False
        if (miss := self.limit_filter.miss(draw.shape)) is None:
            self.limit_filter.values(draw.shape)  # which shows a slow or broken plug-in
            return True
        # How far the baseline is from itself says nothing.
        itself = (
            self._misses and draw.shape == self._plan.space.baseline and self.limit_filter.only_asks_for_gains
        )
        if not itself and all(other != miss for other, _ in self._misses):
            self._misses = sorted([*self._misses, (miss, draw)], key=lambda pair: pair[0])[:_LOCAL_PARENTS]
        return False


def _bounds(name: str, limits: Sequence[Limit]) -> tuple[float, float]:
    """The range that the limits on this value alone leave it."""
    own = [limit for limit in limits if limit.names == (name,) and limit.is_known]
    lows = (limit.threshold for limit in own if limit.operator in (">", ">=", "=="))
    highs = (limit.threshold for limit in own if limit.operator in ("<", "<=", "=="))
    return max(lows, default=-math.inf), min(highs, default=math.inf)
