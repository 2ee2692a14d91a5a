"""A shape from a few sizes, as the flags of `nas shape` give them."""

import math
from dataclasses import dataclass, field
from typing import Any

from nas.arguments import checked
from nas.errors import BadInput
from nas.shape.layer import MAX_LAYERS, MAX_SIZE, Layer, check_size
from nas.shape.patterns import patterned
from nas.shape.schedules import scheduled_widths
from nas.shape.shape import GPT2_POSITIONS, Family, Resize, Shape


@checked
@dataclass(frozen=True, kw_only=True)
class Sizing:
    """A uniform model of `depth` layers of `width`, and a schedule that moves its weights among the layers.

    Under a schedule, d_ff keeps its ratio to the width and KV heads their ratio to the heads; `heads` keeps
    the head count and `head_dim` the head size. Scheduled widths, and a d_ff that comes from a ratio,
    are rounded to `multiple`. Nothing else is ever adjusted. `window`, `global_share` and `dense_layers`
    are as in `patterned`.
    """

    depth: int
    width: int
    d_ff: int | None = None
    ff_ratio: float | None = None
    heads: int | None = None
    head_dim: int | None = None
    kv_heads: int | None = None
    experts: int = 1
    active_experts: int | None = None
    family: Family = "llama"
    vocab: int = 50257
    tied: bool = False
    positions: int = GPT2_POSITIONS
    schedule: str = "uniform"
    turn: float = 0.75
    ratio: float = 0.3
    multiple: int | None = None
    resize: Resize = "carry"
    window: int | None = field(default=None, repr=False)  # a repr may be part of a fingerprint
    global_share: float = field(default=0.25, repr=False)
    kv_rank: int | None = field(default=None, repr=False)
    shared_experts: int = field(default=0, repr=False)
    dense_layers: int = field(default=0, repr=False)

    def __post_init__(self) -> None:
        sizes = ("depth", "width", "d_ff", "heads", "head_dim", "kv_heads", "experts", "multiple", "window")
        for name in sizes:
            if getattr(self, name) is not None:
                check_size(name, getattr(self, name))
        for name in ("shared_experts", "dense_layers"):
            if check_size(name, getattr(self, name), least=0) and self.experts == 1:
                raise BadInput(f"{name} needs routed experts; set experts")
        if self.dense_layers >= self.depth:
            raise BadInput(f"dense_layers ({self.dense_layers}) leaves none of {self.depth} layers routed")
        if self.depth > MAX_LAYERS:
            raise BadInput(f"depth: a shape has at most {MAX_LAYERS:,} layers, not {self.depth:,}")
        if self.d_ff is not None and self.ff_ratio is not None:
            raise BadInput("give d_ff or ff_ratio, not both")
        if self.ff_ratio is not None and not 1 <= self.ff_ratio * self.width <= MAX_SIZE:
            raise BadInput(f"ff_ratio {self.ff_ratio} does not give a d_ff from 1 to {MAX_SIZE:,}")
        if self._ff_ratio * self.width > MAX_SIZE:
            raise BadInput(f"width {self.width:,} gives a d_ff over {MAX_SIZE:,}; lower it, or set d_ff")
        if self.schedule != "uniform" and self.heads and self.head_dim:
            raise BadInput("under a schedule either heads or head_dim follows the width; give only one")

    def uniform(self) -> Shape:
        """The model without its schedule."""
        return self._shape([self._uniform_layer()] * self.depth, "carry")

    def shape(self) -> Shape:
        """The model with its schedule."""
        if self.schedule == "uniform":
            return self.uniform()
        base = self._uniform_layer()
        group = base.attention.kv_ratio
        widths = scheduled_widths(
            self.schedule,
            self.depth,
            self.width,
            turn=self.turn,
            ratio=self.ratio,
            ff_ratio=self._ff_ratio * (self.experts + self.shared_experts),
            kv_ratio=group,
            gated=self.family == "llama",
            multiple=self.multiple or (2 * base.heads if self.heads else group * base.head_dim),
        )
        layers = []
        for number, width in enumerate(widths, 1):
            try:
                heads = self._heads(width)
                if heads % group:
                    raise BadInput(f"{heads} heads do not form groups of {group} per KV head")
                layers.append(self._layer(width, self._rounded_d_ff(width), heads, heads // group))
            except BadInput as error:
                raise BadInput(f"layer {number}: {error} (or leave multiple out)") from None
        return self._shape(layers, self.resize)

    @property
    def _ff_ratio(self) -> float:
        return self.d_ff / self.width if self.d_ff else self.ff_ratio or 4.0

    def _rounded_d_ff(self, width: int) -> int:
        step = self.multiple or 1
        return max(1, round(self._ff_ratio * width / step)) * step

    def _heads(self, width: int) -> int:
        if self.heads:
            return self.heads
        size = self.head_dim or self._default_head_dim()
        if width % size:
            raise BadInput(f"heads of size {size} do not divide width {width}; change one")
        return width // size

    def _default_head_dim(self) -> int:
        """The largest power of two up to 64 that fits every width and leaves four heads, if there is one."""
        step = math.gcd(self.width, 0 if self.schedule == "uniform" else self.multiple or 0)
        return next((size for size in (64, 32, 16, 8, 4) if step % size == 0 and 4 * size <= self.width), 2)

    def _uniform_layer(self) -> Layer:
        d_ff = self.d_ff or self._rounded_d_ff(self.width)
        return self._layer(self.width, d_ff, self._heads(self.width), self.kv_heads)

    def _layer(self, width: int, d_ff: int, heads: int, kv_heads: int | None) -> Layer:
        active = min(2, self.experts) if self.active_experts is None else self.active_experts
        more: dict[str, Any] = {"shared_d_ff": self.shared_experts * d_ff, "kv_rank": self.kv_rank}
        return Layer(width, d_ff, heads, kv_heads, self.head_dim, self.experts, active, **more)

    def _shape(self, layers: list[Layer], resize: Resize) -> Shape:
        return Shape(
            family=self.family,
            vocab=self.vocab,
            d_model=self.width,
            tied=self.tied,
            layers=patterned(layers, self.window, self.global_share, self.dense_layers),
            positions=self.positions if self.family == "gpt2" else 0,
            resize=resize,
        )
