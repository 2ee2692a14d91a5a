"""A shape's exact costs, and notes on what published work says about it. Notes never forbid a shape."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from nas.arguments import checked
from nas.errors import about
from nas.shape.layer import MAX_LAYERS, check_size
from nas.shape.parts.hybrid import NOT_SEARCHABLE
from nas.shape.presets import PRESETS, describe_preset, nearest_presets
from nas.shape.shape import Shape
from nas.units import cache_value_bytes, dtype_bytes, format_count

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


@dataclass(frozen=True)
class Change:
    """Relative differences from another shape: -0.1 is 10% less."""

    params: float
    flops: float
    kv_cache: float


@dataclass(frozen=True)
class Explanation:
    """A shape's exact costs at a context, batch and dtypes, and notes on it."""

    shape: Shape
    conditions: dict[str, Any]
    flops_per_token: int
    kv_bytes: int
    weight_bytes: int
    against_uniform: Change | None
    notes: tuple[Note, ...]

    @property
    def state_bytes(self) -> int:
        """What a hybrid keeps beside its KV cache."""
        return self.shape.state_bytes(self.conditions["batch"], self.conditions["dtype"])

    def to_dict(self) -> dict[str, Any]:
        """What `nas shape` prints as JSON."""
        shape, params = self.shape, self.shape.params
        parts = ("embedding", "attention", "feed_forward", "norms")
        return {
            "id": shape.id,
            "shape": shape.to_dict(),
            "stock": shape.stock,
            "params": params.to_dict(),
            "params_by_part": {part: getattr(params, part) for part in parts},
            "flops_per_token": self.flops_per_token,
            "kv_values_per_token": shape.kv_values_per_token,
            "kv_bytes": self.kv_bytes,
            "state_bytes": self.state_bytes,
            "weight_bytes": self.weight_bytes,
            "aspect_ratio": shape.aspect_ratio,
            "conditions": self.conditions,
            "against_uniform": self.against_uniform and asdict(self.against_uniform),
            "notes": [asdict(note) for note in self.notes],
        }


@checked
def explain(
    shape: Shape,
    *,
    context: int = 1024,
    batch: int = 1,
    dtype: str = "bfloat16",
    kv_dtype: str | None = None,
    uniform: Shape | None = None,
) -> Explanation:
    """A shape's exact costs and notes on it, as `nas shape` prints them.

    One whose widths vary is compared with `uniform`, by default its own proportions at `d_model`.
    """
    check_size("context", context)
    check_size("batch", batch)
    kv_dtype = kv_dtype or dtype
    weight_size = dtype_bytes(dtype)
    with about("kv_dtype"):
        cache_value_bytes(kv_dtype)

    def costs(model: Shape) -> tuple[int, int, int]:
        return model.params.total, model.flops_per_token(context), model.kv_bytes(context, batch, kv_dtype)

    params, flops, kv_bytes = ours = costs(shape)
    change = None
    if len(set(shape.widths)) > 1 and (uniform := uniform or _uniform_twin(shape)):
        change = Change(*(mine / theirs - 1 for mine, theirs in zip(ours, costs(uniform), strict=True)))
    conditions = {"context": context, "batch": batch, "dtype": dtype, "kv_dtype": kv_dtype}
    weight_bytes = params * weight_size
    if shape.hybrid:  # the published work is on transformers
        notes = [
            Note(
                "hybrid",
                f"{NOT_SEARCHABLE.capitalize()}. Its state does not grow with the context.",
                "the shape",
            )
        ]
    else:
        notes = [*_conditional_notes(shape, context), _levine(shape)]
    return Explanation(shape, conditions, flops, kv_bytes, weight_bytes, change, (*notes, _nearest(shape)))


def _uniform_twin(shape: Shape) -> Shape | None:
    """Every layer at `d_model`, with the mean ratio of d_ff to width; None if its parts do not allow it."""
    if any(layer.shared_d_ff or layer.mixer for layer in shape.layers):
        return None
    width, ff_ratio = shape.d_model, sum(layer.d_ff for layer in shape.layers) / sum(shape.widths)
    same_size = len({layer.head_dim for layer in shape.layers}) == 1
    layers = []
    for layer in shape.layers:
        heads = width // layer.head_dim if same_size else layer.heads
        kv_heads, spare = divmod(heads, layer.attention.kv_ratio)
        if layer.heads * layer.head_dim != layer.width or not heads or spare or width % (2 * heads):
            return None
        d_ff = max(1, round(ff_ratio * width))
        layers.append(
            replace(layer, width=width, d_ff=d_ff, heads=heads, kv_heads=kv_heads, head_dim=width // heads)
        )
    return replace(shape, layers=tuple(layers))


def levine_depth(non_embedding: int) -> int:
    """The depth L at which d = exp(5.039 + 0.0555 L) gives the nearest size 12 L d^2."""

    def error(depth: int) -> float:
        return abs(math.log(12 * depth / non_embedding) + 2 * (5.039 + 0.0555 * depth))

    return min(range(1, MAX_LAYERS + 1), key=error)


def _conditional_notes(shape: Shape, context: int) -> Iterator[Note]:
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
    if thin := sum(layer.active_d_ff < layer.width for layer in shape.layers):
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
    names = [describe_preset(name) for name in nearest_presets(shape) if PRESETS[name] != shape][:2]
    return Note("nearest", f"The nearest known models are {' and '.join(names)}.", "their published configs")
