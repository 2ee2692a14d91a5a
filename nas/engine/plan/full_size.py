"""The loss at full size in a plan: the prior, the estimator, and the metric of the gap to the baseline."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nas.engine.measure.request import BoundObjective
from nas.engine.plan.space import SearchSpace
from nas.errors import BadInput, about, unknown
from nas.metric_names import MetricName
from nas.plugins.gap import GAP_FIELDS, GAP_UNIT, GAP_VERSION, gap_name
from nas.plugins.metric import Metric
from nas.plugins.registry import Registry
from nas.scaling.estimator import LossEstimator
from nas.scaling.law import Law
from nas.scaling.prior import Prior
from nas.spec import Spec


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
    measured = []
    for name in names:
        parsed = MetricName.parse(name)
        if parsed.objective != gap:
            measured.append(name)
        elif parsed.profile is not None:
            raise BadInput(f"{parsed}: {gap} is predicted for [serving] only; remove @{parsed.profile}")
        elif parsed.field not in (None, *GAP_FIELDS):
            raise unknown("metric", str(parsed), [f"{gap}.{field}" for field in GAP_FIELDS])
    return measured


def load_prior(law: Path | None, published: bool) -> Prior:
    if law is None:
        return Prior.default()
    with about("prior.law"):
        return Prior.of(Law.load(law), published)


def make_estimator(spec: Spec, space: SearchSpace, prior: Prior) -> LossEstimator:
    assert spec.budget.tokens is not None
    return LossEstimator(space.reference, spec.budget.tokens, spec.contexts[0], prior)


def make_full_size(
    spec: Spec, space: SearchSpace, prior: Prior, quality: BoundObjective | None, gap: str | None
) -> FullSize:
    """`gap` is the gap's name, if the spec uses it."""
    estimator = make_estimator(spec, space, prior)
    if gap is None:
        return FullSize(estimator, None, quality)
    if space.baseline is None:
        raise BadInput(
            f"{gap} is relative to a baseline, and the {spec.space.kind} space has none of its own; "
            "name one with baseline (--baseline)"
        )
    conditions: dict[str, Any] = {
        "baseline": space.baseline.id,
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
