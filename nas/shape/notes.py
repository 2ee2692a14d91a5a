"""What published work says about a shape. Notes inform, and never forbid."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from nas.shape.presets import PRESETS
from nas.shape.shape import MAX_LAYERS, Shape
from nas.units import format_count

_NARROW, _WIDE = 50, 300
_THUMB = "rule of thumb from production models"
_GEMSTONES = "McLeish et al., arXiv 2502.06857"
_LEVINE = "Levine et al. 2020"
_PETTY = "Petty et al., arXiv 2310.19956"
_WU = "Wu et al., arXiv 2606.18246"


@dataclass(frozen=True)
class Note:
    topic: str
    text: str
    source: str


def notes(shape: Shape, context: int) -> tuple[Note, ...]:
    return (*_warranted(shape, context), _levine(shape), _nearest(shape))


def levine_depth(non_embedding: int) -> int:
    """The depth L at which d = exp(5.039 + 0.0555 L) gives the nearest size 12 L d^2."""

    def miss(depth: int) -> float:
        return abs(math.log(12 * depth / non_embedding) + 2 * (5.039 + 0.0555 * depth))

    return min(range(1, MAX_LAYERS + 1), key=miss)


def _warranted(shape: Shape, context: int) -> Iterator[Note]:
    ratio = f"width over depth is {shape.aspect_ratio:,.1f}, and production models mostly have 100 to 200"
    if shape.aspect_ratio < _NARROW:
        text = (
            f"Deep and narrow: {ratio}. Below about {_NARROW} training needs more care, though models under "
            "1B often gain from depth, and Gemstones trained a ratio of 3 well."
        )
        yield Note("deep_and_narrow", text, f"{_THUMB}; {_GEMSTONES}")
    if shape.aspect_ratio > _WIDE:
        text = f"Wide and shallow: {ratio}. Above about {_WIDE}, more width stops helping."
        yield Note("wide_and_shallow", text, _THUMB)
    if shape.depth == 1:
        text = (
            "One layer had 1.6 to 2 times the best depth's perplexity; most of the gain came with a second."
        )
        yield Note("one_layer", text, _PETTY)
    # A token meets all of its active experts, so small experts alone are no bottleneck.
    if thin := sum(layer.d_ff * layer.active_experts < layer.width for layer in shape.layers):
        text = f"d_ff is below d_model in {thin} of {shape.depth} layers. Loss worsened past that point."
        yield Note("thin_feed_forward", text, _PETTY)
    if len(set(shape.widths)) > 1:
        text = (
            "Widths vary. At 500M an hourglass beat uniform widths, and carrying coordinates forward beat "
            "zero-padding (losses 3.099, 3.124 padded, 3.138 uniform); other schedules did worse."
        )
        yield Note("varying_widths", text, _WU)
    if 0 < shape.positions < context:
        text = (
            f"The model learns {shape.positions:,} positions, so it cannot run at a context of {context:,}."
        )
        yield Note("context", text, "the shape")


def _levine(shape: Shape) -> Note:
    params = shape.params
    size = params.non_embedding - params.idle
    text = (
        f"For {format_count(size)} {'active ' if params.idle else ''}non-embedding parameters, Levine's fit "
        f"suggests a depth of {levine_depth(size)}; this shape has {shape.depth}."
    )
    return Note("levine_depth", text, _LEVINE)


def _nearest(shape: Shape) -> Note:
    def place(each: Shape) -> list[float]:
        return [math.log(size) for size in (each.params.non_embedding, each.depth, each.mean_width)]

    others = (item for item in PRESETS.items() if item[1] != shape)
    nearest = sorted(others, key=lambda item: math.dist(place(item[1]), place(shape)))[:2]
    names = (f"{name} ({s.depth} x {s.d_model}, {format_count(s.params.total)})" for name, s in nearest)
    return Note("nearest", f"The nearest known models are {' and '.join(names)}.", "their published configs")
