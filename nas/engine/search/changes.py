"""Refusing to mix new measurements with stored ones that they could not be compared with."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nas.errors import BadInput
from nas.metric_names import MetricName
from nas.plugins.metric import Metric
from nas.spec import Spec
from nas.store import SearchRecord

if TYPE_CHECKING:
    from nas.engine.plan.plan import Plan

_INPUTS = {"data": "the corpus", "space": "the space's code or files", "baseline": "the baseline"}

# They say where and how patiently a search runs, and change no result.
_FREE = ("ray", "node", "wait", "workers", "checkpoints", "retries", "timeout")


def differences(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Each dotted key that differs, with both values."""
    for key in dict.fromkeys([*old, *new]):
        was, now = old.get(key), new.get(key)
        if isinstance(was, dict) or isinstance(now, dict):
            was, now = (each if isinstance(each, dict) else {} for each in (was, now))
            yield from differences(was, now, f"{prefix}{key}.")
        elif was != now:
            yield (
                f"{prefix}{key} was {'not set' if was is None else was}, and is "
                f"{'not set' if now is None else now}"
            )


def spec_changes(spec: Spec, search: SearchRecord) -> list[str]:
    """How the spec differs from the stored one, apart from its pool and from mending an objective.

    One that has failed may change its time limit, and the rest of its table if it has never given a value.
    """
    failed, worked = (
        {MetricName.parse(name).objective for name in names}
        for names in (search.stats.failures, search.stats.valued)
    )
    mendable = tuple(f"objective.{name}.{'timeout ' * (name in worked)}" for name in failed)
    allowed = (*mendable, *(f"run.{key} " for key in _FREE), "serving.node ")
    return [
        each for each in differences(search.spec.to_dict(), spec.to_dict()) if not each.startswith(allowed)
    ]


def metric_changes(old: Metric, new: Metric) -> list[str]:
    if old.setup == new.setup:
        return []
    found = [f"its {key}" for key in ("version", "code") if old.version.get(key) != new.version.get(key)]
    was, now = old.version.get("inputs", {}), new.version.get("inputs", {})
    found += [f"its input {path}" for path in dict.fromkeys([*was, *now]) if was.get(path) != now.get(path)]
    changes = [f"{each} has changed" for each in found] + list(differences(old.conditions, new.conditions))
    return [f"{new.name}: {each}" for each in changes or ["it is another objective"]]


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
        for change in metric_changes(old, replace(new, conditions=old.conditions) if any_machine else new)
    ]
    if changes:
        raise BadInput(
            f"{search.name!r} cannot go on, as new results would not compare with its own: "
            f"{'; '.join(changes[:3])}. "
            "Undo the change, or start a search under another name, which reuses whatever still holds"
        )
