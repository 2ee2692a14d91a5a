"""Trials and fronts, laid out for a person to read."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from nas.cli.options import Format
from nas.cli.output import print_csv, print_json, print_notes, print_table
from nas.errors import NoMatch, command_line
from nas.metric_names import MetricName
from nas.pareto.gap import (
    PERCENT,
    GapFigures,
    describe_gap,
    format_gap,
    format_percent,
    format_tokens_needed,
    gaps_among,
)
from nas.shape.summary import summary
from nas.units import format_count, format_quantity

if TYPE_CHECKING:
    from nas import Search, Trial, Trials

# The width at which a front's shapes and notes go on in another line, so that it fits a terminal.
_SHAPE_WIDTH, _NOTES_WIDTH = 20, 12


def print_front(
    front: "Trials", searches: Sequence["Search"], format: Format, query: Sequence[str] = ()
) -> None:
    """Print the front of these searches. Raises NoMatch, after printing, if it is empty.

    `query` is the flags that narrowed or joined it, which a further command must repeat.
    """
    if format is Format.json:
        print_json(front.to_dict())
    elif format is Format.csv:
        print_csv([trial.to_row() for trial in front])
        print_notes(front.warnings if front else (), sys.stderr)
    elif front.recommended is not None:
        _print_front(
            front, front.recommended, _metrics_of_kind("derived", searches), [*query, *searches[0].flags]
        )
    if not front:
        raise NoMatch("\n".join(front.warnings))


def _metrics_of_kind(kind: str, searches: Sequence["Search"]) -> list[str]:
    metrics = (metric for search in searches for metric in search.summary()["metrics"].values())
    return [metric["name"] for metric in metrics if metric["kind"] == kind]


def print_trials(trials: "Trials", search: "Search") -> None:
    """Further values are shown only if the spec names them, and then in place of their objective's own."""
    spec = search.spec
    asked, steps = [*spec.objectives, *spec.track], _metrics_of_kind("step", [search])
    hidden = {*steps, *(MetricName.parse(name).base for name in asked)}
    names = [
        name
        for name in dict.fromkeys(name for trial in trials for name in trial.metrics)
        if name in asked or (name not in hidden and MetricName.parse(name).field is None)
    ]
    rows = []
    for trial in trials:
        notes = ["front" if trial.on_front else None, "baseline" if trial.baseline else None, trial.reason]
        figures = (_figure(trial, name) for name in names)
        rows.append([trial.id, trial.state, described(trial), *figures, ", ".join(filter(None, notes))])
    print_table(["Trial", "State", "Shape", *names, "Notes"], rows, right=[0, *range(3, 3 + len(names))])
    print_notes(trials.warnings)


def described(trial: "Trial") -> str:
    """Its shape, after its name if it has one."""
    return summary(trial.shape) if trial.name is None else f"{trial.name} ({summary(trial.shape)})"


def print_gaps(trial: "Trial") -> None:
    for gap in gaps_among(trial.metrics).values():
        if not gap.exact:
            print(describe_gap(gap))


def print_trial(trial: "Trial") -> None:
    print(
        f"Trial {trial.id} of {trial.search!r}: {described(trial)}; {trial.params.total:,} parameters; "
        f"{trial.reason or trial.state}"
    )
    if not trial.stock:
        print(
            f"Widths {' '.join(map(str, trial.shape.widths))}, embedding {trial.shape.d_model}. It "
            "needs custom code."
        )
    if trial.proxy_shape is not None:
        print(f"Its proxy: {summary(trial.proxy_shape)}; {trial.proxy_shape.params.total:,} parameters")
    print_gaps(trial)
    rows = []
    for name, estimate in trial.metrics.items():
        value = format_quantity(estimate.value, estimate.unit)
        if bounds := interval(estimate.low, estimate.high, estimate.unit):
            bounds += f" ({estimate.interval})"
        ties = ", ".join(map(str, trial.ties.get(name, ())))
        rows.append([name, value, bounds, estimate.source, estimate.n, _change(trial, name), ties])
    print()
    print_table(
        ["Metric", "Value", "90% interval", "Source", "n", "vs baseline", "Ties with"], rows, right=[1, 4]
    )
    if trial.state == "complete" and not trial.confirmed:
        print_notes(["Not confirmed by repeats."])
    print_notes([f"Borderline on {limit}." for limit in trial.borderline])
    for failure in trial.failures:
        text = failure["traceback"] or failure["error"]
        print(f"\n{failure['metric']}, seed {failure['seed']}: {text.rstrip()}")


class _Column(NamedTuple):
    title: str
    cells: list[str]
    right: bool = False


def _print_front(front: "Trials", recommended: "Trial", derived: Sequence[str], query: Sequence[str]) -> None:
    searched = [objective["name"] for objective in front.objectives]
    names = list(dict.fromkeys([*searched, *(name for name in derived if name in recommended.metrics)]))
    unranked = {
        _label(trial, front): trial
        for trial in (front.best_stock, front.baseline)
        if trial and not trial.rank
    }
    shown = [*front, *(trial for trial in unranked.values() if trial.state == "complete")]
    gaps = [name for name in names if name in gaps_among(recommended.metrics)]
    shared = _shared_features(shown)
    columns = [
        _Column("Trial", [_marked_label(trial, front) for trial in shown], right=True),
        _Column("Layers x width", [_shape_cell(trial, shared) for trial in shown]),
        *(column for name in names for column in _metric_columns(name, shown, name in gaps)),
        _Column(
            "Notes", [_wrapped(_notes(trial, front, gaps), _NOTES_WIDTH if gaps else None) for trial in shown]
        ),
    ]
    count = sum(trial.on_front for trial in front)
    print(f"Pareto front of {front.search!r}: {count} {'shapes' if count > 1 else 'shape'}\n")
    print_table(
        [column.title for column in columns],
        zip(*(column.cells for column in columns), strict=True),
        right=[index for index, column in enumerate(columns) if column.right],
    )

    print()
    if shared:
        print(f"All shapes: {', '.join(shared)}.")
    for name in gaps:
        tokens = format_count(recommended.metrics[name].conditions["tokens"])
        print(
            f"{name} is the loss at full size after {tokens} tokens, in % above the baseline's, with a 90% "
            "interval.\nUnder it: the tokens needed to match the baseline. "
            "Beside it: the prior alone, and the proxies alone."
        )
    others = [name for name in names if name not in gaps]
    kinds = {name: kind for name in others if (kind := recommended.metrics[name].interval)}
    if kinds:
        print(f"± is a 90% interval ({'; '.join(f'{name}: {kind}' for name, kind in kinds.items())}).")
    if any(trial.against_baseline for trial in shown):
        print("Percentages are against the baseline, and ~ marks a tie with it.")
    if len(shown) > count:
        print("Trials in brackets are not on the front.")
    if front.reused:
        print(f"{front.reused} measurements were reused from earlier searches.")
    print_notes(front.warnings)
    print(
        f"\nRecommended: trial {_label(recommended, front)}, {described(recommended)}, "
        f"{format_count(recommended.params.total)} parameters"
    )
    print_gaps(recommended)
    if not recommended.stock and front.best_stock:
        print(f"It needs custom code. The best stock shape is trial {_label(front.best_stock, front)}.")
    elif not recommended.stock:
        print("It needs custom code. No stock shape qualifies.")
    weights = ",".join(f"{name}=1" for name in searched)
    command = command_line("pick", front.search, *query, "--weights", weights)
    print(f"To weigh the objectives your way: {command}")


def _label(trial: "Trial", front: "Trials") -> str:
    return str(trial.id) if trial.search == front.search else f"{trial.search}:{trial.id}"


def _marked_label(trial: "Trial", front: "Trials") -> str:
    label = _label(trial, front)
    if not trial.on_front:
        return f"({label})"
    return f"*{label}" if trial == front.recommended else label


def _shared_features(trials: Sequence["Trial"]) -> list[str]:
    """The parts of the shapes' summaries, after their sizes, that need be said only once."""
    first, *others = (summary(trial.shape).split(", ")[2:] for trial in trials)
    return [part for part in first if others and all(part in parts for parts in others)]


def _shape_cell(trial: "Trial", shared: Sequence[str]) -> str:
    size, *parts = (part for part in summary(trial.shape).split(", ") if part not in shared)
    return "\n".join(filter(None, [trial.name, size, _wrapped(parts, _SHAPE_WIDTH)]))


def _wrapped(parts: Sequence[str], width: int | None) -> str:
    """Joined by commas, or by line breaks where a line would pass `width`."""
    lines: list[str] = []
    for part in parts:
        if lines and (width is None or len(f"{lines[-1]}, {part}") <= width):
            lines[-1] += f", {part}"
        else:
            lines.append(part)
    return "\n".join(lines)


def _metric_columns(name: str, trials: Sequence["Trial"], is_gap: bool) -> list[_Column]:
    """A gap has a second column, for what the prior and the proxies say alone."""
    sources = {trial.metrics[name].source for trial in trials if name in trial.metrics}
    title = f"{name}\n{', '.join(sorted(sources))}"
    if not is_gap:
        lines = ([_figure(trial, name), _change(trial, name)] for trial in trials)
        return [_Column(title, ["\n".join(filter(None, cell)) for cell in lines], right=True)]
    gaps = [gaps_among(trial.metrics).get(name) for trial in trials]
    return [
        _Column(title, [_gap_cell(gap) if gap else "" for gap in gaps], right=True),
        _Column("", [_sources_cell(gap) if gap and not gap.exact else "" for gap in gaps], right=True),
    ]


def _gap_cell(gap: GapFigures) -> str:
    figure = format_gap(gap.value, gap.low, gap.high)
    if gap.exact:
        return figure
    tie = "~" if gap.ties else ""
    return f"{tie}{figure}\n{format_tokens_needed(gap.value, gap.extra_tokens)}"


def _sources_cell(gap: GapFigures) -> str:
    figures = {"prior": gap.prior, "proxy": gap.proxy}
    return "\n".join(
        f"{name} {format_percent(value)}" for name, value in figures.items() if value is not None
    )


def _notes(trial: "Trial", front: "Trials", gaps: Sequence[str]) -> list[str]:
    """The ties of a gap are left out: they are many, and its interval shows them."""
    flags = {
        "baseline": trial.baseline,
        "custom code": not trial.stock,
        "best stock": trial == front.best_stock,
        f"front {trial.rank}": (trial.rank or 0) > 1,
        "unconfirmed": not trial.confirmed,
    }
    notes = [note for note, applies in flags.items() if applies]
    notes += [f"borderline {limit}" for limit in trial.borderline]
    ties = {name: ids for name, ids in trial.ties.items() if name not in gaps}
    return notes + [f"{name} ties {' '.join(map(str, ids))}" for name, ids in ties.items()]


def _figure(trial: "Trial", name: str) -> str:
    if (estimate := trial.metrics.get(name)) is None:
        return ""
    if gap := gaps_among(trial.metrics).get(name):
        return format_gap(gap.value, gap.low, gap.high)
    if estimate.low is None or estimate.high is None or not (margin := (estimate.high - estimate.low) / 2):
        return format_quantity(estimate.value, estimate.unit)
    if estimate.unit == "bytes" or not 1e-4 < abs(estimate.value) < 1e4:
        return f"{format_quantity(estimate.value, estimate.unit)} ±{margin / (abs(estimate.value) or 1):.0%}"
    digits = min(max(1 - math.floor(math.log10(margin)), 0), 5)
    return f"{estimate.value:.{digits}f} ±{margin:.{digits}f} {estimate.unit}".rstrip()


def interval(
    low: float | None, high: float | None, unit: str, show: Callable[[float, str], str] = format_quantity
) -> str:
    """The ends, if they differ. Only bytes repeat the unit, as theirs varies with the size."""
    if low is None or high is None or low == high:
        return ""
    return " to ".join(show(end, unit if unit == "bytes" else "") for end in (low, high))


def _change(trial: "Trial", name: str) -> str:
    if (against := trial.against_baseline.get(name)) is None:
        return ""
    if against.share is not None:
        change = f"{against.share:+.1%}"
    elif name in gaps_among(trial.metrics):
        change = format_percent(against.change)
    else:
        change = f"{against.change:+.3g}{' points' if trial.metrics[name].unit == PERCENT else ''}"
    return f"~{change}" if against.verdict == "tie" else change
