"""`nas.advise`: a search's own space, estimator, cost model and front, with nothing measured."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from nas.advice.limits import Limits
from nas.advice.recommendation import recommend
from nas.advice.spec import Knobs, aspects, by_width, grid, name_or_path, space_table, spec_text
from nas.advice.types import Advice, Suggestion
from nas.advice.warnings import knob_warnings, law_inputs, law_warnings, range_warnings, token_range
from nas.arguments import checked
from nas.engine.plan.serving import make_cost_model
from nas.engine.plan.space import built_in_space
from nas.errors import BadInput, NoMatch, about, unknown
from nas.hardware.cost_model import TOKENS_PER_PARAMETER, CostModel
from nas.hardware.devices import TYPICAL, known_hardware
from nas.pareto.dominance import undominated
from nas.plugins import Budget, Runtime
from nas.plugins.gap import gap_name
from nas.plugins.registry import Registry
from nas.plugins.spaces import Count
from nas.scaling.estimator import LossEstimator
from nas.scaling.features import Features
from nas.scaling.law import Law
from nas.scaling.prior import Prior
from nas.settings import EXPORT_FORMATS, PathLike
from nas.shape import PRESETS, Shape, load_shape
from nas.spec import ServingSpec, Spec, validate
from nas.spec.schema import MAX_PARAMS
from nas.units import DTYPE_BYTES, format_count, parse_count, parse_fraction, parse_ratio

_ASSUMED_TOKENS = (
    f"The real run is taken to have {TOKENS_PER_PARAMETER} tokens per parameter. Longer runs favour deeper "
    "shapes, so give yours with --tokens."
)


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
    with about("baseline"):
        base = (
            None
            if baseline is None
            else load_shape(baseline if isinstance(baseline, str) else Path(baseline))
        )
    if budget is None and base is None:
        raise BadInput("give a budget (--budget 1B), or a baseline to take it from (--baseline gpt2)")
    cap = _count("budget", getattr(base.params, count) if budget is None and base else budget, MAX_PARAMS)
    with about("tolerance"):
        share = parse_fraction(tolerance)
    given = _given_knobs(tied, ff_ratio, vocab=vocab, head_dim=head_dim, kv_ratio=kv_ratio, experts=experts)
    stack = {"hardware": hardware, "runtime": runtime, "quant": quant, "devices": devices, "price": price}
    serving, model = _serving(context, batch, kv_dtype, stack, base)
    limits = Limits(where, serving, model, has_baseline=base is not None)

    usual = Knobs.of_law(runs) if base is None else Knobs.of_shape(base)
    table: dict[str, Any] = {
        "baseline": baseline and name_or_path(baseline, PRESETS),
        "objectives": [gap_name(), *Spec().objectives[1:]],
        "limits": list(map(str, limits.conditions)),
        "budget": {
            "params": cap,
            "count": count,
            "tolerance": f"{100 * share:g}%",
        },
        "model": {"vocab": given.get("vocab", usual.vocab)},
        "space": space_table(usual, given, cap, base, varied=model is not None),
        "prior": None
        if law is None or isinstance(law, Law)
        else {"law": name_or_path(law, {}), "published": False},
        "proxy": {"plan": "auto"},
        "serving": serving,
    }
    allowance, shapes = _space(table, limits, runs, fixed_heads="head_dim" in given)
    typical = base or shapes[len(shapes) // 2]
    length = _count("tokens", TOKENS_PER_PARAMETER * cap if tokens is None else tokens, 10**16)
    if tokens is None and model is None:
        length = _usual_tokens(prior, cap, typical, serving["context"])
    table["budget"]["tokens"] = length
    estimator_around = partial(LossEstimator, tokens=length, context=serving["context"], prior=prior)
    estimator = estimator_around(typical)
    if base and not replace(allowance, tolerance=1.0).objection(base):  # it may be smaller than the budget
        shapes.append(base)
    shapes = limits.meeting(shapes, estimator)
    if (
        base is None
    ):  # below the published sizes, the prior depends a little on the shape that it compares with
        estimator = estimator_around(_front(estimator, shapes, limits)[0])
    members = _front(estimator, shapes, limits)
    estimator = estimator_around(base or members[0])
    rows = _suggestions(estimator, members, base, limits)
    front, baseline_row = rows[: len(members)], rows[-1] if base else None

    fixed = table["model"] | {
        name: value
        for name, value in table["space"].items()
        if name in vars(usual) and not isinstance(value, dict | list)
    }
    conditions = {"budget": cap, "count": count, "tokens": length, "where": table["limits"]}
    conditions |= front[0].serving.conditions if front[0].serving else serving
    conditions["baseline"] = None if baseline is None else str(baseline)
    warnings = [
        *([model.note] if model else []),
        *([_ASSUMED_TOKENS] if model and tokens is None else []),
        *knob_warnings(fixed, prior, runs),
        *(law_warnings(runs, members, length) if own_law else range_warnings(estimator)),
    ]
    unsettled = list(dict.fromkeys(knob for row in front for knob in row.gap.uncovered))
    choice = recommend(front, baseline_row, allowed=base in shapes)
    if model is None:  # the search has its own multiple, and d_ff to itself
        held = {"multiple", "ff_ratio"} - given.keys()
        table["space"] = {name: value for name, value in table["space"].items() if name not in held}
    spec = spec_text({key: value for key, value in table.items() if value is not None}, members)
    return Advice(
        front, conditions, fixed, runs, warnings, spec, baseline_row, _source(prior), *choice, unsettled
    )


def _given_knobs(
    tied: bool | None, ff_ratio: float | str | None, **sizes: int | str | None
) -> dict[str, Any]:
    given: dict[str, Any] = {
        name: _count(name, size, 2**24) for name, size in sizes.items() if size is not None
    }
    if ff_ratio is not None:
        given["ff_ratio"] = parse_ratio(ff_ratio, "ff_ratio")
        if not 0.1 <= given["ff_ratio"] <= 64:
            raise BadInput(f"ff_ratio must be from 0.1 to 64, not {given['ff_ratio']}")
    return given if tied is None else given | {"tied": tied}


def _serving(
    context: int | str, batch: int, kv_dtype: str | None, stack: Mapping[str, Any], baseline: Shape | None
) -> tuple[dict[str, Any], CostModel | None]:
    """The spec's `[serving]`, and its cost model. Where no hardware is named, a usual one stands in."""
    table: dict[str, Any] = {
        "context": _count("context", context, 2**24),
        "batch": _count("batch", batch, 2**24),
    }
    stack = {key: value for key, value in stack.items() if value is not None}
    if not stack and baseline is None:
        if kv_dtype not in (None, *DTYPE_BYTES):
            raise unknown("KV dtype", kv_dtype, DTYPE_BYTES)
        return table | {"kv_dtype": kv_dtype or "bfloat16"}, None
    named, runtime, registry = stack.get("hardware"), stack.get("runtime"), Registry()
    if named is not None:
        stack["hardware"] = name_or_path(named, known_hardware()) if Path(named).suffix else named
    else:
        served = (
            name
            for name, device in known_hardware().items()
            if device.runtime == runtime and not device.is_gpu
        )
        stack["hardware"] = TYPICAL["cpu"] if runtime in EXPORT_FORMATS else next(served, TYPICAL["cuda"])
        if baseline and not (baseline.stock and baseline.family == "llama"):
            stack.setdefault("runtime", "compiled")  # which runs every shape
    stated = validate(ServingSpec, table | stack | {"kv_dtype": kv_dtype})
    model = make_cost_model(stated, registry, Path())
    if baseline and (reason := model.runtime.objection(baseline)):
        raise BadInput(f"baseline: {model.serving.runtime} cannot run it: {reason}; choose another runtime")
    if baseline and named is None and stated.devices is None and model.objection(baseline):
        stated = stated.model_copy(update={"devices": model.predict(baseline).devices_needed})
        model = make_cost_model(stated, registry, Path())
    return stated.given(), model


def _space(table: dict[str, Any], limits: Limits, law: Law, fixed_heads: bool) -> tuple[Budget, list[Shape]]:
    """Unless the head size was given, the table's is halved until there are two widths to choose from."""
    vocab, (least, most), usual = table["model"]["vocab"], aspects(law), table["space"]["head_dim"]
    model = limits.model
    runtimes, found = [cast(Runtime, model.runtime)] if model else [], []
    for head_dim in [usual, *(usual >> times for times in range(1, 5) if usual % (8 << times) == 0)]:
        keys = {key: table[key] for key in ("baseline", "budget", "model")}
        spec = validate(Spec, keys | {"space": table["space"] | {"head_dim": head_dim}})
        space = built_in_space(spec, runtimes)
        if shapes := grid(space, law) if model else by_width(space, law, deepest=not limits.conditions):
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


def _suggestions(
    estimator: LossEstimator, front: list[Shape], baseline: Shape | None, limits: Limits
) -> list[Suggestion]:
    """One for each member of the front, and a last one for the baseline."""
    shapes, suggestions = [*front, baseline] if baseline else front, []
    for shape, change, gap in zip(shapes, _changes(estimator, shapes), estimator.gaps(shapes), strict=True):
        costs = int(limits.value("kv_cache", shape)), int(limits.value("flops", shape))
        served = limits.model.predict(shape, estimator.target.tokens) if limits.model else None
        value, low, high = change
        suggestions.append(
            Suggestion(
                shape, value, low, high, *costs, _nearest_preset(shape), gap, shape == baseline, served
            )
        )
    return suggestions


def _usual_tokens(prior: Prior, cap: int, typical: Shape, context: int) -> int:
    least, most = token_range(prior, Features.of([typical], context))
    return int(float(f"{np.clip(TOKENS_PER_PARAMETER * cap, least, most):.3g}"))


def _changes(estimator: LossEstimator, shapes: list[Shape]) -> list[list[float]]:
    """Each loss over the first shape's, less 1, with its interval.

    A law's file must keep giving the figures that it always gave, so those come from the law itself.
    """
    _, tokens, context = estimator.target
    if (law := estimator.prior.law) is not None:
        values = np.array([law_inputs(law, shape, tokens) for shape in shapes])
        return list(np.transpose(law.changes(values, values[0])).tolist())
    gaps = LossEstimator(shapes[0], tokens, context, estimator.prior).gaps(shapes)
    return [[gap.value / 100, gap.low / 100, gap.high / 100] for gap in gaps]


def _source(prior: Prior) -> dict[str, Any]:
    if prior.law is not None:
        return {"range": prior.law.summary()["range"], "credit": prior.law.credit}
    ranges = {"params": list(prior.published.params), "tokens": list(prior.published.tokens)}
    return {"range": ranges, "credit": prior.credit}


def _count(name: str, value: object, most: int) -> int:
    with about(name):
        count = parse_count(value)
    if not 0 < count <= most:
        raise BadInput(f"{name} must be from 1 to {format_count(most)}, not {value}")
    return count


def _nearest_preset(shape: Shape) -> str:
    def place(model: Shape) -> list[float]:
        return [math.log(size) for size in (model.params.non_embedding, model.depth, model.mean_width)]

    name, known = min(PRESETS.items(), key=lambda item: math.dist(place(item[1]), place(shape)))
    return f"{name} ({known.depth} x {known.d_model}, {format_count(known.params.total)})"
