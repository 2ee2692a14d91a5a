"""All that can be said about a shape without building it."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from nas.errors import unknown
from nas.shape.notes import Note, notes
from nas.shape.shape import Layer, Shape, check_size
from nas.units import DTYPE_BYTES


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
            "weight_bytes": self.weight_bytes,
            "aspect_ratio": shape.aspect_ratio,
            "conditions": self.conditions,
            "against_uniform": self.against_uniform and asdict(self.against_uniform),
            "notes": [asdict(note) for note in self.notes],
        }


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
    for name in (dtype, kv_dtype):
        if name not in DTYPE_BYTES:
            raise unknown("dtype", name, DTYPE_BYTES)

    def costs(each: Shape) -> tuple[int, int, int]:
        return each.params.total, each.flops_per_token(context), each.kv_bytes(context, batch, kv_dtype)

    params, flops, kv_bytes = ours = costs(shape)
    change = None
    if len(set(shape.widths)) > 1 and (uniform := uniform or _uniform_twin(shape)):
        change = Change(*(mine / theirs - 1 for mine, theirs in zip(ours, costs(uniform), strict=True)))
    conditions = {"context": context, "batch": batch, "dtype": dtype, "kv_dtype": kv_dtype}
    weight_bytes = params * DTYPE_BYTES[dtype]
    return Explanation(shape, conditions, flops, kv_bytes, weight_bytes, change, notes(shape, context))


def _uniform_twin(shape: Shape) -> Shape | None:
    """Every layer at `d_model`, with the mean ratio of d_ff to width; None if the heads do not allow it."""
    width, ff_ratio = shape.d_model, sum(layer.d_ff for layer in shape.layers) / sum(shape.widths)
    same_size = len({layer.head_dim for layer in shape.layers}) == 1
    layers = []
    for layer in shape.layers:
        heads = width // layer.head_dim if same_size else layer.heads
        kv_heads, spare = divmod(heads * layer.kv_heads, layer.heads)
        if layer.heads * layer.head_dim != layer.width or not heads or spare or width % (2 * heads):
            return None
        d_ff = max(1, round(ff_ratio * width))
        layers.append(
            Layer(width, d_ff, heads, kv_heads, None, layer.experts, layer.active_experts, layer.window)
        )
    return replace(shape, layers=tuple(layers))
