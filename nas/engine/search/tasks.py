"""Checking what a user asks of a stored search, and planning it for a driver.

A task is JSON, so that it can wait in the queue. It is `{"evaluate": {...}}`, or else continues the
search and may have `trials`, `retry`, and a corrected `spec`.
"""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nas.engine.events import Notify, Progress
from nas.engine.measure.sandbox import Sandbox
from nas.engine.plan.candidate_filter import CandidateFilter
from nas.engine.plan.plan import Plan, make_plan
from nas.engine.plan.resources import cluster_address
from nas.engine.plan.shortfalls import shortfalls
from nas.errors import BadInput
from nas.metric_names import MetricName
from nas.shape import Shape
from nas.spec import Spec, validate
from nas.store import SearchRecord

_INPUTS = {
    "data": "the corpus",
    "space": "the space's code or files",
    "baseline": "the baseline",
    "law": "the file of prior.law",
}


@dataclass(frozen=True)
class RunRequest:
    """Run the search, perhaps extended to `trials`; or `evaluate` its trials with the plan's metrics."""

    plan: Plan
    trials: int | None = None
    retry: bool = False
    evaluate: bool = False
    all_trials: bool = False


def plan_search(
    spec: Spec,
    folder: Path,
    notify: Notify,
    local: bool = False,
    stored: SearchRecord | None = None,
    dry_run: bool = False,
) -> Plan:
    """The plan, if at least one shape can be proposed. A `stored` search keeps the proxies that it has."""
    plan = make_plan(
        spec, folder, notify, local=local, inputs=stored.inputs if stored else None, dry_run=dry_run
    )
    must_fit = any(objective.serving.hardware for objective in plan.objectives.values())
    if (plan.limits or plan.timings or must_fit) and not dry_run:  # which draws shapes itself
        with closing(Sandbox()) as sandbox:
            CandidateFilter(plan, sandbox).require_any()
    return plan


def make_request(
    search: SearchRecord, task: Mapping[str, Any], notify: Notify, plan: Plan | None = None
) -> RunRequest:
    """`plan` is that of the search, if the caller has made it already."""
    if "evaluate" in task:
        return _evaluation(search, task["evaluate"], notify)
    spec = validate(Spec, task["spec"]) if "spec" in task else search.spec
    plan = plan or plan_search(spec, Path(search.folder), notify, stored=search)
    require_unchanged(plan, search)
    if not search.stats.trials:
        for line in [*([str(plan.proxy_plan)] if plan.proxy_plan else []), *shortfalls(plan)]:
            notify(Progress("Starting", line=line))
    return RunRequest(plan, task.get("trials"), task.get("retry", False))


def require_unchanged(plan: Plan, search: SearchRecord, any_machine: bool = False) -> None:
    """Refuse to add measurements that could not be compared with the stored ones.

    An objective that has never given a value may change. With `any_machine`, so may any conditions.
    Wrong values are looked for in the trials that `search` was loaded with.
    """
    if not search.stats.trials:
        return
    if wrong := _wrong_values(plan, search):
        raise BadInput(
            f"{search.name!r} cannot go on, as it holds wrong values from an earlier version "
            f"({wrong[0]}). Start a search under another name, which reuses the rest"
        )
    changes = [
        f"{what} has changed" for key, what in _INPUTS.items() if plan.inputs[key] != search.inputs.get(key)
    ]
    if changes := changes or _metric_changes(plan, search, any_machine):
        raise BadInput(
            f"{search.name!r} cannot go on, as new results would not compare with its own: "
            f"{'; '.join(changes[:3])}. "
            "Undo the change, or start a search under another name, which reuses whatever still holds"
        )


def _wrong_values(plan: Plan, search: SearchRecord) -> list[str]:
    return [
        f"{objective.name}: {fault}"
        for objective in plan.all_objectives
        for fault in search.faults(objective.metric, search.trials)
    ]


def _metric_changes(plan: Plan, search: SearchRecord, any_machine: bool = False) -> list[str]:
    changes = []
    for name, objective in plan.objectives.items():
        if search.has_values(name):
            old, new = search.metrics[name], objective.metric
            changes += (replace(new, conditions=old.conditions) if any_machine else new).changes_since(old)
    return changes


def _gap_from(plan: Plan, search: SearchRecord) -> str | None:
    """The gap, if it rests on values that the plan would replace. Only a search refreshes it."""
    losses = {
        name: objective for name, objective in plan.objectives.items() if objective.metric.role == "quality"
    }
    only_losses = replace(plan, objectives=losses)
    if not (_wrong_values(only_losses, search) or _metric_changes(only_losses, search)):
        return None
    return next((name for name, metric in search.metrics.items() if metric.is_gap), None)


def evaluation_spec(search: SearchRecord, evaluation: Mapping[str, Any]) -> Spec:
    """The search's spec, with the plug-ins, options and profiles of an evaluation."""
    if not search.stats.counts.get("complete"):
        raise BadInput(f"the search {search.name!r} has no complete trial to measure; `nas resume` it first")
    table = search.spec.given()
    # The search's own plug-in files need not be here: the database may have come from another machine.
    table["plugins"] = [path for path in search.spec.plugins if Path(search.folder, path).is_file()]
    table["plugins"] += evaluation["plugins"]
    table["objective"] |= evaluation.get("tables", {})
    local = cluster_address(search.spec.run) is None
    if local:
        table["run"].pop("node", None)
    for settings in (table["serving"], *table["profile"].values()):
        settings.pop("timings", None)  # an evaluation times the pool itself
        if local:
            settings.pop("node", None)
    for name in map(MetricName.parse, evaluation["objectives"]):
        if evaluation["options"]:
            table["objective"].setdefault(name.objective, {}).update(evaluation["options"])
        if evaluation["serving"]:
            if name.profile is None:
                raise BadInput(f"other serving settings need a name of their own, such as {name}@laptop")
            table["profile"].setdefault(name.profile, {}).update(evaluation["serving"])
    return validate(Spec, table)


def _evaluation(search: SearchRecord, evaluation: Mapping[str, Any], notify: Notify) -> RunRequest:
    spec, reference = evaluation_spec(search, evaluation), Shape.from_dict(search.inputs["reference"])
    folder, names = Path(search.folder), evaluation["objectives"]
    plan = make_plan(spec, folder, notify, only=names, reference=reference, inputs=search.inputs)
    if plan.inputs["data"] and search.inputs["data"] not in (None, plan.inputs["data"]):
        raise BadInput(f"the corpus has changed since {search.name!r} ran; restore it, or start a new search")
    changes = _wrong_values(plan, search) or _metric_changes(plan, search)
    if changes:
        problem = (
            f"{search.name!r} has values that new ones would not compare with ({'; '.join(changes[:3])})"
        )
        if gap := _gap_from(plan, search):
            advice = "Start a search under another name, which reuses the rest"
            raise BadInput(f"{problem}, and its {gap} rests on them. {advice}")
        if not evaluation["replace"]:
            advice = (
                "Measure under another name, such as latency@laptop, or drop the old values with --replace"
            )
            raise BadInput(f"{problem}. {advice}")
    return RunRequest(plan, evaluate=True, all_trials=evaluation["all_trials"] or bool(changes))
