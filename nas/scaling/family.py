"""Uniform shapes that differ only in depth and width, which are all that a law can rank."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from nas.scaling.law import Law
from nas.shape import MAX_LAYERS, Layer, Shape

_MOST_WIDTHS = 48


@dataclass(frozen=True)
class Family:
    """The knobs that are held fixed."""

    vocab: int
    tied: bool
    head_dim: int
    kv_ratio: int
    ff_ratio: float

    @classmethod
    def of(cls, law: Law) -> "Family":
        """That of the law's own runs, as far as it is known; else a usual Llama's."""
        known = law.architecture
        # Attention takes 4 squared widths of a block, and SwiGLU 3 for each multiple of the width in d_ff.
        ff_ratio = known.get("ff_ratio", round(max(known.get("block", 12) - 4, 3) / 3, 2))
        widest = law.domain.spans["width"].most
        head_dim = known.get("head_dim", min(max(2 ** math.floor(math.log2(widest / 8)), 8), 64))
        vocab = round(known.get("embedding", 2 * 50_257) / 2) or 50_257
        return cls(vocab, False, int(head_dim), int(known.get("kv_ratio", 1)), ff_ratio)

    def shape(self, depth: int, width: int) -> Shape:
        heads = width // self.head_dim
        layer = Layer(width, max(round(self.ff_ratio * width / 8), 1) * 8, heads, heads // self.kv_ratio)
        return Shape(vocab=self.vocab, d_model=width, tied=self.tied, layers=(layer,) * depth)

    def sizes(self, least: float, most: int, aspects: tuple[float, float]) -> Iterator[tuple[int, range]]:
        """Each width, with the depths that keep the size and the aspect ratio in range, deepest first."""
        step = self.head_dim * self.kv_ratio
        widest = min((most * aspects[1] / (2 + 3 * self.ff_ratio)) ** (1 / 3), math.sqrt(most))
        step *= 2 ** max(math.ceil(math.log2(widest / step / _MOST_WIDTHS)), 0)
        for width in range(step, int(widest) + 1, step):
            one, two = (self.shape(depth, width).params.total for depth in (1, 2))
            first = max(1 + math.ceil((least - one) / (two - one)), math.ceil(width / aspects[1]))
            last = min(1 + (most - one) // (two - one), int(width / aspects[0]), MAX_LAYERS)
            if first <= last:
                yield width, range(last, first - 1, -1)

    def finer(self) -> Iterator["Family"]:
        """This family, then those with ever smaller heads, for budgets that need finer widths."""
        yield self
        if self.head_dim % 16 == 0:
            yield from replace(self, head_dim=self.head_dim // 2).finer()


def as_seen(law: Law, shape: Shape, tokens: int) -> list[float]:
    """The law's variables, with the embeddings of its own runs: it has not seen a vocabulary buy anything."""
    rows = law.architecture.get("embedding")
    params = shape.params.total if rows is None else shape.params.non_embedding + rows * shape.d_model
    return [shape.depth, shape.d_model, params, tokens]
