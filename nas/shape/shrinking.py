"""The one rule by which full-size candidates become small proxies."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from nas.errors import BadInput
from nas.shape.shape import Layer, Shape
from nas.units import format_count

# Depth takes this power of the size factor, so that a conventional shape gives a conventional proxy.
DEPTH_POWER = 0.2
MOST_EMBEDDING_SHARE = 0.5
# How far d_ff over width may move to make up for the rounding of widths.
_FF_SLACK = 1.5
_LEAST_HEAD = 8


@dataclass(frozen=True)
class Shrinking:
    """Every candidate's non-embedding parameters are multiplied by one `factor`.

    The proxies have this `vocab` and, if they learn positions, at most so many `positions`.
    """

    factor: float
    vocab: int
    positions: int

    def __call__(self, shape: Shape) -> Shape:
        return _shrink(self, shape)

    def too_shallow_for(self, shape: Shape) -> bool:
        """Whether the proxy has too few layers to show the shape's schedule, or that it has depth at all."""
        small = self(shape)
        varies, shows = len(set(shape.widths)) > 1, len(set(small.widths)) > 1 and small.depth > 2
        return small.depth < shape.depth and (small.depth == 1 or (varies and not shows))

    @classmethod
    def to(cls, params: int, reference: Shape, vocab: int, positions: int) -> "Shrinking":
        """The rule that gives the reference about so many parameters. Raises BadInput if none is sound."""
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
        if (share := (small := rule(reference).params).embedding / small.total) > MOST_EMBEDDING_SHARE:
            raise BadInput(
                f"with a vocabulary of {vocab:,}, embeddings would be {share:.0%} of a proxy of "
                f"{format_count(params)} parameters, and hide what its layers do; raise it"
                + ', or use a smaller data.tokenizer such as "bytes" or "bpe:2048"'
                * (vocab > 256)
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
    kept = _with_layers(
        shape, [shape.layers[round(each * (shape.depth - 1))] for each in places], shape.d_model
    )
    narrowing = math.sqrt(wanted / kept.params.non_embedding)

    def narrowed(stretch: float) -> Shape:
        layers = [_narrow(each, narrowing, stretch) for each in kept.layers]
        widths = {old.width: new.width for old, new in zip(kept.layers, layers, strict=True)}
        return _with_layers(
            shape, layers, widths.get(shape.d_model, 2 * max(2, round(shape.d_model * narrowing / 2)))
        )

    plain, doubled = (narrowed(stretch).params.non_embedding for stretch in (1, 2))
    stretch = 1 + (wanted - plain) / max(doubled - plain, 1)
    return narrowed(min(max(stretch, 1 / _FF_SLACK), _FF_SLACK))


def _with_layers(shape: Shape, layers: list[Layer], d_model: int) -> Shape:
    if shape.resize == "pad":
        d_model = min(d_model, layers[0].width, layers[-1].width)
    return replace(shape, layers=tuple(layers), d_model=d_model)


def _narrow(layer: Layer, factor: float, stretch: float) -> Layer:
    """The heads' number and size share the factor, in whichever whole numbers come closest."""
    group, queries = layer.heads // layer.kv_heads, layer.heads * layer.head_dim
    ideal = max(layer.head_dim * factor**0.5, min(layer.head_dim, _LEAST_HEAD))
    step = 8 if ideal >= 32 else 2  # fused attention on a GPU wants multiples of 8

    def miss(option: tuple[int, int]) -> float:
        heads, size = option
        return abs(math.log(heads * size / (queries * factor))) + 0.15 * abs(math.log(size / ideal))

    sizes = range(max(step, min(layer.head_dim, 4)), math.ceil(2 * ideal) + 1, step)
    heads, size = min(
        ((group * max(1, round(queries * factor / each / group)), each) for each in sizes), key=miss
    )
    width = max(2, round(heads * size * layer.width / queries))
    d_ff = stretch * layer.d_ff * width / layer.width
    grain = 8 if d_ff >= 512 else 1
    return replace(
        layer,
        width=width,
        d_ff=grain * max(1, round(d_ff / grain)),
        heads=heads,
        kv_heads=heads // group,
        head_dim=size,
    )
