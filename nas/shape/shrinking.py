"""How full-size candidates become small proxies. Each part of a layer scales its own sizes."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from nas.errors import BadInput
from nas.shape.layer import Layer
from nas.shape.shape import Shape
from nas.units import format_count

# Depth takes this power of the size factor, so that a conventional shape gives a conventional proxy.
DEPTH_POWER = 0.2
MAX_EMBEDDING_SHARE = 0.5
# How far d_ff over width may move to make up for the rounding of widths.
_FF_SLACK = 1.5


@dataclass(frozen=True)
class Shrinking:
    """Every candidate's non-embedding parameters are multiplied by one `factor`.

    The proxies have this `vocab` and, if they learn positions, at most this many `positions`.
    """

    factor: float
    vocab: int
    positions: int

    def __call__(self, shape: Shape) -> Shape:
        return _shrink(self, shape)

    def too_shallow_for(self, shape: Shape) -> bool:
        """Whether the proxy has lost the shape's width schedule, or all of its layers but one."""
        small = self(shape)
        varies, shows = len(set(shape.widths)) > 1, len(set(small.widths)) > 1 and small.depth > 2
        return small.depth < shape.depth and (small.depth == 1 or (varies and not shows))

    @classmethod
    def to(cls, params: int, reference: Shape, vocab: int, positions: int) -> "Shrinking":
        """The rule that shrinks the reference to about `params`. Raises BadInput if none is usable."""
        whole = cls(1.0, vocab, positions)(reference).params
        if params > 1.1 * whole.total:
            raise BadInput(
                f"{format_count(params)} is more than the target has with this tokenizer "
                f"({format_count(whole.total)}); lower it, or leave it out to train at full size"
            )
        low, high = math.log(1e-12), 0.0
        for _ in range(30):
            middle = (low + high) / 2
            size = cls(math.exp(middle), vocab, positions)(reference).params.total
            low, high = (middle, high) if size <= params else (low, middle)
        rule = cls(float(f"{math.exp(low):.4g}"), vocab, positions)
        small = rule(reference).params
        if (share := small.embedding / small.total) > MAX_EMBEDDING_SHARE:
            hint = ', or use a smaller data.tokenizer such as "bytes" or "bpe:2048"' if vocab > 256 else ""
            raise BadInput(
                f"with a vocabulary of {vocab:,}, embeddings would be {share:.0%} of a proxy of "
                f"{format_count(params)} parameters, and hide what its layers do; raise it{hint}"
            )
        return rule


@lru_cache(maxsize=4096)
def _shrink(rule: Shrinking, shape: Shape) -> Shape:
    shape = replace(shape, vocab=rule.vocab, positions=min(shape.positions, rule.positions))
    if rule.factor == 1:
        return shape
    wanted = rule.factor * shape.params.non_embedding
    depth = max(1, round(shape.depth * rule.factor**DEPTH_POWER))
    places = [index / (depth - 1) for index in range(depth)] if depth > 1 else [0.5]
    sampled = [shape.layers[round(place * (shape.depth - 1))] for place in places]
    factor = math.sqrt(wanted / _with_layers(shape, sampled, shape.d_model).params.non_embedding)

    def narrowed(stretch: float) -> Shape:
        layers = [layer.shrunk(factor, stretch) for layer in sampled]
        widths = {old.width: new.width for old, new in zip(sampled, layers, strict=True)}
        d_model = widths.get(shape.d_model, 2 * max(2, round(shape.d_model * factor / 2)))
        return _with_layers(shape, layers, d_model)

    # Size is linear in d_ff, so two points give the stretch that corrects the rounding of widths.
    plain, doubled = (narrowed(stretch).params.non_embedding for stretch in (1, 2))
    stretch = 1 + (wanted - plain) / max(doubled - plain, 1)
    return narrowed(min(max(stretch, 1 / _FF_SLACK), _FF_SLACK))


def _with_layers(shape: Shape, layers: list[Layer], d_model: int) -> Shape:
    if shape.resize == "pad":
        d_model = min(d_model, layers[0].width, layers[-1].width)
    return replace(shape, layers=tuple(layers), d_model=d_model)
