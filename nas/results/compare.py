"""Comparing two trials, metric by metric or at equal loss, and checking that searches are comparable."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TYPE_CHECKING, Any

from nas.errors import BadInput
from nas.metric_names import MetricName
from nas.pareto.estimate import Difference
from nas.plugins.metric import Metric
from nas.results.types import Trial
from nas.store import Estimator, Snapshot

if TYPE_CHECKING:
    from nas.scaling import Savings

# The `metrics` of a search's summary.
Definitions = Mapping[str, Mapping[str, Any]]
# By training length, and then by ladder step: each seed's loss.
Runs = Mapping[int, Mapping[str, list[float]]]


@dataclass(frozen=True)
class Comparison:
    """`trial` minus `against`, in each metric that both have under the same conditions."""

    trial: Trial
    against: Trial
    metrics: Mapping[str, Difference]
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        """What `nas compare` prints as JSON."""
        rows = []
        for name, difference in self.metrics.items():
            ours, theirs = self.trial.metrics[name], self.against.metrics[name]
            values = {"metric": name, "unit": ours.unit, "value": ours.value, "against": theirs.value}
            rows.append(values | vars(difference))
        pair = {"search": self.trial.search, "trial": self.trial.id, "against": self.against.id}
        return pair | {"metrics": rows, "warnings": self.warnings}


def compare(ours: Trial, theirs: Trial, definitions: Definitions) -> Comparison:
    differences, unlike, unrepeated = {}, [], []
    for name, estimate in ours.metrics.items():
        if (other := theirs.metrics.get(name)) is None:
            continue
        parsed = MetricName.parse(name)
        definition = definitions[parsed.base]
        if estimate.conditions != other.conditions:
            unlike.append(parsed.base)
            continue
        differences[name] = estimate.against(
            other, definition["fields"].get(parsed.field, definition)["goal"]
        )
        if definition["noisy"] and differences[name].low is None:
            unrepeated.append(parsed.base)
    notes = {
        "Left out, as the two were not trained equally long": unlike,
        "Not repeated, so the verdict may be luck": unrepeated,
    }
    warnings = [f"{text}: {', '.join(dict.fromkeys(names))}." for text, names in notes.items() if names]
    return Comparison(ours, theirs, differences, warnings)


def savings(
    ours: Trial,
    theirs: Trial,
    definitions: Definitions,
    measurements: Callable[[int], Sequence[Mapping[str, Any]]],
    loss: float | None,
) -> "Savings":
    """What one trial's family of shapes saves over another's at equal loss, from their ladders.

    Both are taken at one length: the longest of those at which they have the most sizes.
    """
    from nas.scaling import Size, savings_at_equal_loss  # slow to import

    steps = {name: metric["role"] for name, metric in definitions.items() if metric["kind"] == "step"}
    quality = [name for name, role in steps.items() if role == "quality"]
    costs = [MetricName.parse(name) for name, role in steps.items() if role != "quality"]
    runs = [_runs(trial, quality, measurements(trial.id)) for trial in (ours, theirs)]
    sizes, tokens = max((min(len(own.get(tokens, ())) for own in runs), tokens) for tokens in runs[0])
    if sizes < 2:
        raise BadInput(f"trials {ours.id} and {theirs.id} have no length at which both finished two sizes")
    family, reference = (
        [Size(losses, _costs(trial, costs, step)) for step, losses in own[tokens].items()]
        for trial, own in zip((ours, theirs), runs, strict=True)
    )
    return savings_at_equal_loss(family, reference, loss)


def _runs(trial: Trial, quality: Sequence[str], measurements: Sequence[Mapping[str, Any]]) -> Runs:
    runs: defaultdict[int, dict[str, list[float]]] = defaultdict(dict)
    for run in measurements:
        if run["metric"] in quality and run["state"] == "ok":
            step = str(MetricName.parse(run["metric"]).profile)
            runs[run["tokens"]].setdefault(step, []).append(run["value"])
    if not runs:
        raise BadInput(
            f"trial {trial.id} was not trained on a ladder; only the front, the runners-up and the baseline "
            "of a search with a [ladder] table are"
        )
    return runs


def _costs(trial: Trial, names: Sequence[MetricName], step: str) -> dict[str, float]:
    known = [name for name in names if name.profile == step and name.base in trial.metrics]
    return {name.objective: trial.metrics[name.base].value for name in known}


def make_comparable(
    snapshots: Sequence[Snapshot], names: Sequence[str], earlier: Snapshot | None = None
) -> list[str]:
    """Put the searches' timings on one scale, and return warnings. Raises BadInput if they do not compare.

    The error says what has changed since `earlier`, or else since the older search.
    """
    first, warnings = snapshots[0], []
    for name in dict.fromkeys(names):
        if first.estimator.is_fact(name):
            continue
        by_reference: dict[object, list[Estimator]] = defaultdict(list)
        for snapshot in snapshots:
            old, new = sorted([first, snapshot], key=lambda one: (one is not earlier, one.search.created))
            if objections := _objections(old, new, name):
                pair = f"{old.search.name!r} and {new.search.name!r}"
                raise BadInput(f"{pair} cannot be compared: {'; '.join(objections[:3])}")
            if name in (estimator := snapshot.estimator).scales:
                by_reference[estimator.metric(name).conditions.get("reference")].append(estimator)
        # The machine's drift from one search to the next says nothing about their shapes.
        for group in by_reference.values():
            scale = fmean(estimator.scales[name] for estimator in group)
            for estimator in group:
                estimator.scales[name] = scale
        if len(by_reference) > 1:
            warnings.append(
                f"The searches timed {name} against different reference models, so a difference between "
                "them that is smaller than the intervals may be the machine's drift."
            )
    return warnings


def _objections(old: Snapshot, new: Snapshot, name: str) -> list[str]:
    for search in (old.search, new.search):
        if MetricName.parse(name).base not in search.metrics:
            return [f"{search.name!r} has not measured {name}"]
    was, now = old.estimator.metric(name), new.estimator.metric(name)
    if (was.unit, was.goal) != (now.unit, now.goal):
        return [f"{name} has another unit or goal"]
    changes = _comparable(now).changes_since(_comparable(was))
    return changes or _revision_objections(old, new, was.name)


def _revision_objections(first: Snapshot, other: Snapshot, name: str) -> list[str]:
    ours, theirs = first.search.metrics[name], other.search.metrics[name]
    if ours.revisions == theirs.revisions:
        return []
    if wrong := [
        f"{snapshot.search.name!r} holds wrong values of {name}, as {fault}"
        for snapshot in (first, other)
        for fault in snapshot.faults(name)
    ]:
        return wrong
    revised = (
        any(metric.conditions_for(trial.shape) for trial in snapshot.sample())
        for metric, snapshot in ((ours, first), (theirs, other))
    )
    if ours.revisions.get("windows") != theirs.revisions.get("windows") and all(revised):
        return [f"{name}: their proxies' windows were scaled from different values of serving.context"]
    return []


def _comparable(metric: Metric) -> Metric:
    conditions = {key: value for key, value in metric.conditions.items() if key != "reference"}
    return replace(metric, conditions=conditions | {"tokens": metric.tokens})
