"""The spec that advice ends with: a real search around the shapes that it suggests."""

import json
import math
from collections.abc import Sequence

from nas.pareto.where import Condition
from nas.scaling.family import Family
from nas.settings import Serving
from nas.shape import MAX_LAYERS, Shape
from nas.units import format_count, parse_count

# A proxy that a laptop trains in a minute or two.
_PROXY_PARAMS, _PROXY_TOKENS = 200_000, "2M"
# The law may be wrong, so the search looks this factor beyond the suggested depths.
_MARGIN = 1.5


def starting_spec(
    budget: int,
    tolerance: float,
    tokens: int,
    limits: Sequence[Condition],
    family: Family,
    serving: Serving,
    shapes: Sequence[Shape],
) -> str:
    depths = [shape.depth for shape in shapes]
    least, most = max(int(min(depths) / _MARGIN), 1), min(math.ceil(max(depths) * _MARGIN), MAX_LAYERS)
    proxy = f"params = {_count(_PROXY_PARAMS)}\n" if budget > 5 * _PROXY_PARAMS else ""
    return f"""\
objectives = ["loss", "latency", "kv_cache"]
limits = {json.dumps(list(map(str, limits)))}

[budget]
params = {_count(budget)}
tolerance = "{100 * tolerance:g}%"
tokens = {_count(tokens)}

[model]
vocab = {family.vocab}

[space]  # d_ff is searched too, which the law cannot rank
kind = "aspect"
depth = [{least}, {most}]
head_dim = {family.head_dim}
kv_ratio = {family.kv_ratio}
tied = {json.dumps(family.tied)}

[data]
# path = "corpus/"

[proxy]  # sized for a laptop; raise it on a GPU
{proxy}tokens = "{_PROXY_TOKENS}"

[serving]
context = {serving.context}
batch = {serving.batch}
kv_dtype = "{serving.kv_dtype}"
"""


def _count(count: int) -> str:
    """With a suffix, where that is exact."""
    short = format_count(count)
    return f'"{short}"' if 1000 <= count < 10**14 and parse_count(short) == count else str(count)
