"""Whether the results of several searches may meet, and putting their timings on one scale."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from nas.errors import BadInput
from nas.metric_names import MetricName
from nas.plugins.metric import Metric
from nas.store import Estimator, Snapshot


def join(snapshots: Sequence[Snapshot], names: Sequence[str]) -> list[str]:
    """Raises BadInput unless these values compare. Gives what a reader should know if they do."""
    first, warnings = snapshots[0], []
    for name in (each for each in dict.fromkeys(names) if not first.estimator.is_fact(each)):
        alike: dict[object, list[Estimator]] = defaultdict(list)
        for snapshot in snapshots:
            if objections := _objections(first, snapshot, name):
                pair = f"{first.search.name!r} and {snapshot.search.name!r}"
                raise BadInput(f"{pair} cannot be compared: {'; '.join(objections[:3])}")
            if name in snapshot.estimator.scales:
                alike[snapshot.estimator.metric(name).conditions.get("reference")].append(snapshot.estimator)
        # The machine's drift from one search to the next says nothing about their shapes.
        for group in alike.values():
            scale = fmean(each.scales[name] for each in group)
            for each in group:
                each.scales[name] = scale
        if len(alike) > 1:
            warnings.append(
                f"The searches timed {name} against different reference models, so a difference between "
                "them that is smaller than the intervals may be the machine's drift."
            )
    return warnings


def _objections(first: Snapshot, other: Snapshot, name: str) -> list[str]:
    if MetricName.parse(name).base not in other.search.metrics:
        return [f"{other.search.name!r} has not measured {name}"]
    ours, theirs = first.estimator.metric(name), other.estimator.metric(name)
    if (ours.unit, ours.goal) != (theirs.unit, theirs.goal):
        return [f"{name} has another unit or goal"]
    return _comparable(theirs).changes_since(_comparable(ours))


def _comparable(metric: Metric) -> Metric:
    conditions = {key: value for key, value in metric.conditions.items() if key != "reference"}
    return replace(metric, conditions=conditions | {"tokens": metric.tokens})
