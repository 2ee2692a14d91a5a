"""`nas.advise`: a search's own space, estimator, cost model and front, with nothing measured."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import NormalDist
from typing import Any, cast

import numpy as np

from nas.advice.limits import Limits
from nas.advice.spec import Knobs, aspects, by_width, fixed_knobs, grid, name_or_path, space_table, spec_text
from nas.advice.stack import Stack
from nas.advice.types import Advice, Suggestion
from nas.advice.warnings import (
    baseline_warnings,
    knob_warnings,
    law_inputs,
    law_warnings,
    stack_warnings,
)
from nas.arguments import checked
from nas.engine.plan.space import baseline_objection, built_in_space
from nas.errors import BadInput, NoMatch, about
from nas.hardware.cost_model import TOKENS_PER_PARAMETER, CostModel
from nas.pareto.dominance import undominated
from nas.pareto.recommendation import OUTGROWN, Axis, Baseline, recommend
from nas.pareto.where import parse_conditions
from nas.plugins import Budget, Runtime
from nas.plugins.gap import gap_name
from nas.plugins.spaces import Count
from nas.scaling.estimator import LossEstimator
from nas.scaling.features import Features
from nas.scaling.law import Law
from nas.scaling.prior import Prior
from nas.scaling.published import CREDIT
from nas.settings import PathLike
from nas.shape import MAX_SIZE, PRESETS, Shape, import_shape
from nas.shape.parts.hybrid import NOT_SEARCHABLE
from nas.shape.presets import describe_preset, nearest_presets
from nas.spec import Spec, validate
from nas.spec.schema import MAX_PARAMS
from nas.units import format_count, parse_count, parse_fraction, parse_ratio

# A front is set beside at most so many known models, whose sizes are within this factor of its own.
_MOST_KNOWN, _KNOWN_WITHIN = 8, 2.6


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
    kv_dtype: str | None = None,
    experts: int | str | None = None,
    count: Count = "total",
    hardware: PathLike | None = None,
    runtime: str | None = None,
    quant: str | None = None,
    devices: int | str | None = None,
    price: float | str | None = None,
) -> Advice:
    """The shapes within `budget` that no other beats on predicted loss, latency and KV-cache size.

    The `baseline` is a preset or a config, and gives the budget, vocabulary and head size that are left out.
    Depth, width, d_ff, KV heads and experts vary, unless they are given. The arguments from `hardware` on
    are serving settings. With none of them and no baseline, latency is left out, and only depth and width
    vary. A `law` takes the published runs' place. Raises NoMatch if no shape meets `where`.
    """
    own_law = law if law is None or isinstance(law, Law) else Law.load(law)
    prior = Prior.default() if own_law is None else Prior.of(own_law, published=False)
    runs = own_law or Law.default()
    source = baseline if baseline is None or isinstance(baseline, str) else Path(baseline)
    with about("baseline"):
        loaded = None if source is None else import_shape(source)
        if (base := loaded.shape if loaded else None) and base.hybrid:
            raise BadInput(f"{NOT_SEARCHABLE}. Set it beside other shapes with `nas shape`")
    if budget is None and base is None:
        raise BadInput("give a budget (--budget 1B), or a baseline to take it from (--baseline gpt2)")
    cap = _count("budget", getattr(base.params, count) if budget is None and base else budget, MAX_PARAMS)
    with about("tolerance"):
        share = parse_fraction(tolerance)
    given = _given_knobs(tied, ff_ratio, vocab=vocab, head_dim=head_dim, kv_ratio=kv_ratio, experts=experts)
    chosen = {"hardware": hardware, "runtime": runtime, "quant": quant, "devices": devices, "price": price}
    context, batch = _count("context", context, MAX_SIZE), _count("batch", batch, MAX_SIZE)
    stack, conditions = Stack.of(context, batch, kv_dtype, chosen, base), parse_conditions(where)

    usual = Knobs.of_law(runs) if base is None else Knobs.of_shape(base)
    table: dict[str, Any] = {
        "baseline": source and name_or_path(source, PRESETS),
        "objectives": [gap_name(), *Spec().objectives[1:]],
        "limits": list(map(str, conditions)),
        "budget": {"params": cap, "count": count, "tolerance": f"{100 * share:g}%"},
        "model": {"vocab": given.get("vocab", usual.vocab)},
        "space": space_table(usual, given, cap, count, base, conditions, varied=stack.model is not None),
    }
    allowance, shapes = _space(table, stack.model, runs, "head_dim" in given, deepest=not conditions)
    middle = shapes[len(shapes) // 2]
    stack = stack.holding([middle, base or middle])
    limits = Limits(conditions, stack, base)
    length = _count("tokens", TOKENS_PER_PARAMETER * cap if tokens is None else tokens, 10**16)
    if tokens is None and stack.model is None:
        length = _usual_tokens(prior, cap, middle, context)

    estimator = LossEstimator(base or middle, length, context, prior)
    contends = base is not None and not baseline_objection(allowance, base)
    shapes = limits.meeting(shapes, base if contends else None, estimator)
    # Below the published sizes, the prior depends a little on the shape that others are compared with.
    estimator = estimator.against(base or _front(estimator, shapes, limits)[0])
    members = _front(estimator, shapes, limits)
    estimator = estimator.against(base or members[0])
    names = _known_models(cap, count, base, stack.model) if stack.model else []
    rows = _suggestions(estimator, [*members, *(PRESETS[name] for name in names)], base, limits)
    front, baseline_row = rows[: len(members)], rows[-1] if base else None
    known = [replace(row, name=name) for row, name in zip(rows[len(members) :], names, strict=False)]
    outgrown = base is not None and allowance.size(base) < OUTGROWN * cap
    choice = _recommended(front, None if outgrown else baseline_row, allowed=base in shapes)

    fixed = table["model"] | fixed_knobs(table["space"])
    stated = {"budget": cap, "count": count, "tokens": length, "where": table["limits"]}
    stated |= stack.model.conditions if stack.model else stack.table
    stated["baseline"] = None if baseline is None else str(baseline)
    warnings = [
        *(loaded.notes if loaded else ()),
        *(stack_warnings(stack.model, assumed_tokens=tokens is None) if stack.model else ()),
        *(baseline_warnings(baseline_row) if baseline_row else ()),
        *knob_warnings(fixed, prior, runs),
        *(law_warnings(runs, members, length) if own_law else estimator.range_notes()),
    ]
    unsettled = list(dict.fromkeys(knob for row in front for knob in row.gap.uncovered))

    table["budget"]["tokens"] = length
    if stack.model is None:  # the search has its own multiple, and d_ff to itself
        freed = {"multiple", "ff_ratio"} - given.keys()
        table["space"] = {name: value for name, value in table["space"].items() if name not in freed}
    if law is not None and not isinstance(law, Law):
        table["prior"] = {"law": name_or_path(law, {}), "published": False}
    spec = spec_text(
        table | {"proxy": {"plan": "auto"}, "serving": stack.table},
        [shape for shape in members if shape != base] or members,
    )
    return Advice(
        front, stated, fixed, runs, warnings, spec, baseline_row, _source(prior), *choice, unsettled, known
    )


def _given_knobs(
    tied: bool | None, ff_ratio: float | str | None, **sizes: int | str | None
) -> dict[str, Any]:
    given: dict[str, Any] = {
        name: _count(name, size, MAX_SIZE) for name, size in sizes.items() if size is not None
    }
    if ff_ratio is not None:
        given["ff_ratio"] = parse_ratio(ff_ratio, "ff_ratio")
        if not 0.1 <= given["ff_ratio"] <= 64:
            raise BadInput(f"ff_ratio must be from 0.1 to 64, not {given['ff_ratio']}")
    return given if tied is None else given | {"tied": tied}


def _space(
    table: dict[str, Any], model: CostModel | None, law: Law, fixed_heads: bool, deepest: bool
) -> tuple[Budget, list[Shape]]:
    """Unless the head size was given, the table's is halved until there are two widths to choose from."""
    vocab, (least, most), usual = table["model"]["vocab"], aspects(law), table["space"]["head_dim"]
    runtimes, found = [cast(Runtime, model.runtime)] if model else [], []
    for head_dim in [usual, *(usual >> times for times in range(1, 5) if usual % (8 << times) == 0)]:
        keys = {key: table[key] for key in ("baseline", "budget", "model")}
        spec = validate(Spec, keys | {"space": table["space"] | {"head_dim": head_dim}})
        space = built_in_space(spec, runtimes)
        if shapes := grid(space, law) if model else by_width(space, law, deepest):
            found.append((len({shape.d_model for shape in shapes}) > 1, head_dim, space.budget, shapes))
        if fixed_heads or (found and found[-1][0]):
            break
    if found:
        _, table["space"]["head_dim"], budget, shapes = max(found, key=lambda option: option[:2])
        return budget, shapes
    suited = f" suits {model.serving.runtime} and" if model else ""
    raise NoMatch(
        f"No shape with a vocabulary of {vocab:,} and a width of {least:.3g} to {most:.3g} times its depth"
        f"{suited} comes within {table['budget']['tolerance']} of {format_count(table['budget']['params'])} "
        "parameters. Try a smaller vocabulary, or a larger budget or tolerance."
    )


def _front(estimator: LossEstimator, shapes: Sequence[Shape], limits: Limits) -> list[Shape]:
    """The least loss first."""
    losses = estimator.log_prior(shapes)
    kept = undominated(np.column_stack([losses, list(map(limits.costs, shapes))]))
    return [shapes[index] for index in sorted(kept, key=lambda index: losses[index])]


def _known_models(cap: int, count: Count, baseline: Shape | None, model: CostModel) -> list[str]:
    """The presets nearest to the budget that the runtime can serve."""

    def distance(name: str) -> float:
        params = PRESETS[name].params
        like_dense = math.sqrt(params.total * params.active)  # the usual rule for a model with experts
        return min(abs(math.log(size / cap)) for size in (getattr(params, count), like_dense))

    near = (name for name in sorted(PRESETS, key=distance) if distance(name) <= math.log(_KNOWN_WITHIN))
    usable = (name for name in near if PRESETS[name] != baseline and not PRESETS[name].hybrid)
    return [name for name in usable if not model.runtime.objection(PRESETS[name])][:_MOST_KNOWN]


def _suggestions(
    estimator: LossEstimator, front: list[Shape], baseline: Shape | None, limits: Limits
) -> list[Suggestion]:
    """One for each member of the front, and a last one for the baseline."""
    shapes, suggestions = [*front, baseline] if baseline else front, []
    for shape, change, gap in zip(shapes, _changes(estimator, shapes), estimator.gaps(shapes), strict=True):
        costs = int(limits.value("kv_cache", shape)), int(limits.value("flops", shape))
        served = limits.model.predict(shape, estimator.target.tokens) if limits.model else None
        (value, low, high), nearest = change, describe_preset(nearest_presets(shape)[0])
        suggestions.append(
            Suggestion(shape, value, low, high, *costs, nearest, gap, shape == baseline, served)
        )
    return suggestions


def _recommended(
    front: list[Suggestion], baseline: Suggestion | None, allowed: bool
) -> tuple[Suggestion, str]:
    """The `baseline` is to be matched, and `allowed` if it may stay."""

    def point(row: Suggestion) -> list[float]:
        loss = 100 * row.change if baseline is None else row.gap.value
        return [float(loss), *([row.serving.latency.value] if row.serving else []), float(row.kv_cache)]

    def chance(row: int) -> float:
        return NormalDist(front[row].gap.value, max(front[row].gap.sd, 1e-9)).cdf(0)

    *timing, size = Spec().objectives[1:]
    axes = [Axis(gap_name(), is_gap=True), *map(Axis, timing if front[0].serving else []), Axis(size)]
    own_row = next((index for index, row in enumerate(front) if row.baseline), None)
    matched = Baseline(point(baseline), own_row, allowed, chance, lambda _: True) if baseline else None
    row, reason = recommend(list(map(point, front)), axes, matched)
    return front[row], reason


def _usual_tokens(prior: Prior, cap: int, typical: Shape, context: int) -> int:
    """The usual length, within those that the prior's runs cover."""
    reference = Features.of([typical], context)
    least, most = prior.law.domain.spans["tokens"][:2] if prior.law else prior.published_tokens(reference)
    return int(float(f"{np.clip(TOKENS_PER_PARAMETER * cap, least, most):.3g}"))


def _changes(estimator: LossEstimator, shapes: list[Shape]) -> list[list[float]]:
    """Each loss over the first shape's, less 1, with its interval.

    A law's file must keep giving the figures that it always gave, so those come from the law itself.
    """
    tokens = estimator.target.tokens
    if (law := estimator.prior.law) is not None:
        values = np.array([law_inputs(law, shape, tokens) for shape in shapes])
        return list(np.transpose(law.changes(values, values[0])).tolist())
    gaps = estimator.against(shapes[0]).gaps(shapes)
    return [[gap.value / 100, gap.low / 100, gap.high / 100] for gap in gaps]


def _source(prior: Prior) -> dict[str, Any]:
    if prior.law is not None:
        return {"range": prior.law.summary()["range"], "credit": prior.law.credit}
    ranges = {"params": list(prior.published.params), "tokens": list(prior.published.tokens)}
    return {"range": ranges, "credit": CREDIT}


def _count(name: str, value: object, most: int) -> int:
    with about(name):
        count = parse_count(value)
    if not 0 < count <= most:
        raise BadInput(f"{name} must be from 1 to {format_count(most)}, not {value}")
    return count
