"""The spec that advice ends with: a search around the shapes that it suggests, as TOML."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nas.scaling.family import Family
from nas.shape import MAX_LAYERS, PRESETS, Shape
from nas.units import format_count, parse_count

# The prior may be wrong, so the spec searches this factor beyond the suggested depths.
_DEPTH_SLACK = 1.5


def starting_spec(
    given: Mapping[str, Any], tolerance: float, family: Family, shapes: list[Shape], law_file: Path | None
) -> str:
    depths = [shape.depth for shape in shapes]
    least = max(int(min(depths) / _DEPTH_SLACK), 1)
    most = min(math.ceil(max(depths) * _DEPTH_SLACK), MAX_LAYERS)
    baseline = "" if given["baseline"] is None else f"baseline = {_toml_baseline(given['baseline'])}\n"
    prior = "" if law_file is None else f"[prior]\nlaw = {_toml_path(law_file)}\npublished = false\n\n"
    kind, (experts, active) = 'kind = "aspect"', family.experts
    if experts > 1:
        kind = f'kind = "moe"\nschedule = "uniform"\nexperts = {experts}\nactive_experts = {active}'
    return f"""\
{baseline}objectives = ["loss_gap", "latency", "kv_cache"]
limits = {json.dumps(given["where"])}

[budget]
params = {_toml_count(given["budget"])}
tolerance = "{100 * tolerance:g}%"
tokens = {_toml_count(given["tokens"])}

[model]
vocab = {family.vocab}

[space]  # d_ff is searched too
{kind}
depth = [{least}, {most}]
head_dim = {family.head_dim}
kv_ratio = {family.kv_ratio}
tied = {json.dumps(family.tied)}

[data]
# path = "corpus/"

{prior}[proxy]
plan = "auto"

[run]
# compute = "8h"  # the proxies' sizes and lengths follow from it

[serving]
context = {given["context"]}
batch = {given["batch"]}
kv_dtype = "{given["kv_dtype"]}"
"""


def _toml_baseline(source: str) -> str:
    preset = source.strip().lower()
    return f'"{preset}"' if preset in PRESETS else _toml_path(Path(source))


def _toml_path(path: Path) -> str:
    """A spec's relative paths start at its own folder, which is not known here."""
    return json.dumps(str(path.expanduser().absolute()), ensure_ascii=False)


def _toml_count(count: int) -> str:
    """Write a count with a suffix, where that is exact."""
    short = format_count(count)
    return f'"{short}"' if 1000 <= count < 10**14 and parse_count(short) == count else str(count)
