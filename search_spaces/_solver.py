"""From one value of each knob to a shape: solving width and d_ff for the budget."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import product
from typing import Any

from nas import BadInput, Budget, Knob, Layer, Range, Shape
from nas.shape import MAX_LAYERS, MAX_SIZE, MIN_DEPTH, patterned, scheduled_widths

from ._parts import PART_SIZES, Heads, followed_layer

MAX_WIDTH = 2**18
# How far d_ff over width may move when the spec sets the width and says nothing of d_ff.
_ANY_RATIO = (0.5, 16.0)
# The knobs that can make a layer wider, or its d_ff larger.
WIDENING = {"width", "d_ff", "ff_ratio", "ff_taper", "heads", "head_dim", "kv_ratio", "multiple"}
WIDENING |= {"attention_ratio", "shared_experts"}
# How many widths on each side of the best one may be passed over, for one that suits the heads.
_WIDTH_SLACK = 8
# The steps in which d_ff over width is raised to fill the budget.
_GRID = 128


@dataclass(frozen=True)
class _Layout:
    """One value of each discrete knob. Many draws share one, so sizes are cached by it."""

    budget: Budget
    depth: int
    kv_ratio: int
    ff_taper: float
    tied: bool
    multiple: int
    head_dim: int | None = None
    heads: int | None = None
    experts: int = 1
    active_experts: int = 1
    schedule: str = "uniform"
    resize: str = "carry"
    window: int = 0
    global_share: float = 1.0
    kv_rank: int = 0
    q_rank: int = 0
    attention_ratio: float | None = None
    shared_experts: int = 0
    dense_layers: int = 0

    def __post_init__(self) -> None:
        for name in (
            "kv_ratio",
            "ff_taper",
            "multiple",
            "head_dim",
            "experts",
            "active_experts",
            "attention_ratio",
        ):
            if (value := getattr(self, name)) is not None and value <= 0:
                raise BadInput(f"space.{name}: must be above zero, not {value}")
        for name in PART_SIZES:
            if (value := getattr(self, name)) < 0:
                raise BadInput(f"space.{name}: must be 0, for none, or more, not {value}")
        if self.head_dim is not None and self.head_dim % 2:
            raise BadInput(f"space.head_dim: the head size must be even, not {self.head_dim}")
        if self.depth > MAX_LAYERS:
            raise BadInput(f"space.depth: a shape has at most {MAX_LAYERS:,} layers, not {self.depth:,}")

    @cached_property
    def attention(self) -> Heads:
        sizes = self.head_dim, self.heads, self.attention_ratio, self.kv_rank, self.q_rank
        return Heads(self.kv_ratio, self.budget.tensor_parallel, *sizes, followed_layer(self.budget))

    @property
    def possible(self) -> bool:
        divides = self.heads is None or self.heads % self.attention.group == 0
        deep_enough = self.depth >= max(MIN_DEPTH[self.schedule], self.dense_layers + 1)
        return divides and self.active_experts <= self.experts and deep_enough

    @property
    def width_step(self) -> int:
        return math.lcm(self.multiple, self.attention.width_step)

    @cached_property
    def ff_step(self) -> int:
        return math.lcm(self.multiple, self.budget.tensor_parallel)

    def d_ff(self, unrounded: float) -> int:
        return max(1, round(unrounded / self.ff_step)) * self.ff_step

    def widths(self, d_model: int, ff_ratio: float, form: Mapping[str, float]) -> list[int]:
        counted = self.active_experts if self.budget.count == "active" else self.experts
        return scheduled_widths(
            self.schedule,
            self.depth,
            d_model,
            ff_ratio=ff_ratio * (counted + self.shared_experts),
            kv_ratio=self.kv_ratio,
            gated=self.budget.model["family"] == "llama",
            multiple=self.width_step,
            turn=form.get("turn", 0.75),
            ratio=form.get("ratio", 0.3),
        )

    def d_ffs(self, widths: Sequence[int], ff_ratio: float) -> tuple[int, ...]:
        if self.ff_taper == 1 or len(widths) == 1:
            by_width = {width: self.d_ff(ff_ratio * width) for width in set(widths)}
            return tuple(map(by_width.__getitem__, widths))
        tapers = (self.ff_taper ** (index / (len(widths) - 1) - 0.5) for index in range(len(widths)))
        return tuple(self.d_ff(ff_ratio * taper * width) for taper, width in zip(tapers, widths, strict=True))

    def shape(self, d_model: int, widths: Sequence[int], ff_ratio: float) -> Shape:
        d_ffs, experts = (
            self.d_ffs(widths, ff_ratio),
            (self.experts, self.active_experts, self.shared_experts),
        )
        together = self.shared_experts + (self.active_experts if self.dense_layers else 1)
        if max(*widths, max(d_ffs) * together) > MAX_SIZE:
            raise _too_large(self.budget)
        sizes = list(zip(widths, d_ffs, strict=True))
        distinct = {size: _layer(*size, self.attention, *experts) for size in dict.fromkeys(sizes)}
        layers = list(map(distinct.__getitem__, sizes))
        if self.window or self.dense_layers:
            layers = list(patterned(layers, self.window or None, self.global_share, self.dense_layers))
        fields: dict[str, Any] = {"resize": "carry" if self.schedule == "uniform" else self.resize}
        if self.kv_rank:  # which has neither
            fields |= {"qk_norm": False, "qkv_bias": False}
        return self.budget.shape(d_model, layers, tied=self.tied, **fields)


@lru_cache(maxsize=2**15)
def _layer(width: int, d_ff: int, attention: Heads, experts: int, active: int, shared: int) -> Layer:
    return Layer(
        width,
        d_ff,
        experts=experts,
        active_experts=active,
        shared_d_ff=shared * d_ff,
        **attention.sizes(width),
    )


def _too_large(budget: Budget) -> BadInput:
    """The error for a layer past the limit on sizes. It names the spec's most extreme knob."""
    stated = [("tensor_parallel", float(budget.tensor_parallel))] if budget.tensor_parallel > 1 else []
    for name in budget.knobs.keys() & WIDENING:
        stated += [(name, float(value)) for value in ends(budget.knobs[name]) if value > 0]
    problem = f"makes a layer with a size over {MAX_SIZE:,}, the largest there can be"
    if not stated:
        return BadInput(f"budget.params: {budget.params:,} {problem}; lower it")
    name, value = max(stated, key=lambda item: (abs(math.log(item[1])), item[0]))
    return BadInput(f"space.{name}: {value:,.10g} {problem}; choose a less extreme value")


def ends(knob: Knob) -> Sequence[Any]:
    return (knob.low, knob.high) if isinstance(knob, Range) else knob.options


@lru_cache(maxsize=2**15)
def _corner_sizes(layout: _Layout, d_model: int) -> tuple[int, ...]:
    """Of uniform shapes with the layout's depth or one more layer, and with one or two steps of d_ff."""
    corners = product((layout.depth, layout.depth + 1), (layout.ff_step, 2 * layout.ff_step))
    return tuple(
        layout.budget.size(layout.shape(d_model, [d_model] * n, d_ff / d_model)) for n, d_ff in corners
    )


def solve(values: Mapping[str, Any], budget: Budget, ff_ratios: Range | None = None) -> Shape | None:
    """The shape for these knobs that comes closest to the budget from below.

    Unless it is a knob, the width is the one that best fits the drawn d_ff. Then d_ff fills the rest of
    the budget as far as the spec allows: a fixed or listed value stays, and a ranged one stays in range.
    """
    if not 0 < values.get("ratio", 1) <= 1:
        raise BadInput(f"space.ratio must be above 0 and at most 1, not {values['ratio']:g}")
    if not 0 < values.get("turn", 0.5) < 1:
        raise BadInput(f"space.turn must be between 0 and 1, not {values['turn']:g}")
    if not 0 <= values.get("global_share", 1) <= 1:
        raise BadInput(f"space.global_share must be from 0 to 1, not {values['global_share']:g}")
    for name in ("head_dim", "window", "kv_rank", "q_rank"):
        if isinstance(sizes := budget.knobs.get(name), Range):
            rounded = _head_size if name == "head_dim" else _round_size
            values = {**values, name: rounded(values[name], sizes)}
    if values.get("experts") == 1:  # a dense shape, to compare the others with
        values = {**values, "active_experts": 1, "shared_experts": 0, "dense_layers": 0}
    continuous = {"width", "d_ff", "ff_ratio", "size", "turn", "ratio"}
    layout = _Layout(budget, **{name: value for name, value in values.items() if name not in continuous})
    if not layout.possible:
        return None
    cap = budget.params * min(values.get("size", 1.0), 1.0)
    for d_model in _d_models(layout, values, cap):
        low, high = _allowed_ratios(values, budget, d_model, ff_ratios)
        if low > high:
            continue
        widths = layout.widths(d_model, min(max(_drawn_ratio(values, d_model), low), high), values)
        if layout.schedule != "uniform" and len(set(widths)) == 1:
            continue  # rounding flattened the schedule
        if layout.resize == "pad" and min(widths[0], widths[-1]) < d_model:
            continue
        shape = _fill(layout, d_model, tuple(widths), low, high, cap)
        if budget.least <= budget.size(shape) <= budget.params and _keeps_d_ff(shape, layout, values):
            return shape
    return None


def _round_size(drawn: int, sizes: Range) -> int:
    """The nearest power of two, or 1.25, 1.5 or 1.75 times one, if that is in the range."""
    step = 1 << max(drawn.bit_length() - 3, 0)
    return near if (near := round(drawn / step) * step) in sizes else drawn


def _head_size(drawn: int, sizes: Range) -> int:
    """The nearest head size in the range that divides by 8, or failing that by 2."""
    step = 8 if sizes.high - sizes.low >= 8 else 2
    allowed = range(math.ceil(sizes.low / step) * step, int(sizes.high) + 1, step)
    above = bisect_right(allowed, drawn)
    return min(allowed[max(above - 1, 0) : above + 1], key=lambda size: abs(size - drawn))


def _drawn_ratio(values: Mapping[str, Any], d_model: int) -> float:
    return float(values["d_ff"] / d_model if "d_ff" in values else values.get("ff_ratio", 3.0))


def _d_models(layout: _Layout, values: Mapping[str, Any], cap: float) -> list[int]:
    """The widths to try, the better first."""
    step = layout.width_step
    if "width" in values:
        width, knob = values["width"], layout.budget.knobs.get("width")
        if not isinstance(knob, Range):
            return [] if width % step else [width]
        near = sorted({width // step * step, -(-width // step) * step}, key=lambda size: abs(size - width))
        return [size for size in near if size and knob.low <= size <= knob.high][:1]

    # Draws of any depth and window share this layout, and so its cached sizes.
    shallow = replace(layout, depth=layout.dense_layers + 1, ff_taper=1.0, window=0, global_share=1.0)

    def size(d_model: int) -> int:
        """It is linear in both the depth and d_ff."""
        small, wider, deeper, both = _corner_sizes(shallow, d_model)
        more = layout.d_ff(_drawn_ratio(values, d_model) * d_model) // layout.ff_step - 1
        first, second = small + more * (wider - small), deeper + more * (both - deeper)
        return first + (layout.depth - shallow.depth) * (second - first)

    steps = range(step, min(MAX_WIDTH, math.isqrt(int(cap / layout.depth))) + step + 1, step)
    fitting = bisect_right(steps, cap, key=size)
    sides = steps[:fitting][::-1], steps[fitting:]
    suited = ([*filter(layout.attention.suits, side[:_WIDTH_SLACK])][:1] for side in sides)
    around_cap = [d_model for side in suited for d_model in side]
    return sorted(around_cap, key=lambda d_model: abs(math.log(size(d_model) / cap)))


def _allowed_ratios(
    values: Mapping[str, Any], budget: Budget, d_model: int, default: Range | None
) -> tuple[float, float]:
    bounds = []
    for name, scale in (("ff_ratio", 1), ("d_ff", d_model)):
        if (knob := budget.knobs.get(name)) is not None:
            low, high = (knob.low, knob.high) if isinstance(knob, Range) else (values[name],) * 2
            bounds.append((low / scale, high / scale))
    if not bounds:
        return (default.low, default.high) if default is not None else _ANY_RATIO
    return max(low for low, _ in bounds), min(high for _, high in bounds)


def _keeps_d_ff(shape: Shape, layout: _Layout, values: Mapping[str, Any]) -> bool:
    """Whether rounding left a d_ff that the spec states for every layer as it was stated."""
    knob = layout.budget.knobs.get("d_ff")
    if knob is None or layout.schedule != "uniform" or layout.ff_taper != 1:
        return True
    d_ff = shape.layers[-1].d_ff  # any dense layers before routed ones have a multiple of it
    return bool(knob.low <= d_ff <= knob.high if isinstance(knob, Range) else d_ff == values["d_ff"])


@lru_cache(maxsize=2**13)
def _fill(
    layout: _Layout, d_model: int, widths: tuple[int, ...], low: float, high: float, cap: float
) -> Shape:
    """The largest shape under the cap with d_ff over width from `low` to `high`, or else the smallest."""
    size = layout.budget.size
    best, largest = layout.shape(d_model, widths, low), layout.shape(d_model, widths, high)
    if size(largest) <= cap:
        return largest
    if size(best) >= cap:
        return best
    # Size is linear in the ratio except for rounding, so only a grid near the linear estimate is searched.
    slope = (size(largest) - size(best)) / (high - low)
    guess, slack = low + (cap - size(best)) / slope, 1.5 * layout.ff_step / min(widths)
    low, high = max(low, guess - slack), min(high, guess + slack)
    built: dict[tuple[int, ...], Shape] = {}
    fits, too_large, step, stride = 0, _GRID, (high - low) / _GRID, 1
    point = round((guess - low) / step)
    while too_large - fits > 1:
        if not fits < point < too_large:
            point = (fits + too_large) // 2
        ratio = low + point * step
        if (shape := built.get(d_ffs := layout.d_ffs(widths, ratio))) is None:
            shape = built[d_ffs] = layout.shape(d_model, widths, ratio)
        stride = max(2 * stride, round(abs(room := cap - size(shape)) / slope / step))
        fits, too_large, best = (point, too_large, shape) if room >= 0 else (fits, point, best)
        point += stride if room >= 0 else -stride
    return best
