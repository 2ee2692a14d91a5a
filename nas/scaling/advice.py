"""A first answer without training: a front from a scaling law and the exact costs."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nas.errors import BadInput, NoMatch, about, unknown
from nas.pareto.dominance import undominated
from nas.pareto.where import SHAPE_FACTS, Condition, parse_conditions
from nas.scaling.family import Family, as_seen
from nas.scaling.law import Law
from nas.settings import PathLike, Serving
from nas.shape import MAX_LAYERS, PRESETS, Shape
from nas.shape.layer import check_size
from nas.shape.summary import summary
from nas.spec.schema import MAX_PARAMS
from nas.units import DTYPE_BYTES, format_count, format_quantity, parse_count, parse_fraction

TOKENS_A_PARAMETER = 20
# Shapes are offered up to this factor beyond the aspect ratios of the law's runs.
_ASPECT_SLACK = 1.5
_Fact = Callable[[Shape], float]


@dataclass(frozen=True)
class Suggestion:
    """A shape and its exact costs. `change` is its predicted loss over that of the best one, less 1."""

    shape: Shape
    change: float
    low: float
    high: float
    kv_cache: int
    flops: int
    nearest: str

    def to_row(self) -> dict[str, Any]:
        sizes = {"depth": self.shape.depth, "width": self.shape.d_model, "params": self.shape.params.total}
        change = {"loss_change": self.change, "loss_change_low": self.low, "loss_change_high": self.high}
        costs = {"kv_cache": self.kv_cache, "flops": self.flops, "nearest": self.nearest}
        return sizes | change | {"loss_source": "predicted"} | costs

    def to_dict(self) -> dict[str, Any]:
        change = {"value": self.change, "unit": "share", "low": self.low, "high": self.high}
        return {
            "depth": self.shape.depth,
            "width": self.shape.d_model,
            "params": self.shape.params.to_dict(),
            "metrics": {
                "loss_change": change | {"source": "predicted"},
                "kv_cache": {"value": self.kv_cache, "unit": "bytes", "source": "exact"},
                "flops": {"value": self.flops, "unit": "FLOPs", "source": "exact"},
            },
            "nearest": self.nearest,
            "shape": self.shape.to_dict(),
        }


@dataclass(frozen=True)
class Advice:
    """`front` starts with the least loss. `fixed` are the knobs that the law cannot rank; `spec` is TOML."""

    front: Sequence[Suggestion]
    conditions: Mapping[str, Any]
    fixed: Mapping[str, Any]
    law: Law
    warnings: Sequence[str]
    spec: str

    def to_dict(self) -> dict[str, Any]:
        """What `nas advise` prints as JSON."""
        front = [each.to_dict() for each in self.front]
        return vars(self) | {"front": front, "law": self.law.summary()}


def advise(
    budget: int | str,
    where: str | Iterable[str] | None = None,
    *,
    law: Law | PathLike | None = None,
    tokens: int | str | None = None,
    tolerance: float | str = "10%",
    vocab: int | str | None = None,
    tied: bool = False,
    head_dim: int | None = None,
    kv_ratio: int | None = None,
    ff_ratio: float | None = None,
    context: int | str = 1024,
    batch: int = 1,
    kv_dtype: str = "bfloat16",
) -> Advice:
    """The depths and widths within `budget` that no other beats on predicted loss and KV-cache size.

    Knobs that are left out are those of the law's runs. Raises NoMatch if no shape meets `where`.
    """
    law = law if isinstance(law, Law) else Law.default() if law is None else Law.load(law)
    if not {"depth", "width"} <= set(law.ranks):
        raise BadInput(
            "this law does not rank both depth and width, so it cannot advise on a shape; fit one on runs of "
            "several shapes at one size, or use the default law"
        )
    cap, share = _count("budget", budget, MAX_PARAMS), parse_fraction(tolerance)
    usual = int(np.clip(TOKENS_A_PARAMETER * cap, *law.domain.spans["tokens"][:2]))
    length = int(float(f"{usual:.3g}")) if tokens is None else _count("tokens", tokens, 10**16)
    serving = _serving(_count("context", context, 2**24), batch, kv_dtype)
    own = Family.of(law)
    asked = _family(own, vocab, tied, head_dim, kv_ratio, ff_ratio)
    facts = _facts(serving)
    conditions = _conditions(where, facts)

    aspects = law.domain.aspect[0] / _ASPECT_SLACK, law.domain.aspect[1] * _ASPECT_SLACK
    choices = [(each, list(each.sizes(cap * (1 - share), cap, aspects))) for each in asked.finer()]
    family, sizes = next((each for each in choices if head_dim or len(each[1]) > 1), choices[0])
    if not sizes:
        raise NoMatch(
            f"No shape with a vocabulary of {family.vocab:,} and a width of {aspects[0]:.3g} to "
            f"{aspects[1]:.3g} times its depth comes within {share:.0%} of {format_count(cap)} parameters. "
            "Try a smaller vocabulary, or a larger budget or tolerance."
        )
    shapes = _deepest(family, sizes, conditions, facts)

    values = np.array([as_seen(law, shape, length) for shape in shapes])
    losses = law.losses(values).value
    kept = undominated(np.column_stack([losses, [facts["kv_cache"](shape) for shape in shapes]]))
    kept.sort(key=lambda index: losses[index])
    shapes, values = [shapes[index] for index in kept], values[kept]
    changes = np.transpose(law.changes(values, values[0])).tolist()
    kv_cache, flops = facts["kv_cache"], facts["flops"]
    front = [
        Suggestion(shape, change, low, high, int(kv_cache(shape)), int(flops(shape)), _nearest(shape))
        for shape, (change, low, high) in zip(shapes, changes, strict=True)
    ]
    return Advice(
        front,
        {"budget": cap, "tokens": length, "where": list(map(str, conditions))}
        | {name: getattr(serving, name) for name in ("context", "batch", "kv_dtype")},
        vars(family),
        law,
        [*_departures(family, own, law), *_outside(law, shapes, values)],
        starting_spec(cap, share, length, conditions, family, serving, shapes),
    )


def _count(name: str, value: object, most: int) -> int:
    with about(name):
        count = parse_count(value)
    if not 0 < count <= most:
        raise BadInput(f"{name} must be from 1 to {format_count(most)}, not {value}")
    return count


def _serving(context: int, batch: int, kv_dtype: Any) -> Serving:
    check_size("batch", batch)
    if kv_dtype not in DTYPE_BYTES:
        raise unknown("KV dtype", kv_dtype, DTYPE_BYTES)
    return Serving(context=context, batch=batch, kv_dtype=kv_dtype)


def _family(
    own: Family,
    vocab: int | str | None,
    tied: bool,
    head_dim: int | None,
    kv_ratio: int | None,
    ff_ratio: float | None,
) -> Family:
    sizes = {"vocab": vocab, "head_dim": head_dim, "kv_ratio": kv_ratio}
    given: dict[str, Any] = {
        name: _count(name, each, 2**24) for name, each in sizes.items() if each is not None
    }
    if ff_ratio is not None and not 0.1 <= ff_ratio <= 64:
        raise BadInput(f"ff_ratio must be from 0.1 to 64, not {ff_ratio}")
    return replace(own, tied=tied, ff_ratio=ff_ratio or own.ff_ratio, **given)


def _facts(serving: Serving) -> dict[str, _Fact]:
    return SHAPE_FACTS | {
        "kv_cache": lambda shape: shape.kv_bytes(serving.context, serving.batch, serving.kv_dtype),
        "flops": lambda shape: shape.flops_per_token(serving.context),
    }


def _unit(condition: Condition) -> str:
    return {"kv_cache": "bytes", "flops": "FLOPs"}.get(condition.name, "")


def _conditions(where: str | Iterable[str] | None, facts: Mapping[str, _Fact]) -> list[Condition]:
    conditions = parse_conditions(where)
    for each in conditions:
        if each.name in ("loss", "latency", "prefill", "throughput"):
            raise BadInput(
                f"advice trains and times nothing, so it cannot tell {each.name}; limit kv_cache, flops or "
                f"depth here, and add {str(each)!r} to the limits of the spec that it prints"
            )
        if each.name not in facts:
            raise unknown("name", each.name, facts)
        each.threshold(_unit(each))
    return conditions


def _deepest(
    family: Family,
    sizes: Sequence[tuple[int, range]],
    conditions: Sequence[Condition],
    facts: Mapping[str, _Fact],
) -> list[Shape]:
    """For each width, the most layers that meet the conditions, so that the budget is used."""
    shapes, misses = [], []
    for width, depths in sizes:
        for depth in depths[:: math.ceil(len(depths) / 128)]:
            shape = family.shape(depth, width)
            shortfalls = [each.shortfall(facts[each.name](shape), _unit(each)) for each in conditions]
            if max(shortfalls, default=0) <= 0:
                shapes.append(shape)
                break
            misses.append((max(shortfalls), conditions[int(np.argmax(shortfalls))], shape))
    if not shapes:
        _, missed, shape = min(misses, key=lambda miss: miss[0])
        value = format_quantity(facts[missed.name](shape), _unit(missed))
        hint = "more heads to a KV head, a shorter context or " * (missed.name == "kv_cache")
        raise NoMatch(
            f"No shape that the law covers meets {missed}. The nearest is {summary(shape)}, with "
            f"{missed.name} {value}. Try {hint}a larger tolerance."
        )
    return shapes


def _nearest(shape: Shape) -> str:
    def place(each: Shape) -> list[float]:
        return [math.log(size) for size in (each.params.non_embedding, each.depth, each.mean_width)]

    name, known = min(PRESETS.items(), key=lambda item: math.dist(place(item[1]), place(shape)))
    return f"{name} ({known.depth} x {known.d_model}, {format_count(known.params.total)})"


def _departures(family: Family, own: Family, law: Law) -> Iterator[str]:
    if not law.architecture:
        yield "The law's runs seem to differ in d_ff or vocabulary, which it mistakes for depth and width."
    changed = [name for name, value in vars(own).items() if getattr(family, name) != value]
    if changed and "head_dim" in law.architecture:
        theirs = ", ".join(f"{name} {str(getattr(own, name)).lower()}" for name in changed)
        yield f"The law's runs all had {theirs}. The order assumes that it holds at your values too."


def _outside(law: Law, shapes: Sequence[Shape], values: Any) -> Iterator[str]:
    """A warning for each variable, from the best shape that has one."""
    told = set()
    for shape, warnings in zip(shapes, law.domain.warnings(values, law.ranks), strict=True):
        for warning in warnings:
            if (name := warning.split()[0]) not in told:
                told.add(name)
                yield f"For {shape.depth} x {shape.d_model}, {warning}."


# A proxy that a laptop trains in a minute or two.
_PROXY_PARAMS, _PROXY_TOKENS = 200_000, "2M"
# The law may be wrong, so the search looks this factor beyond the suggested depths.
_MARGIN = 1.5


def starting_spec(
    budget: int,
    tolerance: float,
    tokens: int,
    limits: Sequence[Condition],
    family: Family,
    serving: Serving,
    shapes: Sequence[Shape],
) -> str:
    depths = [shape.depth for shape in shapes]
    least, most = max(int(min(depths) / _MARGIN), 1), min(math.ceil(max(depths) * _MARGIN), MAX_LAYERS)
    proxy = f"params = {_toml_count(_PROXY_PARAMS)}\n" if budget > 5 * _PROXY_PARAMS else ""
    return f"""\
objectives = ["loss", "latency", "kv_cache"]
limits = {json.dumps(list(map(str, limits)))}

[budget]
params = {_toml_count(budget)}
tolerance = "{100 * tolerance:g}%"
tokens = {_toml_count(tokens)}

[model]
vocab = {family.vocab}

[space]  # d_ff is searched too, which the law cannot rank
kind = "aspect"
depth = [{least}, {most}]
head_dim = {family.head_dim}
kv_ratio = {family.kv_ratio}
tied = {json.dumps(family.tied)}

[data]
# path = "corpus/"

[proxy]  # sized for a laptop; raise it on a GPU
{proxy}tokens = "{_PROXY_TOKENS}"

[serving]
context = {serving.context}
batch = {serving.batch}
kv_dtype = "{serving.kv_dtype}"
"""


def _toml_count(count: int) -> str:
    """With a suffix, where that is exact."""
    short = format_count(count)
    return f'"{short}"' if 1000 <= count < 10**14 and parse_count(short) == count else str(count)
