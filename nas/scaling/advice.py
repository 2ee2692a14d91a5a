"""Advice without training: a front from the prior and exact costs, and a spec to search around it."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nas.arguments import checked
from nas.errors import BadInput, NoMatch, about, unknown
from nas.pareto.dominance import undominated
from nas.pareto.where import SHAPE_FACTS, Condition, parse_conditions
from nas.scaling.estimator import Gap, LossEstimator
from nas.scaling.family import Family
from nas.scaling.features import Features
from nas.scaling.form import VARIABLES
from nas.scaling.law import Law
from nas.scaling.prior import FAR, MIXED_RUNS, Prior
from nas.scaling.starting_spec import starting_spec
from nas.settings import PathLike, Serving
from nas.shape import PRESETS, Shape, load_shape
from nas.shape.layer import check_size
from nas.shape.summary import summary
from nas.spec.schema import MAX_PARAMS
from nas.units import DTYPE_BYTES, format_count, format_quantity, parse_count, parse_fraction, parse_ratio

TOKENS_PER_PARAMETER = 20
# Shapes are offered up to this factor beyond the aspect ratios of the runs.
_ASPECT_SLACK = 1.5
_Fact = Callable[[Shape], float]


@dataclass(frozen=True)
class Suggestion:
    """A shape and its exact costs.

    `gap` has its predicted loss in % above the baseline's, or with no baseline above the best shape's: a
    `value`, its `low` and `high`, and the share of `extra_tokens` that would close it. `change`, `low` and
    `high` are always against the best shape, and are shares.
    """

    shape: Shape
    change: float
    low: float
    high: float
    kv_cache: int
    flops: int
    nearest: str
    gap: Gap
    baseline: bool = False

    @property
    def extra_tokens(self) -> float | None:
        """The further tokens that would close the gap, in %. None if over 100 times would be needed."""
        return None if self.gap.extra_tokens is None else 100 * self.gap.extra_tokens

    def to_row(self) -> dict[str, Any]:
        sizes = {"depth": self.shape.depth, "width": self.shape.d_model, "params": self.shape.params.total}
        change = {"loss_change": self.change, "loss_change_low": self.low, "loss_change_high": self.high}
        costs = {"kv_cache": self.kv_cache, "flops": self.flops, "nearest": self.nearest}
        gap = {"loss_gap": self.gap.value, "loss_gap_low": self.gap.low, "loss_gap_high": self.gap.high}
        more = {"loss_gap.extra_tokens": self.extra_tokens, "baseline": self.baseline}
        return sizes | change | {"loss_source": "predicted"} | costs | gap | more

    def to_dict(self) -> dict[str, Any]:
        predicted: dict[str, dict[str, Any]] = {
            "loss_change": {"value": self.change, "unit": "share", "low": self.low, "high": self.high},
            "loss_gap": {"value": self.gap.value, "unit": "%", "low": self.gap.low, "high": self.gap.high},
        }
        if self.extra_tokens is not None:
            predicted["loss_gap.extra_tokens"] = {"value": self.extra_tokens, "unit": "%"}
        return {
            "depth": self.shape.depth,
            "width": self.shape.d_model,
            "params": self.shape.params.to_dict(),
            "metrics": {
                **{name: metric | {"source": "predicted"} for name, metric in predicted.items()},
                "kv_cache": {"value": self.kv_cache, "unit": "bytes", "source": "exact"},
                "flops": {"value": self.flops, "unit": "FLOPs", "source": "exact"},
            },
            "nearest": self.nearest,
            "baseline": self.baseline,
            "shape": self.shape.to_dict(),
        }


@dataclass(frozen=True)
class Advice:
    """`front` starts with the least loss, `fixed` are the knobs that its shapes share, and `spec` is TOML.

    `prior` has the `range` of the runs behind the predictions, and their `credit`. `law` is the user's own,
    or else `Law.default()`, which is fitted on the same published runs as the prior.
    """

    front: Sequence[Suggestion]
    conditions: Mapping[str, Any]
    fixed: Mapping[str, Any]
    law: Law
    warnings: Sequence[str]
    spec: str
    baseline: Suggestion | None
    prior: Mapping[str, Any]

    @property
    def rows(self) -> list[Suggestion]:
        """The front and the baseline, the least loss first."""
        others = [suggestion for suggestion in self.front if not suggestion.baseline]
        return sorted([*filter(None, [self.baseline]), *others], key=lambda row: row.gap.value)

    def to_dict(self) -> dict[str, Any]:
        """What `nas advise` prints as JSON."""
        front = [suggestion.to_dict() for suggestion in self.front]
        baseline = self.baseline and self.baseline.to_dict()
        return vars(self) | {"front": front, "baseline": baseline, "law": self.law.summary()}


@checked
def advise(
    budget: int | str | None = None,
    where: str | Iterable[str] | None = None,
    *,
    baseline: PathLike | None = None,
    law: Law | PathLike | None = None,
    tokens: int | str | None = None,
    tolerance: float | str = "10%",
    vocab: int | str | None = None,
    tied: bool | None = None,
    head_dim: int | str | None = None,
    kv_ratio: int | str | None = None,
    ff_ratio: float | str | None = None,
    context: int | str = 1024,
    batch: int = 1,
    kv_dtype: str = "bfloat16",
) -> Advice:
    """The depths and widths within `budget` that no other beats on predicted loss and KV-cache size.

    The `baseline` is a preset or a config. The budget and the knobs that are left out are its own, and with
    no baseline the knobs are those of the prior's runs. A `law` takes the published runs' place. Raises
    NoMatch if no shape meets `where`.
    """
    law_file = None if law is None or isinstance(law, Law) else Path(law)
    own_law = law if law is None or isinstance(law, Law) else Law.load(law)
    prior = Prior.default() if own_law is None else Prior.of(own_law, published=False)
    law = own_law or Law.default()
    with about("baseline"):
        base = (
            None
            if baseline is None
            else load_shape(baseline if isinstance(baseline, str) else Path(baseline))
        )
    if budget is None and base is None:
        raise BadInput("give a budget (--budget 1B), or a baseline to take it from (--baseline gpt2)")
    cap = _count("budget", base.params.total if budget is None and base else budget, MAX_PARAMS)
    with about("tolerance"):
        share = parse_fraction(tolerance)
    ff_ratio = None if ff_ratio is None else parse_ratio(ff_ratio, "ff_ratio")
    length = None if tokens is None else _count("tokens", tokens, 10**16)
    serving = _serving(_count("context", context, 2**24), batch, kv_dtype)
    usual = Family.of(law) if base is None else Family.around(base)
    asked = _family(usual, tied, ff_ratio, vocab=vocab, head_dim=head_dim, kv_ratio=kv_ratio)
    facts = _facts(serving)
    conditions = _conditions(where, facts)

    family, sizes = _grid(asked, law, cap, share, fixed_heads=head_dim is not None)
    shapes = _deepest(family, sizes, conditions, facts)
    typical = base or shapes[len(shapes) // 2]
    length = length or _usual_tokens(prior, cap, typical, serving.context)
    estimator_around = partial(LossEstimator, tokens=length, context=serving.context, prior=prior)
    # Below the published sizes the prior depends a little on the shape that others are compared with.
    reference = base or _undominated(estimator_around(typical), shapes, facts)[0]
    shapes = _undominated(estimator_around(reference), shapes, facts)
    estimator = estimator_around(base or shapes[0])
    rows = _suggestions(estimator, shapes, base, facts)
    front = rows[: len(shapes)]

    given: dict[str, Any] = {"budget": cap, "tokens": length, "where": list(map(str, conditions))}
    given |= {name: getattr(serving, name) for name in ("context", "batch", "kv_dtype")}
    given["baseline"] = None if baseline is None else str(baseline)
    warnings = [
        *_family_warnings(family, prior, law),
        *(_law_warnings(law, shapes, length) if own_law else _range_warnings(estimator)),
        *(_uncovered_warnings(front) if base else ()),
    ]
    spec = starting_spec(given, share, family, shapes, law_file)
    return Advice(front, given, family.knobs, law, warnings, spec, rows[-1] if base else None, _source(prior))


def _grid(
    asked: Family, law: Law, cap: int, tolerance: float, fixed_heads: bool
) -> tuple[Family, list[tuple[int, range]]]:
    """Unless the head size was given, it is halved until there are two widths to choose from."""
    aspects = law.domain.aspect[0] / _ASPECT_SLACK, law.domain.aspect[1] * _ASPECT_SLACK
    grids = {finer: list(finer.sizes(cap * (1 - tolerance), cap, aspects)) for finer in asked.finer()}
    family = asked if fixed_heads else next((finer for finer in grids if len(grids[finer]) > 1), asked)
    if not grids[family]:
        raise NoMatch(
            f"No shape with a vocabulary of {family.vocab:,} and a width of {aspects[0]:.3g} to "
            f"{aspects[1]:.3g} times its depth comes within {tolerance:.0%} of {format_count(cap)} "
            "parameters. Try a smaller vocabulary, or a larger budget or tolerance."
        )
    return family, grids[family]


def _token_range(prior: Prior, reference: Features) -> tuple[float, float]:
    """The lengths that the prior's runs cover. They are shorter for a model below the published sizes."""
    if prior.law is not None:
        return prior.law.domain.spans["tokens"][:2]
    least, most = prior.published.tokens
    shortest = math.exp(prior.beyond(0, reference)[1])  # how far a run of one token is below them
    return shortest, shortest * most / least


def _usual_tokens(prior: Prior, cap: int, typical: Shape, context: int) -> int:
    least, most = _token_range(prior, Features.of([typical], context))
    return int(float(f"{np.clip(TOKENS_PER_PARAMETER * cap, least, most):.3g}"))


def _undominated(estimator: LossEstimator, shapes: list[Shape], facts: Mapping[str, _Fact]) -> list[Shape]:
    losses = estimator.log_prior(shapes)
    kept = undominated(np.column_stack([losses, [facts["kv_cache"](shape) for shape in shapes]]))
    return [shapes[index] for index in sorted(kept, key=lambda index: losses[index])]


def _suggestions(
    estimator: LossEstimator, front: list[Shape], baseline: Shape | None, facts: Mapping[str, _Fact]
) -> list[Suggestion]:
    """One for each member of the front, and a last one for the baseline."""
    shapes = [*front, baseline] if baseline else front
    figures = zip(shapes, _changes(estimator, shapes), estimator.gaps(shapes), strict=True)
    suggestions = []
    for shape, (change, low, high), gap in figures:
        costs = int(facts["kv_cache"](shape)), int(facts["flops"](shape))
        nearest = _nearest_preset(shape)
        suggestions.append(Suggestion(shape, change, low, high, *costs, nearest, gap, shape == baseline))
    return suggestions


def _changes(estimator: LossEstimator, shapes: list[Shape]) -> list[list[float]]:
    """Each loss over the first shape's, less 1, with its interval.

    A law's file must keep giving the figures that it always gave, so those come from the law itself.
    """
    _, tokens, context = estimator.target
    if (law := estimator.prior.law) is not None:
        values = np.array([_law_inputs(law, shape, tokens) for shape in shapes])
        return list(np.transpose(law.changes(values, values[0])).tolist())
    gaps = LossEstimator(shapes[0], tokens, context, estimator.prior).gaps(shapes)
    return [[gap.value / 100, gap.low / 100, gap.high / 100] for gap in gaps]


def _source(prior: Prior) -> dict[str, Any]:
    if prior.law is not None:
        return {"range": prior.law.summary()["range"], "credit": prior.law.credit}
    ranges = {"params": list(prior.published.params), "tokens": list(prior.published.tokens)}
    return {"range": ranges, "credit": prior.credit}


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


def _family(usual: Family, tied: bool | None, ff_ratio: float | None, **sizes: int | str | None) -> Family:
    given: dict[str, Any] = {
        name: _count(name, size, 2**24) for name, size in sizes.items() if size is not None
    }
    if ff_ratio is not None and not 0.1 <= ff_ratio <= 64:
        raise BadInput(f"ff_ratio must be from 0.1 to 64, not {ff_ratio}")
    tied = usual.tied if tied is None else tied
    return replace(usual, tied=tied, ff_ratio=ff_ratio or usual.ff_ratio, **given)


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
        if condition.name == "loss_gap":
            raise BadInput(
                f"advice lists the whole front, with each loss_gap; add {str(condition)!r} to the limits of "
                "the spec that it prints"
            )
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
            f"No shape that the prior covers meets {missed}. The nearest is {summary(shape)}, with "
            f"{missed.name} {value}. Try {hint}a larger tolerance."
        )
    return shapes


def _nearest_preset(shape: Shape) -> str:
    def place(model: Shape) -> list[float]:
        return [math.log(size) for size in (model.params.non_embedding, model.depth, model.mean_width)]

    name, known = min(PRESETS.items(), key=lambda item: math.dist(place(item[1]), place(shape)))
    return f"{name} ({known.depth} x {known.d_model}, {format_count(known.params.total)})"


def _family_warnings(family: Family, prior: Prior, law: Law) -> Iterator[str]:
    if not law.architecture:
        yield MIXED_RUNS
    theirs = Family.of(law).knobs
    del theirs["ff_ratio"]  # the prior ranks it
    changed = [f"{name} {json.dumps(value)}" for name, value in theirs.items() if family.knobs[name] != value]
    if changed and "head_dim" in law.architecture:
        runs = "The published runs" if prior.law is None else "The law's runs"
        yield f"{runs} all had {', '.join(changed)}. Their order is assumed to hold at your values too."


def _uncovered_warnings(front: Sequence[Suggestion]) -> Iterator[str]:
    if knobs := dict.fromkeys(knob for suggestion in front for knob in suggestion.gap.uncovered):
        yield (
            f"These shapes differ from the baseline in {' and '.join(knobs)}, which no published runs "
            "cover, so the intervals are wider."
        )


def _range_warnings(estimator: LossEstimator) -> Iterator[str]:
    (shape, tokens, context), prior = estimator.target, estimator.prior
    reference = Features.of([shape], context)
    by_size, by_tokens = prior.beyond(math.log(tokens), reference)
    if by_size > math.log(FAR):
        least, most = map(format_count, prior.published.params)
        yield (
            f"A model of {format_count(shape.params.total)} parameters is far outside the runs ({least} to "
            f"{most}), so the intervals are wider."
        )
    if by_tokens > math.log(FAR):
        least, most = map(format_count, _token_range(prior, reference))
        yield (
            f"A run of {format_count(tokens)} tokens is far outside the runs ({least} to {most} at this "
            "size), so the intervals are wider."
        )


def _law_warnings(law: Law, shapes: Sequence[Shape], tokens: int) -> Iterable[str]:
    """Return one warning for each variable, about the best shape that has one."""
    first: dict[str, str] = {}
    for shape in shapes:
        row = np.array(_law_inputs(law, shape, tokens))
        # The law counts other embeddings, and a second count for one shape would only confuse.
        recounted = format_count(row[VARIABLES.index("params")]) != format_count(shape.params.total)
        subjects = {"params": "its size with the law's own embeddings"} if recounted else {}
        (warnings,) = law.domain.warnings(row[None], law.ranks, subjects)
        for variable, warning in warnings.items():
            first.setdefault(variable, f"For {shape.depth} x {shape.d_model}, {warning}.")
    return first.values()
