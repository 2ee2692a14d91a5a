"""Comparing two trials, metric by metric, and checking that searches are comparable."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from nas.errors import BadInput
from nas.hashing import digest
from nas.metric_names import MetricName
from nas.pareto.estimate import Difference
from nas.pareto.gap import difference, further_names, gaps_among
from nas.plugins.metric import Metric
from nas.plugins.revisions import differ_in_depth
from nas.results.schemas import Definitions, MetricSetup, Setup
from nas.results.types import Trial
from nas.store import Estimator, SearchRecord, Snapshot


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
        for name, change in self.metrics.items():
            ours, theirs = self.trial.metrics[name], self.against.metrics[name]
            values = {"metric": name, "unit": ours.unit, "value": ours.value, "against": theirs.value}
            rows.append(values | vars(change))
        pair = {"search": self.trial.search, "trial": self.trial.id, "against": self.against.id}
        return pair | {"metrics": rows, "warnings": self.warnings}


def compare(ours: Trial, theirs: Trial, definitions: Definitions) -> Comparison:
    differences, unlike, unrepeated = {}, [], []
    gaps, their_gaps = gaps_among(ours.metrics), gaps_among(theirs.metrics)
    # A gap's further values explain it, and have no verdict of their own.
    further = further_names(gaps)
    for name, estimate in ours.metrics.items():
        if (other := theirs.metrics.get(name)) is None or name in further:
            continue
        parsed = MetricName.parse(name)
        definition = definitions[parsed.base]
        if estimate.conditions != other.conditions:
            unlike.append(parsed.base)
            continue
        goal = definition["fields"].get(parsed.field, definition)["goal"]
        differences[name] = difference(estimate, other, goal)
        if definition["noisy"] and differences[name].low is None:
            unrepeated.append(parsed.base)
    notes = {
        "Left out, as the two were not trained equally long": unlike,
        "Both errors against the baseline count in full, so for similar shapes the interval is too wide": [
            name for name in gaps if name in their_gaps and not (gaps[name].exact or their_gaps[name].exact)
        ],
        "Not repeated, so the verdict may be luck": unrepeated,
    }
    warnings = [f"{text}: {', '.join(dict.fromkeys(names))}." for text, names in notes.items() if names]
    warnings += [f"Trial {trial.id}: {text}" for trial in (ours, theirs) for text in trial.warnings]
    return Comparison(ours, theirs, differences, warnings)


def flaw_of(search: SearchRecord) -> str | None:
    """Why the gate cannot go by this search, if so."""
    counts = search.stats.counts
    if search.state != "finished":
        return f"{search.name!r} is {search.state}, not finished."
    if search.job and not search.done:
        return f"The job that was to go on with {search.name!r} failed: {search.job.error}"
    # Shapes that a limit ruled out were never at risk, so they cannot dilute the failures.
    tried = sum(counts.get(state, 0) for state in ("failed", "complete", "stopped"))
    if (failed := counts.get("failed", 0)) and 2 * failed >= tried:
        return f"{failed} of the {tried} feasible trials of {search.name!r} failed."
    return None


def setup_of(search: SearchRecord) -> Setup:
    spec, inputs = search.spec, search.inputs
    shapes = [spec.budget.given() | {"tokens": None}, spec.model.given(), spec.space.given(), spec.limits]
    return Setup(
        space=digest([*shapes, inputs.get("space"), inputs.get("baseline"), spec.run.sampler]),
        trials=search.trials_wanted,
        flaw=flaw_of(search),
        metrics={
            name: MetricSetup(
                version=digest([metric.objective, metric.version, metric.revisions]),
                noisy=metric.noisy,
                role=metric.role,
            )
            for name, metric in search.metrics.items()
            if metric.kind != "step"
        },
    )


def make_comparable(snapshots: Sequence[Snapshot], names: Sequence[str]) -> list[str]:
    """Put the searches' timings on one scale, and return warnings. Raises BadInput if they do not compare.

    The error says what has changed since the older search.
    """
    first, warnings = snapshots[0], []
    for name in dict.fromkeys(names):
        if first.estimator.is_fact(name):
            continue
        by_reference: dict[object, list[Estimator]] = defaultdict(list)
        for snapshot in snapshots:
            old, new = sorted([first, snapshot], key=lambda one: one.search.created)
            if reasons := objections(old, new, name):
                pair = f"{old.search.name!r} and {new.search.name!r}"
                raise BadInput(f"{pair} cannot be compared: {'; '.join(reasons[:3])}")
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


def objections(old: Snapshot, new: Snapshot, name: str) -> list[str]:
    """Why the two searches' values of this metric do not compare. Empty if they do."""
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
    shapes = (trial.shape for snapshot in (first, other) for trial in snapshot.sample())
    if differ_in_depth(ours.revisions, theirs.revisions, shapes):
        return [f"{name}: one search is from a version in which some of these proxies had only one layer"]
    revised = (
        any(metric.conditions_for(trial.shape) for trial in snapshot.sample())
        for metric, snapshot in ((ours, first), (theirs, other))
    )
    if ours.revisions.get("windows") != theirs.revisions.get("windows") and all(revised):
        return [f"{name}: their proxies' windows were scaled from different values of serving.context"]
    return []


def _comparable(metric: Metric) -> Metric:
    conditions = {key: value for key, value in metric.conditions.items() if key != "reference"}
    return replace(metric, conditions={"tokens": metric.tokens} | conditions)
