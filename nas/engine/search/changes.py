"""Refusing to mix new measurements with stored ones that they could not be compared with."""

from dataclasses import replace
from typing import TYPE_CHECKING

from nas.errors import BadInput
from nas.metric_names import MetricName
from nas.plugins.metric import changed_keys
from nas.spec import Spec
from nas.store import SearchRecord

if TYPE_CHECKING:
    from nas.engine.plan.plan import Plan

_INPUTS = {"data": "the corpus", "space": "the space's code or files", "baseline": "the baseline"}

# They say where and how patiently a search runs, and change no result.
_FREE = ("ray", "node", "wait", "workers", "checkpoints", "retries", "timeout")


def spec_changes(spec: Spec, search: SearchRecord) -> list[str]:
    """How the spec differs from the stored one, apart from its pool and from mending an objective.

    One that has failed may change its time limit, and the rest of its table if it has never given a value.
    """
    failed, worked = (
        {MetricName.parse(name).objective for name in names}
        for names in (search.stats.failures, search.stats.valued)
    )
    allowed = [("run", key) for key in _FREE] + [("serving", "node")]
    mendable = [("objective", name, "timeout") if name in worked else ("objective", name) for name in failed]
    return [
        str(change)
        for change in changed_keys(search.spec.to_dict(), spec.to_dict())
        if not any(change.path[: len(path)] == path for path in (*allowed, *mendable))
    ]


def require_unchanged(plan: "Plan", search: SearchRecord, any_machine: bool = False) -> None:
    """An objective that has never given a value may change. With `any_machine`, so may its conditions."""
    if not search.stats.trials:
        return
    inputs = [
        f"{what} has changed" for key, what in _INPUTS.items() if plan.inputs[key] != search.inputs[key]
    ]
    measured = (each.metric for each in plan.instruments.values() if search.has_values(each.name))
    changes = inputs or [
        change
        for old, new in ((search.metrics[new.name], new) for new in measured)
        for change in (replace(new, conditions=old.conditions) if any_machine else new).changes_since(old)
    ]
    if changes:
        raise BadInput(
            f"{search.name!r} cannot go on, as new results would not compare with its own: "
            f"{'; '.join(changes[:3])}. "
            "Undo the change, or start a search under another name, which reuses whatever still holds"
        )
