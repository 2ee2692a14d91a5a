"""What the built-in spaces share: their common knobs, and the conventional shape of a budget."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nas import BadInput, Budget, Choice, Knob, Range, Shape
from nas.shape import MAX_LAYERS, MAX_SIZE

from ._parts import PART_SIZES, attention_knobs, followed_layer
from ._solver import MAX_WIDTH, WIDENING, ends, solve

# Below each budget: the head size, and the multiple that widths and d_ff round to.
_ROUNDING = [
    (1e5, 8, 2),
    (1e6, 16, 4),
    (5e6, 32, 8),
    (3e7, 32, 16),
    (2e8, 64, 32),
    (2e9, 64, 64),
    (math.inf, 128, 128),
]


def common_knobs(budget: Budget) -> dict[str, Knob]:
    """The knobs of every built-in space but depth and the sizes, fixed at the baseline's or usual values."""
    _, head_dim, multiple = next(row for row in _ROUNDING if budget.params < row[0])
    kv_ratio, tied = 1, False
    if budget.baseline is not None:
        layer = budget.baseline.layers[0]
        head_dim, kv_ratio, tied = layer.head_dim, layer.attention.kv_ratio, budget.baseline.tied
    if {"heads", "head_dim"} <= budget.knobs.keys():
        raise BadInput(
            "space.heads and space.head_dim are both set; keep one, and the other follows the width"
        )
    for name in sorted(budget.knobs.keys() & {*WIDENING, *PART_SIZES, "experts", "active_experts"}):
        for value in ends(budget.knobs[name]):
            if not isinstance(value, str) and value > 0 and not 1 / MAX_SIZE <= value <= MAX_SIZE:
                raise BadInput(f"space.{name}: {value:,.10g} is out of range; no size is over {MAX_SIZE:,}")
    if (
        (own := followed_layer(budget))
        and isinstance(widths := budget.knobs.get("width"), Choice)
        and own.width in widths
    ):
        multiple = math.gcd(multiple, own.width)
    wanted, attention = _runtime_multiple(budget), attention_knobs(budget)
    fills_width = attention["attention_ratio"].optional and "attention_ratio" not in budget.knobs
    knobs: dict[str, Knob] = {
        "head_dim": Choice([head_dim], optional="heads" in budget.knobs),
        "heads": Range(1, 128, log=True, optional=True),
        "kv_ratio": Choice(_kv_ratios(kv_ratio, head_dim, wanted) if fills_width else [kv_ratio]),
        "ff_taper": Choice([1.0]),
        "tied": Choice([tied]),
        "multiple": Choice([math.lcm(multiple, wanted)]),
    }
    if budget.tolerance > 0.1:
        knobs["size"] = Range(max(1 - budget.tolerance, 0.1), 1.0, log=True)
    return knobs | attention


def _runtime_multiple(budget: Budget) -> int:
    """Each runtime's first multiple that leaves a choice of widths, and keeps the spec's own sizes."""

    def allows(knob: Knob, multiple: int) -> bool:
        if isinstance(knob, Range):
            return bool(knob.high // multiple * multiple >= knob.low)
        return all(isinstance(size, str) or size % multiple == 0 for size in knob.options)

    def suits(multiple: int) -> bool:
        stated = (budget.knobs[name] for name in ("width", "d_ff", "multiple") if name in budget.knobs)
        wide_enough = _usual_aspect(budget) * usual_depth(budget) >= 2 * multiple
        return wide_enough and all(allows(knob, multiple) for knob in stated)

    return math.lcm(*(next(filter(suits, runtime.multiples), 1) for runtime in budget.runtimes))


def _kv_ratios(usual: int, head_dim: int, multiple: int) -> list[int]:
    """The usual one and, if it leaves few widths at this multiple, the powers of two around it.

    With 3 heads of 64 per KV head, the only multiples of 256 are 768, 1536 and so on.
    """
    group = usual * head_dim
    if math.lcm(group, multiple) <= 2 * max(group, multiple):
        return [usual]
    return list(dict.fromkeys([usual, 2 ** math.floor(math.log2(usual)), 2 ** math.ceil(math.log2(usual))]))


def depth_knob(budget: Budget, routed: bool) -> Range:
    """Shapes that are `routed` like the baseline are far shallower than dense ones of their size."""
    depth = usual_depth(budget)
    if routed and (baseline := budget.baseline):
        depth = min(baseline.depth * (budget.params / budget.size(baseline)) ** (1 / 3), MAX_LAYERS)
    return Range(max(1, round(depth / 3)), min(MAX_LAYERS, math.ceil(depth * 3)), log=True)


def size_knobs(budget: Budget, ff_ratio: Range, routed: bool = False) -> dict[str, Knob]:
    """Depth, width and d_ff. Given the depth, the budget leaves only one of the last two free."""
    return {
        "depth": depth_knob(budget, routed),
        "width": Range(1, MAX_WIDTH, log=True, optional=True),
        "d_ff": Range(1, MAX_WIDTH, log=True, optional=True),
        "ff_ratio": replace(ff_ratio, optional=bool({"width", "d_ff"} & budget.knobs.keys())),
    }


def _usual_aspect(budget: Budget) -> float:
    """Width over depth goes from 16 at 200k parameters through about 60 at GPT-2's size to 128 from 7B on."""
    return float(min(128.0, 16 * (budget.params / 2e5) ** 0.2))


def usual_depth(budget: Budget) -> float:
    """The depth that is conventional for the budget."""
    aspect = _usual_aspect(budget)
    width = (budget.params * aspect / 12) ** (1 / 3)
    embedding = 0 if budget.count == "non_embedding" else budget.model["vocab"] * width
    blocks = max(budget.params - embedding, budget.params / 4)
    return float(max(1.0, (blocks / 12 / aspect**2) ** (1 / 3)))


def conventional(budget: Budget) -> Shape | None:
    """The uniform, dense shape that a team would pick for the budget without a search.

    It keeps to the depths and widths that the spec fixes or lists, if one of them is conventional.
    """
    listed = {name: knob.options for name, knob in budget.knobs.items() if isinstance(knob, Choice)}
    defaults = common_knobs(replace(budget, knobs={}, tolerance=0))
    used = {name: knob for name, knob in defaults.items() if not knob.optional}
    usual = {name: knob.options[0] for name, knob in used.items() if isinstance(knob, Choice)}
    for name in ("head_dim", "kv_ratio", "tied", "multiple"):
        if len(listed.get(name, ())) == 1:
            usual[name] = listed[name][0]
    usual["ff_ratio"] = ratio = 4.0 if budget.model["family"] == "gpt2" else 8 / 3
    depth, free = usual_depth(budget), replace(budget, knobs={}, tolerance=min(budget.tolerance, 0.03))

    def ratio_error(shape: Shape) -> float:
        return abs(math.log(shape.layers[0].d_ff / shape.d_model / ratio))

    for sizes in (listed, {}):
        depths: Sequence[Any] = sizes.get("depth") or range(1, math.ceil(depth * 3) + 1)
        widths = [{"width": width} for width in sizes.get("width", ())] or [{}]
        positive = [count for count in depths if count > 0]
        for near in sorted(positive, key=lambda count: abs(math.log(count / depth))):
            shapes = (solve(usual | {"depth": near} | width, free, Range(1.5, 6.0)) for width in widths)
            if fitting := [shape for shape in shapes if shape and free.objection(shape) is None]:
                return min(fitting, key=ratio_error)
    return None
