"""Advice without training: a front from a scaling law and exact costs, and a spec to search around it."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nas.arguments import checked
from nas.errors import BadInput, NoMatch, about, unknown
from nas.pareto.dominance import undominated
from nas.pareto.where import SHAPE_FACTS, Condition, parse_conditions
from nas.scaling.form import VARIABLES
from nas.scaling.law import Law
from nas.scaling.solver import Array
from nas.settings import PathLike, Serving
from nas.shape import MAX_LAYERS, PRESETS, Layer, Shape
from nas.shape.layer import check_size
from nas.shape.summary import summary
from nas.spec.schema import MAX_PARAMS
from nas.units import DTYPE_BYTES, format_count, format_quantity, parse_count, parse_fraction, parse_ratio

TOKENS_PER_PARAMETER = 20
# Shapes are offered up to this factor beyond the aspect ratios of the law's runs.
_ASPECT_SLACK = 1.5
_MOST_WIDTHS = 48
# The spec's proxy, which a laptop trains in a minute or two.
_PROXY_PARAMS, _PROXY_TOKENS = 200_000, "2M"
# The law may be wrong, so the spec searches this factor beyond the suggested depths.
_DEPTH_SLACK = 1.5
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
        front = [suggestion.to_dict() for suggestion in self.front]
        return vars(self) | {"front": front, "law": self.law.summary()}


@dataclass(frozen=True)
class Family:
    """Uniform shapes that differ only in depth and width, which are all that a law can rank."""

    vocab: int
    tied: bool
    head_dim: int
    kv_ratio: int
    ff_ratio: float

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

    def shape(self, depth: int, width: int) -> Shape:
        heads = width // self.head_dim
        layer = Layer(width, max(round(self.ff_ratio * width / 8), 1) * 8, heads, heads // self.kv_ratio)
        return Shape(vocab=self.vocab, d_model=width, tied=self.tied, layers=(layer,) * depth)

    def sizes(self, least: float, most: int, aspects: tuple[float, float]) -> Iterator[tuple[int, range]]:
        """Yield each width, with the depths that keep size and aspect ratio in range, deepest first."""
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
        """Yield this family, then those with ever smaller heads, for budgets that need finer widths."""
        yield self
        if self.head_dim % 16 == 0:
            yield from replace(self, head_dim=self.head_dim // 2).finer()


@checked
def advise(
    budget: int | str,
    where: str | Iterable[str] | None = None,
    *,
    law: Law | PathLike | None = None,
    tokens: int | str | None = None,
    tolerance: float | str = "10%",
    vocab: int | str | None = None,
    tied: bool = False,
    head_dim: int | str | None = None,
    kv_ratio: int | str | None = None,
    ff_ratio: float | str | None = None,
    context: int | str = 1024,
    batch: int = 1,
    kv_dtype: str = "bfloat16",
) -> Advice:
    """The depths and widths within `budget` that no other beats on predicted loss and KV-cache size.

    Knobs that are left out are those of the law's runs. Raises NoMatch if no shape meets `where`.
    """
    if not isinstance(law, Law):
        law = Law.default() if law is None else Law.load(law)
    if not {"depth", "width"} <= set(law.ranks):
        raise BadInput(
            "this law does not rank both depth and width, so it cannot advise on a shape; fit one on runs of "
            "several shapes at one size, or use the default law"
        )
    cap = _count("budget", budget, MAX_PARAMS)
    with about("tolerance"):
        share = parse_fraction(tolerance)
    ff_ratio = None if ff_ratio is None else parse_ratio(ff_ratio, "ff_ratio")
    usual = int(np.clip(TOKENS_PER_PARAMETER * cap, *law.domain.spans["tokens"][:2]))
    length = int(float(f"{usual:.3g}")) if tokens is None else _count("tokens", tokens, 10**16)
    serving = _serving(_count("context", context, 2**24), batch, kv_dtype)
    own = Family.of(law)
    asked = _family(own, tied, ff_ratio, vocab=vocab, head_dim=head_dim, kv_ratio=kv_ratio)
    facts = _facts(serving)
    conditions = _conditions(where, facts)

    aspects = law.domain.aspect[0] / _ASPECT_SLACK, law.domain.aspect[1] * _ASPECT_SLACK
    grids = {finer: list(finer.sizes(cap * (1 - share), cap, aspects)) for finer in asked.finer()}
    # Unless the head size was given, halve it until there are two widths to choose from.
    family = asked if head_dim else next((finer for finer in grids if len(grids[finer]) > 1), asked)
    if not grids[family]:
        raise NoMatch(
            f"No shape with a vocabulary of {family.vocab:,} and a width of {aspects[0]:.3g} to "
            f"{aspects[1]:.3g} times its depth comes within {share:.0%} of {format_count(cap)} parameters. "
            "Try a smaller vocabulary, or a larger budget or tolerance."
        )
    shapes = _deepest(family, grids[family], conditions, facts)

    values = np.array([_law_inputs(law, shape, length) for shape in shapes])
    losses = law.losses(values).value
    kept = undominated(np.column_stack([losses, [facts["kv_cache"](shape) for shape in shapes]]))
    kept.sort(key=lambda index: losses[index])
    shapes, values = [shapes[index] for index in kept], values[kept]
    changes = np.transpose(law.changes(values, values[0])).tolist()
    kv_cache, flops = facts["kv_cache"], facts["flops"]
    front = [
        Suggestion(shape, change, low, high, int(kv_cache(shape)), int(flops(shape)), _nearest_preset(shape))
        for shape, (change, low, high) in zip(shapes, changes, strict=True)
    ]
    given = {"budget": cap, "tokens": length, "where": list(map(str, conditions))}
    given |= {name: getattr(serving, name) for name in ("context", "batch", "kv_dtype")}
    warnings = [*_family_warnings(family, own, law), *_range_warnings(law, shapes, values)]
    return Advice(front, given, vars(family), law, warnings, _starting_spec(given, share, family, shapes))


def _law_inputs(law: Law, shape: Shape, tokens: int) -> list[float]:
    """Count the embeddings as in the law's own runs, since it knows nothing of the vocabulary's effect."""
    rows = law.architecture.get("embedding")
    params = shape.params.total if rows is None else shape.params.non_embedding + rows * shape.d_model
    return [shape.depth, shape.d_model, params, tokens]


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


def _family(own: Family, tied: bool, ff_ratio: float | None, **sizes: int | str | None) -> Family:
    given: dict[str, Any] = {
        name: _count(name, size, 2**24) for name, size in sizes.items() if size is not None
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
    for condition in conditions:
        if condition.name in ("loss", "latency", "prefill", "throughput"):
            raise BadInput(
                f"advice trains and times nothing, so it cannot tell {condition.name}; limit kv_cache, flops "
                f"or depth here, and add {str(condition)!r} to the limits of the spec that it prints"
            )
        if condition.name not in facts:
            raise unknown("name", condition.name, facts)
        condition.threshold(_unit(condition))
    return conditions


def _deepest(
    family: Family, sizes: list[tuple[int, range]], conditions: list[Condition], facts: Mapping[str, _Fact]
) -> list[Shape]:
    """Return the deepest shape of each width that meets the conditions, so that the budget is used."""
    shapes, misses = [], []
    for width, depths in sizes:
        for depth in depths[:: math.ceil(len(depths) / 128)]:
            shape = family.shape(depth, width)
            shortfalls = [limit.shortfall(facts[limit.name](shape), _unit(limit)) for limit in conditions]
            if max(shortfalls, default=0) <= 0:
                shapes.append(shape)
                break
            misses.append((max(shortfalls), conditions[int(np.argmax(shortfalls))], shape))
    if not shapes:
        _, missed, shape = min(misses, key=lambda miss: miss[0])
        value = format_quantity(facts[missed.name](shape), _unit(missed))
        hint = "more heads to a KV head, a shorter context or " if missed.name == "kv_cache" else ""
        raise NoMatch(
            f"No shape that the law covers meets {missed}. The nearest is {summary(shape)}, with "
            f"{missed.name} {value}. Try {hint}a larger tolerance."
        )
    return shapes


def _nearest_preset(shape: Shape) -> str:
    def place(model: Shape) -> list[float]:
        return [math.log(size) for size in (model.params.non_embedding, model.depth, model.mean_width)]

    name, known = min(PRESETS.items(), key=lambda item: math.dist(place(item[1]), place(shape)))
    return f"{name} ({known.depth} x {known.d_model}, {format_count(known.params.total)})"


def _family_warnings(family: Family, own: Family, law: Law) -> Iterator[str]:
    if not law.architecture:
        yield "The law's runs seem to differ in d_ff or vocabulary, which it mistakes for depth and width."
    changed = [name for name, value in vars(own).items() if getattr(family, name) != value]
    if changed and "head_dim" in law.architecture:
        theirs = ", ".join(f"{name} {str(getattr(own, name)).lower()}" for name in changed)
        yield f"The law's runs all had {theirs}. The order assumes that it holds at your values too."


def _range_warnings(law: Law, shapes: Sequence[Shape], values: Array) -> Iterable[str]:
    """Return one warning for each variable, about the best shape that has one."""
    first: dict[str, str] = {}
    for shape, row in zip(shapes, values, strict=True):
        # The law counts other embeddings, and a second count for one shape would only confuse.
        recounted = format_count(row[VARIABLES.index("params")]) != format_count(shape.params.total)
        subjects = {"params": "its size with the law's own embeddings"} if recounted else {}
        (warnings,) = law.domain.warnings(row[None], law.ranks, subjects)
        for variable, warning in warnings.items():
            first.setdefault(variable, f"For {shape.depth} x {shape.d_model}, {warning}.")
    return first.values()


def _starting_spec(given: Mapping[str, Any], tolerance: float, family: Family, shapes: list[Shape]) -> str:
    depths = [shape.depth for shape in shapes]
    least = max(int(min(depths) / _DEPTH_SLACK), 1)
    most = min(math.ceil(max(depths) * _DEPTH_SLACK), MAX_LAYERS)
    proxy = f"params = {_toml_count(_PROXY_PARAMS)}\n" if given["budget"] > 5 * _PROXY_PARAMS else ""
    return f"""\
objectives = ["loss", "latency", "kv_cache"]
limits = {json.dumps(given["where"])}

[budget]
params = {_toml_count(given["budget"])}
tolerance = "{100 * tolerance:g}%"
tokens = {_toml_count(given["tokens"])}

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
context = {given["context"]}
batch = {given["batch"]}
kv_dtype = "{given["kv_dtype"]}"
"""


def _toml_count(count: int) -> str:
    """Write a count with a suffix, where that is exact."""
    short = format_count(count)
    return f'"{short}"' if 1000 <= count < 10**14 and parse_count(short) == count else str(count)
