"""The loss at full size in a plan: the prior, the estimator, and the metric of the gap to the baseline."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from nas.engine.fidelity import Fidelity
from nas.engine.measure.request import BoundObjective, within
from nas.engine.plan.planner import LARGEST_RUNS
from nas.engine.plan.space import SearchSpace
from nas.errors import BadInput, about, unknown
from nas.metric_names import MetricName
from nas.pareto.where import measured, parse_conditions
from nas.plugins import draw_shapes
from nas.plugins.gap import GAP_FIELDS, GAP_UNIT, GAP_VERSION, gap_name
from nas.plugins.metric import Metric
from nas.plugins.registry import Registry
from nas.scaling.estimator import LossEstimator
from nas.scaling.evidence import ProxyRun
from nas.scaling.law import Law
from nas.scaling.prior import Prior
from nas.shape import Shape
from nas.spec import Spec
from nas.units import NORMAL_MARGIN

_SAMPLES = 15


@dataclass(frozen=True)
class FullSize:
    """How a search predicts the loss at full size.

    Attributes:
        estimator: It has the prior, and no runs.
        metric: The gap's definition, if the spec names it.
        quality: The objective whose runs are evidence, unless nothing is trained.
    """

    estimator: LossEstimator
    metric: Metric | None
    quality: BoundObjective | None


def without_gap(spec: Spec, registry: Registry, names: Iterable[str]) -> list[str]:
    """The names that are measured. An objective or an alias of the gap's name is one of them."""
    gap = gap_name()
    if gap in spec.objective or gap in registry.names("objective"):
        return list(names)
    kept = []
    for name in names:
        parsed = MetricName.parse(name)
        if parsed.objective != gap:
            kept.append(name)
        elif parsed.profile is not None:
            raise BadInput(f"{parsed}: {gap} is predicted for [serving] only; remove @{parsed.profile}")
        elif parsed.field not in (None, *GAP_FIELDS):
            raise unknown("metric", str(parsed), [f"{gap}.{field}" for field in GAP_FIELDS])
    return kept


def load_prior(law: Path | None, published: bool) -> Prior:
    if law is None:
        return Prior.default()
    with about("prior.law"):
        return Prior.of(Law.load(law), published)


def sample_shapes(space: SearchSpace, folder: Path) -> list[Shape]:
    """A few shapes besides the reference, to judge the space by. They do not depend on the search's seed."""
    with within(folder):
        drawn = draw_shapes(space.plugin.open(), space.budget, _SAMPLES)
    return [draw.shape for draw in drawn if draw.shape != space.reference]


def require_target(spec: Spec, space: SearchSpace, gap: str) -> None:
    """Refuse a gap that has no real run to be predicted at, or no baseline."""
    for name in map(MetricName.parse, [*spec.objectives, *measured(parse_conditions(spec.limits))]):
        if name.objective == gap and name.field is not None:
            raise BadInput(f"{name} only explains the gap, and is for queries; search or limit {gap} itself")
    if spec.budget.tokens is None:
        raise BadInput(f"{gap}: set budget.tokens (--tokens), the length of the real run, to predict it at")
    if space.baseline is None:
        raise BadInput(
            f"{gap} is relative to a baseline, and the {spec.space.kind} space has none of its own; "
            "name one with baseline (--baseline)"
        )


def make_full_size(
    spec: Spec, space: SearchSpace, prior: Prior, quality: BoundObjective | None, gap: str | None
) -> FullSize:
    """`gap` is the gap's name, if the spec uses it."""
    assert spec.budget.tokens is not None
    estimator = LossEstimator(space.reference, spec.budget.tokens, spec.contexts[0], prior)
    if gap is None:
        return FullSize(estimator, None, quality)
    conditions: dict[str, Any] = {
        "baseline": space.reference.id,
        "tokens": spec.budget.tokens,
        "context": spec.contexts[0],
        "prior": prior.fingerprint,
    }
    if quality is not None:
        conditions["quality"] = quality.metric.setup
    metric = Metric(
        name=gap,
        objective=gap,
        unit=GAP_UNIT,
        goal="min",
        cost="instant" if quality is None else "expensive",
        version={"version": GAP_VERSION},
        conditions=conditions,
        fields={field: {"unit": GAP_UNIT, "goal": "min"} for field in GAP_FIELDS},
        kind="derived",
    )
    return FullSize(estimator, metric, quality)


def planned_run(metric: Metric, fidelity: Fidelity, shape: Shape, seed: int) -> ProxyRun:
    factor = fidelity.shrinking.factor if fidelity.shrinking else 1.0
    proxy, context = fidelity.proxy_shape(shape), fidelity.contexts[1]
    return ProxyRun(proxy, factor, fidelity.tokens, context, seed=seed, setup=metric.setup)


def detectable_gaps(
    full_size: FullSize,
    space: SearchSpace,
    samples: Sequence[Shape],
    trials: int,
    steps: Sequence[BoundObjective],
) -> tuple[float, float] | tuple[None, None]:
    """Half the 90% interval of a typical shape's gap: after the planned runs, and with the prior alone.

    The first `samples` stand for the trials. Each is trained once, and a few at the largest of the `steps`.
    """
    if not samples:
        return None, None

    def runs(objective: BoundObjective, shapes: Sequence[Shape]) -> list[ProxyRun]:
        return [planned_run(objective.metric, objective.full_fidelity, shape, seed=0) for shape in shapes]

    def half_width(planned: Sequence[ProxyRun]) -> float:
        return round(NORMAL_MARGIN * float(median(full_size.estimator.expected_sd(samples, planned))), 3)

    trained = [space.reference, *samples][:trials]
    planned = runs(full_size.quality, trained) if full_size.quality else []
    for step in [step for step in steps if step.metric.role == "quality"][-1:]:
        planned += runs(step, trained[:LARGEST_RUNS])
    return half_width(planned), half_width([])
