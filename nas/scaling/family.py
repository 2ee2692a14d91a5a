"""The shapes that advice chooses from: uniform ones that differ only in depth and width."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from nas.scaling.law import Law
from nas.shape import MAX_LAYERS, Layer, Shape

_MOST_WIDTHS = 48


@dataclass(frozen=True)
class Family:
    """The knobs that are held fixed. The shapes take their experts, norms and biases from `like`."""

    vocab: int
    tied: bool
    head_dim: int
    kv_ratio: int
    ff_ratio: float
    like: Shape | None = None

    @classmethod
    def of(cls, law: Law) -> "Family":
        """Return the family of the law's own runs, with a usual Llama's values where they are unknown."""
        known = law.architecture
        # Attention takes 4 squared widths of a block, and SwiGLU 3 for each multiple of the width in d_ff.
        ff_ratio = known.get("ff_ratio", round(max(known.get("block", 12) - 4, 3) / 3, 2))
        widest = law.domain.spans["width"].most
        head_dim = known.get("head_dim", min(max(2 ** math.floor(math.log2(widest / 8)), 8), 64))
        vocab = round(known.get("embedding", 2 * 50_257) / 2) or 50_257
        return cls(vocab, False, int(head_dim), int(known.get("kv_ratio", 1)), ff_ratio)

    @classmethod
    def around(cls, shape: Shape) -> "Family":
        """Return the family of the shape's last layer, since a routed model's first may be dense."""
        layer = shape.layers[-1]
        ff_ratio = layer.d_ff / layer.width
        return cls(shape.vocab, shape.tied, layer.head_dim, layer.attention.kv_ratio, ff_ratio, shape)

    @property
    def knobs(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "like"}

    @property
    def experts(self) -> tuple[int, int]:
        """All of a layer's experts, and those that a token goes through."""
        return (self.like.layers[-1].experts, self.like.layers[-1].active_experts) if self.like else (1, 1)

    def shape(self, depth: int, width: int) -> Shape:
        heads, d_ff = width // self.head_dim, max(round(self.ff_ratio * width / 8), 1) * 8
        layer = Layer(width, d_ff, heads, heads // self.kv_ratio, None, *self.experts)
        sizes: dict[str, Any] = {"vocab": self.vocab, "d_model": width, "layers": (layer,) * depth}
        if self.like is None:
            return Shape(**sizes, tied=self.tied)
        return replace(self.like, **sizes, tied=self.tied, resize="carry")

    def sizes(self, least: float, most: int, aspects: tuple[float, float]) -> Iterator[tuple[int, range]]:
        """Yield each width, with the depths that keep size and aspect ratio in range, deepest first."""
        step, block = self.head_dim * self.kv_ratio, 2 + 3 * self.ff_ratio * self.experts[0]
        widest = min((most * aspects[1] / block) ** (1 / 3), math.sqrt(most))
        step *= 2 ** max(math.ceil(math.log2(widest / step / _MOST_WIDTHS)), 0)
        for width in range(step, int(widest) + 1, step):
            one, two = (self.shape(depth, width).params.total for depth in (1, 2))
            first = max(1 + math.ceil((least - one) / (two - one)), math.ceil(width / aspects[1]))
            last = min(1 + (most - one) // (two - one), int(width / aspects[0]), MAX_LAYERS)
            if first <= last:
                yield width, range(last, first - 1, -1)

    def finer(self) -> Iterator["Family"]:
        """Yield this family, then those with ever smaller heads, for budgets that need finer widths."""
        yield self
        if self.head_dim % 16 == 0:
            yield from replace(self, head_dim=self.head_dim // 2).finer()
