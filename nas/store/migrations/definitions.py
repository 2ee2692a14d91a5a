"""Reading metric definitions that were stored without a role or a kind."""

import re
from typing import Any

from nas.metric_names import MetricName

_ROLES = {"loss": "quality", "latency": "timing", "flops": "size", "kv_cache": "size"}


def with_role_and_kind(definition: dict[str, Any]) -> dict[str, Any]:
    """In such a definition, the name tells both. The stored row is left as it is."""
    if "kind" in definition:
        return definition
    name = MetricName.parse(definition["name"])
    kind = "direct"
    if name.profile == "target":
        kind = "derived"
    elif re.fullmatch(r"step\d+", name.profile or ""):
        kind = "step"
    return definition | {"role": _ROLES.get(name.objective), "kind": kind}
