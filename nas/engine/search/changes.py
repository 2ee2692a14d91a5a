"""How a spec differs from that of a stored search."""

from nas.metric_names import MetricName
from nas.plugins.metric import changed_keys
from nas.spec import Spec
from nas.store import SearchRecord

# These say where and how patiently a search runs, and change no result.
_FREE_KEYS = [
    *(("run", key) for key in ("ray", "node", "wait", "workers", "checkpoints", "retries", "timeout")),
    ("serving", "node"),
]


def spec_changes(spec: Spec, search: SearchRecord) -> list[str]:
    """The differences that make it another search.

    An objective that has failed may change its timeout, and all of its table if it never gave a value.
    """
    allowed: list[tuple[str, ...]] = list(_FREE_KEYS)
    valued = {MetricName.parse(name).objective for name in search.stats.valued}
    for name in {MetricName.parse(name).objective for name in search.stats.failures}:
        allowed.append(("objective", name, "timeout") if name in valued else ("objective", name))
    return [
        str(change)
        for change in changed_keys(search.spec.to_dict(), spec.to_dict())
        if not any(change.path[: len(path)] == path for path in allowed)
    ]
