"""The gap: the loss at full size, in % above the baseline's. It is named like an objective, but derived."""

from nas.metric_names import GAP_SUFFIX
from nas.plugins.registry import built_ins

GAP_UNIT, GAP_VERSION = "%", "1"
# The gap by the prior alone and by the proxies alone, and the extra training tokens that would close it.
GAP_FIELDS = ("prior", "proxy", "extra_tokens")


def gap_name() -> str:
    return (
        next(name for name, plugin in built_ins("objective").items() if plugin.role == "quality") + GAP_SUFFIX
    )
