"""What an export's card tells a training team: why this shape, how sure that is, and what it costs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nas.export.card import Card, Section
from nas.hardware.cost_model import TOKENS_PER_PARAMETER, TRAINING_CONTEXT, training_device, training_hours
from nas.hardware.devices import known_hardware
from nas.metric_names import MetricName
from nas.pareto.gap import describe_gap, format_gap, gaps_among
from nas.pareto.recommendation import format_chance
from nas.results.layout import change, described
from nas.results.schemas import Definitions
from nas.results.types import Trial, Trials
from nas.shape import Shape
from nas.spec import Spec
from nas.units import format_count, format_quantity

# The conditions that a serving team can act on, as a card words them.
_SERVING = {
    "runtime": "in {}",
    "runtime_version": "version {}",
    "quant": "{} weights",
    "kv_dtype": "a {} cache",
    "batch": "batch {:,}",
    "context": "context {:,}",
    "threads": "threads {}",
    "devices": "devices {}",
    "hardware": "on {}",
}
_COVERS = {
    "seed noise only": "covers other seeds, and not the step from a short run to the real one",
    "spread and drift": "covers repeated timings on that machine; the change from the baseline is surer",
    "spread": "covers repeated measurements",
    "prediction": "covers the prediction's error",
}


def hand_off(trial: Trial, front: Trials, spec: Spec, definitions: Definitions, notes: Sequence[str]) -> Card:
    """`notes` are about the exported files."""
    baseline = front.baseline if front.baseline and not trial.baseline else None
    parsed = {name: MetricName.parse(name) for name in trial.metrics}
    asked = {*spec.objectives, *spec.track}
    names = [
        name
        for name, parts in parsed.items()
        if name in asked or (parts.field is None and definitions[parts.base]["kind"] != "step")
    ]
    sections = [
        Section("Why this shape", list(_why(trial, front))),
        _comparison(trial, baseline, names),
        Section("How sure this is", [*_certainty(trial, names), *front.notes_for(trial)]),
        _cost(trial, baseline, spec),
    ]
    return Card(f"{trial.search}, trial {trial.id}", notes=notes, sections=sections)


def _why(trial: Trial, front: Trials) -> Iterator[str]:
    names = [objective["name"] for objective in front.objectives]
    place = "is on" if trial.on_front else "is not on"
    yield f"It {place} the search's Pareto front of {', '.join(names)}."
    if trial.why:
        yield f"It is the search's choice within its limits. {trial.why}"
    elif front.recommended:
        yield f"The search recommends trial {front.recommended.id}, {described(front.recommended)}."


def _comparison(trial: Trial, baseline: Trial | None, names: Sequence[str]) -> Section:
    def row(title: str, cells: Sequence[str], difference: str, source: str) -> list[str]:
        return [title, *cells, *([difference] if baseline else []), source]

    both = [trial, *filter(None, [baseline])]
    grown = trial.params.total / both[-1].params.total - 1
    rows = [
        row("Shape", list(map(described, both)), "", ""),
        row("Parameters", [f"{one.params.total:,}" for one in both], f"{grown:+.1%}", "exact"),
        *(
            row(
                name,
                [_with_interval(one, name) for one in both],
                _change(trial, both[-1], name),
                trial.metrics[name].source,
            )
            for name in names
        ),
    ]
    header = row("", ["This shape", "Baseline"][: len(both)], "Change", "Source")
    title = "Against the baseline" if baseline else "Measurements"
    return Section(title, ["Brackets hold 90% intervals.", *_conditions(trial, names)], [header, *rows])


def _with_interval(trial: Trial, name: str) -> str:
    if (estimate := trial.metrics.get(name)) is None:
        return ""
    if gap := gaps_among(trial.metrics).get(name):
        return format_gap(gap.value, gap.low, gap.high)
    value = format_quantity(estimate.value, estimate.unit)
    if estimate.low is None or estimate.high is None or estimate.low == estimate.high:
        return value
    unit = estimate.unit if estimate.unit == "bytes" else ""
    return f"{value} ({format_quantity(estimate.low, unit)} to {format_quantity(estimate.high, unit)})"


def _change(trial: Trial, baseline: Trial, name: str) -> str:
    against, ours, theirs = trial.against_baseline.get(name), trial.metrics[name], baseline.metrics.get(name)
    if against is None and ours.source == "exact" and theirs and theirs.value:  # it was not searched
        return f"{ours.value / theirs.value - 1:+.1%}"
    if against is None or against.low is None or against.high is None or name in gaps_among(trial.metrics):
        return change(trial, name)
    if against.share is None or not against.change or against.low == against.high:
        return change(trial, name)
    scale = against.share / against.change
    tie = ", a tie" if against.verdict == "tie" else ""
    return f"{against.share:+.1%} ({against.low * scale:+.1%} to {against.high * scale:+.1%}){tie}"


def _conditions(trial: Trial, names: Sequence[str]) -> Iterator[str]:
    for name in names:
        estimate = trial.metrics[name]
        if "tokens" in estimate.conditions:
            subject = "a proxy" if estimate.source == "proxy" else "this shape"
            yield f"{name}: of {subject}, after {format_count(estimate.conditions['tokens'])} tokens."
        elif words := _serving(estimate.conditions):
            yield f"{name}: {words}."


def _serving(conditions: Mapping[str, Any]) -> str:
    given = {"quant": conditions.get("dtype"), **conditions}
    return ", ".join(text.format(given[key]) for key, text in _SERVING.items() if given.get(key))


def _certainty(trial: Trial, names: Sequence[str]) -> Iterator[str]:
    for gap in gaps_among(trial.metrics).values():
        if not gap.exact:
            yield describe_gap(gap)
    if trial.chance is not None and 0 < trial.chance < 1 and not trial.why:
        yield f"The chance that its quality is no worse than the baseline's is {format_chance(trial.chance)}."
    if (proxy := trial.proxy_shape) is not None and any(
        trial.metrics[name].source == "proxy" for name in names
    ):
        times = float(f"{trial.params.total / proxy.params.total:.2g}")
        yield f"Proxy: {format_count(proxy.params.total)} parameters, 1/{times:,.10g} of the target."
    for name in names:
        if covers := _COVERS.get(trial.metrics[name].interval or ""):
            yield f"The interval of {name} {covers}."
    if trial.state == "complete" and not trial.confirmed:
        yield "Its figures were not confirmed by repeats."
    yield from (f"Noise leaves open whether it meets {limit}." for limit in trial.borderline)


def _cost(trial: Trial, baseline: Trial | None, spec: Spec) -> Section:
    tokens = spec.budget.tokens or TOKENS_PER_PARAMETER * trial.params.total
    context = min(spec.contexts[0], TRAINING_CONTEXT)
    named = (
        known_hardware().get((name or "").strip().lower())
        for name in (spec.run.hardware, spec.serving.hardware)
    )
    device = training_device(next(filter(None, named), None))
    price = spec.serving.price if (spec.serving.hardware or "").strip().lower() == device.name else None

    def column(shape: Shape) -> list[str]:
        hours = training_hours(shape, tokens, context, device)
        amounts = [[hours.value, hours.low, hours.high]]
        amounts += [[price * amount for amount in amounts[0]]] if price else []
        ranges = ("{} ({} to {})".format(*map(_rounded, figures)) for figures in amounts)
        return [f"{3 * shape.flops_per_token(context) * tokens:.2e}", *ranges]

    both = [trial, *filter(None, [baseline])]
    titles = [
        "Training FLOPs",
        f"Hours of one {device.name}",
        *([f"Cost at {price:g} an hour"] if price else []),
    ]
    rows = list(zip(titles, *(column(one.shape) for one in both), strict=True))
    assumed = (
        ""
        if spec.budget.tokens
        else f" ({TOKENS_PER_PARAMETER} per parameter, as the search named no length)"
    )
    length = f"For {format_count(tokens)} tokens{assumed} at a context of {context:,}, in 16 bits."
    header = ["", *["This shape", "Baseline"][: len(both)]]
    return Section(
        "The cost of the real run", [length, "The hours are predicted, not measured."], [header, *rows]
    )


def _rounded(amount: float) -> str:
    return f"{float(f'{amount:.2g}'):,.12g}"
