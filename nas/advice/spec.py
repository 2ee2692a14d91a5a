"""The search that advice stands in for: its space, a grid of its shapes, and its spec as TOML."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nas.engine.plan.space import BoundSpace
from nas.pareto.where import Condition
from nas.plugins import Choice, Range
from nas.plugins.spaces import Count, build_valid
from nas.scaling.law import Law
from nas.shape import MAX_LAYERS, Shape
from nas.spec.files import to_toml
from nas.spec.schema import MAX_PARAMS
from nas.units import format_count, parse_count

# Shapes are offered up to this factor beyond the aspect ratios of the runs.
_ASPECT_SLACK = 1.5
# The prior may be wrong, so the spec searches this factor beyond the suggested depths.
_DEPTH_SLACK = 1.5
# Where only depth and width vary, at most so many widths are tried, and so many depths of each.
_MOST_WIDTHS, _MOST_DEPTHS = 48, 32
# The grid has so many depths. Its values of d_ff over width count all the experts that a token goes through.
_DEPTHS = 12
_DENSE_RATIOS, _ROUTED_RATIOS = (1.7, 2.7, 4.2), (1.0, 2.5)


@dataclass(frozen=True)
class Knobs:
    """What a model family keeps while depth and width change."""

    vocab: int
    tied: bool
    head_dim: int
    kv_ratio: int
    ff_ratio: float

    @classmethod
    def of_law(cls, law: Law) -> "Knobs":
        """Those of the law's own runs, with a usual Llama's values where they are unknown."""
        known = law.architecture
        # Attention takes 4 squared widths of a block, and SwiGLU 3 for each multiple of the width in d_ff.
        ff_ratio = known.get("ff_ratio", round(max(known.get("block", 12) - 4, 3) / 3, 2))
        widest = law.domain.spans["width"].most
        head_dim = known.get("head_dim", min(max(2 ** math.floor(math.log2(widest / 8)), 8), 64))
        vocab = round(known.get("embedding", 2 * 50_257) / 2) or 50_257
        return cls(vocab, False, int(head_dim), int(known.get("kv_ratio", 1)), ff_ratio)

    @classmethod
    def of_shape(cls, shape: Shape) -> "Knobs":
        """Those of its last layer, since a routed model's first may be dense."""
        layer = shape.layers[-1]
        return cls(
            shape.vocab, shape.tied, layer.head_dim, layer.attention.kv_ratio, layer.d_ff / layer.width
        )


def space_table(
    usual: Knobs,
    given: Mapping[str, Any],
    cap: int,
    count: Count,
    baseline: Shape | None,
    conditions: Sequence[Condition],
    varied: bool,
) -> dict[str, Any]:
    """The spec's `[space]`. Unless it is `varied`, only depth and width are searched."""
    table: dict[str, Any] = {
        "kind": "aspect",
        "depth": [1, MAX_LAYERS],
        "head_dim": usual.head_dim,
        "kv_ratio": usual.kv_ratio,
        "ff_ratio": usual.ff_ratio,
        "tied": usual.tied,
    }
    experts, counts = baseline.layers[-1].experts if baseline else 1, [1]
    active = baseline.layers[-1].active_experts if baseline and experts > 1 else 2
    if varied:
        depth = cap ** (1 / 3) / 50
        if baseline is not None:
            depth = baseline.depth * (cap / getattr(baseline.params, count)) ** (1 / 3)
        table["depth"] = _depths(depth, conditions, baseline)
        table["ff_ratio"] = [1.0, 6.0]
        if baseline is None or baseline.family == "llama":
            table["kv_ratio"] = _choices(_kv_ratios(usual.kv_ratio))
            counts = [1, experts if experts > 1 else 4 * active, 16 * active]
        if baseline is not None and baseline.model_type:  # whose class is either dense or routed
            counts = [max(experts // 2, active), experts, 2 * experts] if experts > 1 else [1]
            table["kv_ratio"] = 1 if baseline.layers[0].kv_rank else table["kv_ratio"]
    else:
        table["multiple"] = 8
    if (counts := [given["experts"]] if "experts" in given else counts) != [1]:
        active = min(active, max(counts))
        table |= {"kind": "moe", "schedule": "uniform", "experts": _choices(counts), "active_experts": active}
        if varied:
            table["ff_ratio"] = [min(0.25, 1 / active), 6.0]
    elif baseline is not None and baseline.model_type and experts > 1:
        table["experts"] = 1
    return table | {name: value for name, value in given.items() if name in table}


def fixed_knobs(space: Mapping[str, Any]) -> dict[str, Any]:
    names = (name for name in ("tied", "head_dim", "kv_ratio", "ff_ratio", "experts") if name in space)
    return {name: space[name] for name in names if not isinstance(space[name], dict | list)}


def _depths(usual: float, conditions: Sequence[Condition], baseline: Shape | None) -> list[int]:
    """A range around the usual depth, and around any that a condition names."""
    on_depth = (condition for condition in conditions if condition.name == "depth")
    limits = (
        condition.limit(lambda _: "", lambda _: baseline.depth if baseline else None)
        for condition in on_depth
    )
    asked = [min(limit.threshold, MAX_LAYERS) for limit in limits if limit.is_known]
    least = min([usual / 3, *(bound / 2 for bound in asked)])
    most = max([2.5 * usual, *(1.5 * bound for bound in asked)])
    return [min(max(1, int(least)), MAX_LAYERS - 1), min(math.ceil(most) + 1, MAX_LAYERS)]


def _kv_ratios(usual: int) -> list[int]:
    """The prior knows no cost of fewer KV heads, so it is trusted only a little way from the usual number."""
    return [usual, 2 ** math.ceil(math.log2(usual)), 2 * usual, *([4 * usual] if usual <= 2 else [])]


def _choices(values: Sequence[int]) -> Any:
    distinct = sorted(set(values))
    return {"choices": distinct} if len(distinct) > 1 else distinct[0]


def aspects(law: Law) -> tuple[float, float]:
    return law.domain.aspect[0] / _ASPECT_SLACK, law.domain.aspect[1] * _ASPECT_SLACK


def grid(space: BoundSpace, law: Law) -> list[Shape]:
    """The space's shapes on a grid of its knobs, with aspect ratios that the law's runs nearly cover."""
    least, most = aspects(law)
    built = (build_valid(space.space, values, space.budget) for values in _grid_values(space))
    return list(dict.fromkeys(shape for shape in built if shape and least <= shape.aspect_ratio <= most))


def _grid_values(space: BoundSpace) -> Iterator[dict[str, Any]]:
    knobs, ratios = space.knobs, space.knobs["ff_ratio"]
    axes: dict[str, Sequence[Any]] = {
        name: knob.options if isinstance(knob, Choice) else [knob.high] for name, knob in knobs.items()
    }
    if isinstance(depths := knobs["depth"], Range):
        baseline = space.budget.baseline
        own = [baseline.depth] if baseline and baseline.depth in depths else []
        axes["depth"] = sorted({*own, *(depths.at(step / (_DEPTHS - 1)) for step in range(_DEPTHS))})
    if "size" in knobs and isinstance(sizes := knobs["size"], Range):
        axes["size"] = [sizes.high, sizes.at(0.5), sizes.at(0.1)]
    for row in itertools.product(*axes.values()):
        values = dict(zip(axes, row, strict=True))
        if isinstance(ratios, Range):
            active = (
                values["active_experts"] + values.get("shared_experts", 0)
                if values.get("experts", 1) > 1
                else 1
            )
            wanted = _ROUTED_RATIOS if values.get("experts", 1) > 1 else _DENSE_RATIOS
            yield from (values | {"ff_ratio": max(ratio / active, ratios.low)} for ratio in wanted)
        else:
            yield values


def by_width(space: BoundSpace, law: Law, deepest: bool) -> list[Shape]:
    """For a space in which only depth and width vary: each width, at its `deepest` or at all its depths."""
    fixed = {name: knob.options[0] for name, knob in space.knobs.items() if isinstance(knob, Choice)}
    budget, (least, most), shapes = space.budget, aspects(law), []
    unbounded = replace(budget, params=MAX_PARAMS, tolerance=1.0)
    step = math.lcm(int(fixed["head_dim"]) * int(fixed["kv_ratio"]), int(fixed["multiple"]))
    block = 2 + 3 * float(fixed["ff_ratio"]) * int(fixed.get("active_experts", 1))
    widest = min((budget.params * most / block) ** (1 / 3), math.sqrt(budget.params))
    step *= 2 ** max(math.ceil(math.log2(widest / step / _MOST_WIDTHS)), 0)
    for width in range(step, int(widest) + 1, step):
        one, two = (build_valid(space.space, fixed | {"width": width, "depth": n}, unbounded) for n in (1, 2))
        if one and two:
            layer = budget.size(two) - budget.size(one)
            first = max(1 + math.ceil((budget.least - budget.size(one)) / layer), math.ceil(width / most))
            last = min(1 + (budget.params - budget.size(one)) // layer, int(width / least), MAX_LAYERS)
            depths = range(last, first - 1, -1)
            depths = depths[:1] if deepest else depths[:: len(depths) // _MOST_DEPTHS + 1]
            shapes += [replace(one, layers=one.layers * depth) for depth in depths]
    return shapes


def spec_text(table: Mapping[str, Any], front: Sequence[Shape]) -> str:
    """The spec, with its depths drawn in around the front's."""
    depths = [shape.depth for shape in front]
    span = [max(int(min(depths) / _DEPTH_SLACK), 1), min(math.ceil(max(depths) * _DEPTH_SLACK), MAX_LAYERS)]
    budget = {key: _short(value) if type(value) is int else value for key, value in table["budget"].items()}
    text = to_toml({**table, "budget": budget, "space": table["space"] | {"depth": span}})
    return (
        f'{text}\n[data]\n# path = "corpus/"\n\n'
        '[run]\n# compute = "8h"  # the proxies\' sizes and lengths follow from it\n'
        '# hardware = "h100"  # with gpus, lets --dry-run plan for a pool that is elsewhere\n# gpus = 8\n'
    )


def name_or_path(source: object, names: Mapping[str, object]) -> str:
    """A spec's relative paths start at its own folder, which is not known here."""
    if isinstance(source, str) and source.strip().lower() in names:
        return source.strip().lower()
    path = Path(str(source)).expanduser()
    return str(path.absolute() if path.exists() else source)  # or else it is a name on Hugging Face


def _short(count: int) -> int | str:
    """A count with a suffix, where that is exact."""
    short = format_count(count)
    return short if 1000 <= count < 10**14 and parse_count(short) == count else count
