"""From what a user asks of a stored search to a checked plan for a driver.

A task is JSON, so that it can wait in the queue. It is `{"evaluate": {...}}`, or else goes on with the
search and may have `trials`, `retry`, and a mended `spec`.
"""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nas.engine.events import Notify
from nas.engine.measure.sandbox import Sandbox
from nas.engine.plan.candidates import CandidateFilter
from nas.engine.plan.plan import Plan, make_plan
from nas.engine.plan.resources import cluster_address
from nas.engine.search.changes import require_unchanged
from nas.errors import BadInput
from nas.metric_names import MetricName
from nas.shape import Shape
from nas.spec import Spec, validate
from nas.store import SearchRecord


@dataclass(frozen=True)
class RunRequest:
    """Run the search, perhaps extended to `trials`; or `evaluate` its trials with the plan's metrics."""

    plan: Plan
    trials: int | None = None
    retry: bool = False
    evaluate: bool = False
    everything: bool = False


def plan_search(spec: Spec, folder: Path, notify: Notify, local: bool = False) -> Plan:
    plan = make_plan(spec, folder, notify, local=local)
    if plan.limits or plan.timings:
        with closing(Sandbox()) as sandbox:
            CandidateFilter(plan, sandbox).require_any()
    return plan


def make_order(
    search: SearchRecord, task: Mapping[str, Any], notify: Notify, plan: Plan | None = None
) -> RunRequest:
    """`plan` is that of the search, if the caller has made it already."""
    if "evaluate" in task:
        return _evaluation(search, task["evaluate"], notify)
    spec = validate(Spec, task["spec"]) if "spec" in task else search.spec
    plan = plan or plan_search(spec, Path(search.folder), notify)
    require_unchanged(plan, search)
    return RunRequest(plan, task.get("trials"), task.get("retry", False))


def evaluation_spec(search: SearchRecord, asked: Mapping[str, Any]) -> Spec:
    """The search's spec, with the plug-ins, options and profiles of an evaluation."""
    if not search.stats.counts.get("complete"):
        raise BadInput(f"the search {search.name!r} has no complete trial to measure; `nas resume` it first")
    table = search.spec.given()
    # The search's own plug-in files need not be here: the database may have come from another machine.
    table["plugins"] = [path for path in search.spec.plugins if Path(search.folder, path).is_file()]
    table["plugins"] += asked["plugins"]
    table["objective"] |= asked.get("tables", {})
    local = cluster_address(search.spec.run) is None
    if local:
        table["run"].pop("node", None)
    for settings in (table["serving"], *table["profile"].values()):
        for key in ("timings", "node") if local else ("timings",):  # the pool is what is to be timed
            settings.pop(key, None)
    for each in map(MetricName.parse, asked["objectives"]):
        if asked["options"]:
            table["objective"].setdefault(each.objective, {}).update(asked["options"])
        if asked["serving"] and each.profile is None:
            raise BadInput(f"other serving settings need a name of their own, such as {each}@laptop")
        if asked["serving"]:
            table["profile"].setdefault(each.profile, {}).update(asked["serving"])
    return validate(Spec, table)


def _evaluation(search: SearchRecord, asked: Mapping[str, Any], notify: Notify) -> RunRequest:
    spec = evaluation_spec(search, asked)
    reference = Shape.from_dict(search.inputs["reference"])
    plan = make_plan(spec, Path(search.folder), notify, only=asked["objectives"], reference=reference)
    if plan.inputs["data"] and search.inputs["data"] not in (None, plan.inputs["data"]):
        raise BadInput(f"the corpus has changed since {search.name!r} ran; restore it, or start a new search")
    measured = (each.metric for each in plan.instruments.values() if search.has_values(each.name))
    changes = [change for new in measured for change in new.changes_since(search.metrics[new.name])]
    if changes and not asked["replace"]:
        raise BadInput(
            f"{search.name!r} has values that new ones would not compare with ({'; '.join(changes[:3])}). "
            "Measure under another name, such as latency@laptop, or drop the old values with --replace"
        )
    return RunRequest(plan, evaluate=True, everything=asked["all_trials"] or bool(changes))
