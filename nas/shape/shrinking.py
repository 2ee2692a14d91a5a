"""How full-size candidates become small proxies. Each part of a layer scales its own sizes."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby

from nas.errors import BadInput
from nas.shape.layer import Layer
from nas.shape.shape import Shape
from nas.units import format_count

# Depth takes this power of the size factor, so that a conventional shape gives a conventional proxy.
DEPTH_POWER = 0.2
# One layer cannot form an induction head, so its loss says little about a deeper model's.
MIN_DEPTH = 2
MAX_EMBEDDING_SHARE = 0.5
# How far d_ff over width may move to make up for the rounding of widths.
_FF_SLACK = 1.5
# A proxy is off size if rounding has changed its non-embedding parameters by more than this factor.
_SIZE_SLACK = 1.25
# With a window of 1, a layer would attend to no other token.
MIN_WINDOW = 2


@dataclass(frozen=True)
class Shrinking:
    """Every candidate's non-embedding parameters are multiplied by one `factor`.

    The proxies have this `vocab` and, if they learn positions, at most this many `positions`. They keep
    `min_depth` layers if the shape has that many. Some stored searches had a `min_depth` of 1.
    They have no `model_type`, since the training recipe is tuned for plain layers.
    """

    factor: float
    vocab: int
    positions: int
    min_depth: int = MIN_DEPTH

    def __call__(self, shape: Shape) -> Shape:
        shape = shape.untyped()
        return _shrink(self, shape, _patterned_layers(shape, self.factor, self.min_depth))

    def evenly(self, shape: Shape) -> Shape:
        """The proxy with layers at even steps, whatever their kinds, as some stored searches trained it."""
        return _shrink(self, shape, _even_layers(shape, self.factor, self.min_depth))

    def too_shallow_for(self, shape: Shape) -> bool:
        """Whether the proxy has lost the shape's width schedule, a kind of layer, or its relative depth."""
        small = self(shape)
        varies, shows = len(set(shape.widths)) > 1, len(set(small.widths)) > 1 and small.depth > 2
        lost_kind = {layer.kind for layer in small.layers} != {layer.kind for layer in shape.layers}
        lost_depth = needs_min_depth(shape, self.factor)
        return small.depth < shape.depth and (lost_depth or (varies and not shows) or lost_kind)

    def off_size_for(self, shape: Shape) -> bool:
        """Whether the proxy is far larger or smaller than `factor` asks."""
        ratio = self(shape).params.non_embedding / (self.factor * shape.params.non_embedding)
        return max(ratio, 1 / ratio) > _SIZE_SLACK

    @classmethod
    def to(
        cls, params: int, reference: Shape, vocab: int, positions: int, min_depth: int = MIN_DEPTH
    ) -> "Shrinking":
        """The rule that shrinks the reference to about `params`. Raises BadInput if none is usable."""
        whole = cls(1.0, vocab, positions, min_depth)(reference).params
        if params > 1.1 * whole.total:
            raise BadInput(
                f"{format_count(params)} is more than the target has with this tokenizer "
                f"({format_count(whole.total)}); lower it, or leave it out to train at full size"
            )
        low, high = math.log(1e-12), 0.0
        for _ in range(30):
            middle = (low + high) / 2
            size = cls(math.exp(middle), vocab, positions, min_depth)(reference).params.total
            low, high = (middle, high) if size <= params else (low, middle)
        rule = cls(float(f"{math.exp(low):.4g}"), vocab, positions, min_depth)
        # Rounding the factor up may reach the next width. Searches with a `min_depth` of 1 stored it so.
        if min_depth > 1 and rule(reference).params.total > 1.1 * params:
            rule = replace(rule, factor=float(f"{0.999 * rule.factor:.4g}"))
        small = rule(reference).params
        if (share := small.embedding / small.total) > MAX_EMBEDDING_SHARE:
            hint = ', or use a smaller data.tokenizer such as "bytes" or "bpe:2048"' if vocab > 256 else ""
            raise BadInput(
                f"with a vocabulary of {vocab:,}, embeddings would be {share:.0%} of a proxy of "
                f"{format_count(params)} parameters, and hide what its layers do; raise it{hint}"
            )
        return rule


def scale_windows(shape: Shape, served: int, context: int) -> Shape:
    """The shape with windows that cover as large a share of `context` as they did of `served` tokens."""

    def scaled(window: int) -> int:
        if window >= served:  # it hides no token
            return max(window, context)
        return max(min(round(window * context / served), context - 1), min(window, MIN_WINDOW))

    if not any(layer.window for layer in shape.layers):
        return shape
    layers = [replace(layer, window=layer.window and scaled(layer.window)) for layer in shape.layers]
    return replace(shape, layers=tuple(layers))


def needs_pattern(shape: Shape, factor: float) -> bool:
    """Whether layers at even steps would not give the shape's proxy.

    Stored keys depend on the answer, so it leaves out `MIN_DEPTH`, which has a revision of its own.
    """
    return _patterned_layers(shape, factor, 1) != _even_layers(shape, factor, 1)


def needs_min_depth(shape: Shape, factor: float) -> bool:
    """Whether the proxy would have fewer layers without `MIN_DEPTH`."""
    return _depth(shape, factor, 1) < _depth(shape, factor, MIN_DEPTH)


def _depth(shape: Shape, factor: float, min_depth: int) -> int:
    scaled: int = round(shape.depth * factor**DEPTH_POWER)
    return max(min(shape.depth, min_depth), scaled)


def _even_places(shape: Shape, factor: float, min_depth: int) -> list[int]:
    depth = _depth(shape, factor, min_depth)
    places = [index / (depth - 1) for index in range(depth)] if depth > 1 else [0.5]
    return [round(place * (shape.depth - 1)) for place in places]


def _even_layers(shape: Shape, factor: float, min_depth: int) -> tuple[Layer, ...]:
    return tuple(shape.layers[place] for place in _even_places(shape, factor, min_depth))


@lru_cache(maxsize=4096)
def _patterned_layers(shape: Shape, factor: float, min_depth: int) -> tuple[Layer, ...]:
    """At each even step, the nearest layer of the kind that the pattern has there."""
    kinds, places = [layer.kind for layer in shape.layers], _even_places(shape, factor, min_depth)
    if len(set(kinds)) == 1:
        return _even_layers(shape, factor, min_depth)
    layers = []
    for place, kind in zip(places, _pattern(kinds, places), strict=True):
        _, nearest = min((abs(index - place), index) for index in range(shape.depth) if kinds[index] == kind)
        layers.append(shape.layers[nearest])
    return tuple(layers)


def _pattern(kinds: Sequence[Hashable], places: Sequence[int]) -> Sequence[Hashable]:
    """The kinds of a proxy's layers: those of some consecutive layers, or of the layers at `places`.

    Consecutive layers keep a pattern that repeats, and even steps keep blocks. The best choice has the
    most kinds, and then the closest shares.
    """
    depth, totals = len(places), Counter(kinds)

    def blocks(chosen: Sequence[Hashable]) -> list[Hashable]:
        return [kind for kind, _ in groupby(chosen)]

    def error(chosen: Sequence[Hashable]) -> tuple[int, int]:
        counts = Counter(chosen)
        shares = sum(abs(counts[kind] * len(kinds) - total * depth) for kind, total in totals.items())
        return len(totals) - len(counts), shares

    choices = [kinds[start : start + depth] for start in range(len(kinds) - depth + 1)]
    even, repeats = [kinds[place] for place in places], len(blocks(kinds)) > len(totals)
    if not repeats or blocks(even) == blocks(kinds):
        choices.insert(0, even)
    return min(choices, key=error)


@lru_cache(maxsize=4096)
def _shrink(rule: Shrinking, shape: Shape, sampled: tuple[Layer, ...]) -> Shape:
    shape = replace(shape, vocab=rule.vocab, positions=min(shape.positions, rule.positions))
    if rule.factor == 1:
        return shape
    wanted = rule.factor * shape.params.non_embedding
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


def _with_layers(shape: Shape, layers: Sequence[Layer], d_model: int) -> Shape:
    if shape.resize == "pad":
        d_model = min(d_model, layers[0].width, layers[-1].width)
    return replace(shape, layers=tuple(layers), d_model=d_model)
