"""What every shape of a search must meet."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from nas.plugins.knobs import Knob
from nas.shape import Layer, Shape

Count = Literal["total", "non_embedding", "active"]


@dataclass(frozen=True, eq=False)  # hashed by identity, so that a space can cache by it
class Budget:
    """A cap on parameters, and all else that the spec tells a space.

    `model` holds the Shape fields that are never searched, and `knobs` the knobs that the spec sets.
    """

    params: int
    count: Count = "total"
    tolerance: float = 0.03
    model: Mapping[str, Any] = field(default_factory=lambda: {"family": "llama", "vocab": 256})
    stock_only: bool = False
    tensor_parallel: int = 1
    baseline: Shape | None = None
    knobs: Mapping[str, Knob] = field(default_factory=dict)

    @property
    def least(self) -> float:
        """The smallest size within the tolerance."""
        return self.params * (1 - self.tolerance)

    def shape(self, d_model: int, layers: Iterable[Layer], **fields: Any) -> Shape:
        """A shape of the search's family and vocabulary."""
        return Shape(d_model=d_model, layers=tuple(layers), **{**self.model, **fields})

    def size(self, shape: Shape) -> int:
        """The shape's parameters, counted the budget's way."""
        return int(getattr(shape.params, self.count))

    def objection(self, shape: Shape) -> str | None:
        """Why the shape may not be searched, or None if it may."""
        if not self.least <= (size := self.size(shape)) <= self.params:
            side = "above" if size > self.params else "too far below"
            return f"its {size:,} parameters are {side} the budget of {self.params:,}"
        if self.stock_only and not shape.stock:
            return "it needs custom code, and stock_only is set"
        if any(
            (layer.kv_heads % self.tensor_parallel or layer.d_ff % self.tensor_parallel)
            for layer in shape.layers
        ):
            return f"its heads, KV heads or d_ff do not divide by tensor_parallel = {self.tensor_parallel}"
        return None
