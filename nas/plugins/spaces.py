"""The contract for search spaces, their Budget, and drawing distinct valid shapes from a space."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from nas.arguments import checked
from nas.errors import BadInput, about, unknown
from nas.plugins.knobs import Knob, Value, as_knob, conform
from nas.plugins.pickling import describe_failure
from nas.plugins.runtimes import Runtime
from nas.shape import Layer, Shape

Count = Literal["total", "non_embedding", "active"]

# A space with at most this many combinations of knobs is listed in full.
LISTABLE = 20_000
# A larger space counts as exhausted when this many draws in a row give no new shape.
PATIENCE = 1_500


@checked
@dataclass(frozen=True, eq=False)  # hashed by identity, so that a space can cache by it
class Budget:
    """A cap on parameters, and the other constraints that the spec gives a space.

    `model` holds the Shape fields that are never searched, and `knobs` the knobs that the spec sets.
    A shape must run in all of `runtimes`, and should have sizes that divide by their `multiples`.
    `model_type` is the baseline's class, which shapes keep if it can hold them. Without `keeps_parts`, as
    in some stored searches, built-in spaces do not start from the baseline's windows, heads and experts.
    """

    params: int
    count: Count = "total"
    tolerance: float = 0.03
    model: Mapping[str, Any] = field(default_factory=lambda: {"family": "llama", "vocab": 256})
    stock_only: bool = False
    tensor_parallel: int = 1
    baseline: Shape | None = None
    knobs: Mapping[str, Knob] = field(default_factory=dict)
    runtimes: Sequence[Runtime] = field(default=(), repr=False)  # a repr may be part of a fingerprint
    model_type: str | None = field(default=None, repr=False)
    keeps_parts: bool = field(default=True, repr=False)

    @property
    def least(self) -> float:
        """The smallest size within the tolerance."""
        return self.params * (1 - self.tolerance)

    @checked
    def shape(self, d_model: int, layers: Iterable[Layer], **fields: Any) -> Shape:
        """A shape of the search's family and vocabulary."""
        shape = Shape(d_model=d_model, layers=tuple(layers), **{**self.model, **fields})
        return shape.as_type(self.model_type) if self.model_type else shape

    @checked
    def size(self, shape: Shape) -> int:
        """The shape's parameters, counted the budget's way."""
        return int(getattr(shape.params, self.count))

    @checked
    def objection(self, shape: Shape) -> str | None:
        """Why the shape may not be searched, or None if it may."""
        if not self.least <= (size := self.size(shape)) <= self.params:
            side = "above" if size > self.params else "too far below"
            return f"its {size:,} parameters are {side} the budget of {self.params:,}"
        if reason := shape.class_objection:
            return reason
        if self.stock_only and not shape.stock:
            return "it needs custom code, and stock_only is set"
        devices = self.tensor_parallel
        if devices > 1 and not all(layer.divides_by(devices) for layer in shape.layers):
            return f"its heads, KV heads or d_ff do not divide by tensor_parallel = {self.tensor_parallel}"
        for runtime in self.runtimes:
            if reason := runtime.objection(shape):
                return f"{runtime.serving.runtime} cannot run it: {reason}"
        return None


@runtime_checkable
class Space(Protocol):
    """Turns a few knobs and a budget into shapes.

    Keys of the spec's `[space]` table that name arguments of the class are passed to it; the rest are
    knobs. A space may also have `baseline(budget)`, giving the shape to compare with, or None.
    """

    def knobs(self, budget: Budget) -> Mapping[str, Any]:
        """The default knobs: each a Range, a Choice, or a value written as in a spec."""

    def build(self, values: Mapping[str, Any], budget: Budget) -> Shape | None:
        """The shape for one value of each knob, or None if they make none."""


class Draw(NamedTuple):
    values: dict[str, Value]
    shape: Shape


def name_key(shape: Shape) -> str:
    """Where a space's fingerprint, which is stored with the search, holds the name of this shape."""
    return f"name:{shape.id}"


def resolve_knobs(space: Space, budget: Budget) -> dict[str, Knob]:
    """The knobs to search: the space's defaults, replaced by the spec's, cast to the defaults' types."""
    cast = budget
    if budget.knobs:  # the defaults may depend on these, so they are cast before the space reads them
        plain = _defaults(space, replace(budget, knobs={}))
        cast = replace(budget, knobs={**budget.knobs, **_stated(budget, plain)})
    defaults = _defaults(space, cast)
    for name in budget.knobs:
        if name not in defaults:
            raise unknown("key", f"space.{name}", (f"space.{known}" for known in defaults))
    used = {name: knob for name, knob in defaults.items() if name in budget.knobs or not knob.optional}
    return used | _stated(budget, defaults)


def _defaults(space: Space, budget: Budget) -> dict[str, Knob]:
    return {name: as_knob(knob) for name, knob in space.knobs(budget).items()}


def _stated(budget: Budget, defaults: Mapping[str, Knob]) -> dict[str, Knob]:
    """The spec's knobs that have a default, cast to its type."""
    stated = {}
    for name, default in defaults.items():
        if name in budget.knobs:
            with about(f"space.{name}"):
                stated[name] = conform(budget.knobs[name], default)
    return stated


def build_valid(space: Space, values: Mapping[str, Value], budget: Budget) -> Shape | None:
    """The space's shape for these values, if it has one that meets the budget."""
    try:
        shape = space.build(dict(values), budget)
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(f"the space failed to build {dict(values)}: {describe_failure(error)}") from error
    if shape is not None and not isinstance(shape, Shape):
        raise BadInput(f"a space's build must return a Shape or None, not {type(shape).__name__}")
    return shape if shape is not None and budget.objection(shape) is None else None


def draws(
    space: Space, budget: Budget, seed: int, patience: int = PATIENCE, in_order: bool = False
) -> Iterator[Draw]:
    """Distinct shapes that meet the budget, in a seeded random order, until the space runs out.

    With `in_order`, a space that can be listed keeps its own order.
    """
    knobs, rng = resolve_knobs(space, budget), random.Random(seed)
    options = [knob.options for knob in knobs.values() if knob.options is not None]
    listed = len(options) == len(knobs) and math.prod(map(len, options)) <= LISTABLE
    rows: Iterator[Any]
    if listed:
        grid = list(itertools.product(*options))
        rows = iter(grid if in_order else rng.sample(grid, len(grid)))
    else:
        rows = ([knob.draw(rng) for knob in knobs.values()] for _ in itertools.count())
    seen, misses = set(), 0
    for row in rows:
        values = dict(zip(knobs, row, strict=True))
        shape = build_valid(space, values, budget)
        if shape is not None and shape.id not in seen:
            seen.add(shape.id)
            misses = 0
            yield Draw(values, shape)
        elif not listed and (misses := misses + 1) >= patience:
            return


def draw_shapes(space: Space, budget: Budget, count: int, seed: int = 0) -> list[Draw]:
    """The first `count` draws, or all there are. A larger count begins with the same ones."""
    return list(itertools.islice(draws(space, budget, seed), count))
