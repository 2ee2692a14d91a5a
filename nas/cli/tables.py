"""Trials and fronts, laid out for a person to read."""

import math
import shlex
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TextIO

from nas.cli.options import Format
from nas.cli.output import print_csv, print_json, print_table
from nas.errors import NoMatch
from nas.metric_names import MetricName
from nas.shape.summary import summary
from nas.units import format_count, format_quantity

if TYPE_CHECKING:
    from nas import Estimate, Search, Trial, Trials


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
        _print_front(front, front.recommended, _metrics_of_kind("derived", searches), query)
    if not front:
        raise NoMatch("\n".join(front.warnings))


def _metrics_of_kind(kind: str, searches: Sequence["Search"]) -> list[str]:
    metrics = (metric for search in searches for metric in search.summary()["metrics"].values())
    return [metric["name"] for metric in metrics if metric["kind"] == kind]


def print_trials(trials: "Trials", search: "Search") -> None:
    """Further values are shown only if the spec names them, and then in place of their objective's own."""
    spec = search.spec
    asked, steps = [*spec.objectives, *spec.track], _metrics_of_kind("step", [search])
    found = map(MetricName.parse, dict.fromkeys(name for trial in trials for name in trial.metrics))
    replaced = {MetricName.parse(name).base for name in asked}
    names = [
        str(each)
        for each in found
        if str(each) in asked or not (each.field or each.base in steps or each.base in replaced)
    ]
    rows = []
    for trial in trials:
        notes = (
            ["front"] * trial.on_front + ["baseline"] * trial.baseline + [trial.reason] * bool(trial.reason)
        )
        figures = (_figure(trial.metrics.get(name)) for name in names)
        rows.append([trial.id, trial.state, summary(trial.shape), *figures, ", ".join(map(str, notes))])
    print_table(["Trial", "State", "Shape", *names, "Notes"], rows, right=[0, *range(3, 3 + len(names))])
    print_notes(trials.warnings)


def print_trial(trial: "Trial") -> None:
    print(
        f"Trial {trial.id} of {trial.search!r}: {summary(trial.shape)}; {trial.params.total:,} parameters; "
        f"{trial.reason or trial.state}"
    )
    if not trial.stock:
        print(
            f"Widths {' '.join(map(str, trial.shape.widths))}, embedding {trial.shape.d_model}. It "
            "needs custom code."
        )
    if trial.proxy_shape is not None:
        print(f"Its proxy: {summary(trial.proxy_shape)}; {trial.proxy_shape.params.total:,} parameters")
    rows = []
    for name, each in trial.metrics.items():
        bounds = interval(each.low, each.high, each.unit) + f" ({each.interval})" * (each.low != each.high)
        ties = ", ".join(map(str, trial.ties.get(name, ())))
        rows.append(
            [
                name,
                format_quantity(each.value, each.unit),
                bounds,
                each.source,
                each.n,
                _change(trial, name),
                ties,
            ]
        )
    print()
    print_table(
        ["Metric", "Value", "90% interval", "Source", "n", "vs baseline", "Ties with"], rows, right=[1, 4]
    )
    unsure = ["Not confirmed by repeats."] * (trial.state == "complete" and not trial.confirmed)
    print_notes(unsure + [f"Borderline on {limit}." for limit in trial.borderline])
    for failure in trial.failures:
        story = failure["traceback"] or failure["error"]
        print(f"\n{failure['metric']}, seed {failure['seed']}: {story.rstrip()}")


def _print_front(front: "Trials", recommended: "Trial", derived: Sequence[str], query: Sequence[str]) -> None:
    searched = [objective["name"] for objective in front.objectives]
    names = list(dict.fromkeys([*searched, *(name for name in derived if name in recommended.metrics)]))
    others = {
        _label(each, front): each for each in (front.best_stock, front.baseline) if each and not each.rank
    }
    shown = [*front, *(each for each in others.values() if each.state == "complete")]
    rows = []
    for trial in shown:
        label = _label(trial, front)
        label = f"{'*' * (trial == recommended)}{label}" if trial.on_front else f"({label})"
        cells = (
            "\n".join(filter(None, [_figure(trial.metrics.get(name)), _change(trial, name)]))
            for name in names
        )
        rows.append(
            [label, summary(trial.shape).replace(", ", "\n", 1), *cells, ", ".join(_notes(trial, front))]
        )
    count = sum(trial.on_front for trial in front)
    print(f"Pareto front of {front.search!r}: {count} shape{'s' * (count > 1)}\n")
    sources = ({trial.metrics[name].source for trial in shown if name in trial.metrics} for name in names)
    header = [f"{name}\n{', '.join(sorted(each))}" for name, each in zip(names, sources, strict=True)]
    print_table(["Trial", "Layers x width", *header, "Notes"], rows, right=[0, *range(2, 2 + len(names))])

    print()
    kinds = {name: kind for name in names if (kind := recommended.metrics[name].interval)}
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
        f"\nRecommended: trial {_label(recommended, front)}, {summary(recommended.shape)}, "
        f"{format_count(recommended.params.total)} parameters"
    )
    if not recommended.stock:
        stock = front.best_stock
        print(
            "It needs custom code. "
            + (
                f"The best stock shape is trial {_label(stock, front)}."
                if stock
                else "No stock shape qualifies."
            )
        )
    print(
        f"To weigh the objectives your way: nas pick {shlex.join([front.search, *query])} --weights "
        f"{','.join(f'{name}=1' for name in searched)}"
    )


def _label(trial: "Trial", front: "Trials") -> str:
    return str(trial.id) if trial.search == front.search else f"{trial.search}:{trial.id}"


def _notes(trial: "Trial", front: "Trials") -> list[str]:
    notes = ["baseline"] * trial.baseline + ["custom code"] * (not trial.stock)
    notes += ["best stock"] * (trial == front.best_stock) + [f"front {trial.rank}"] * ((trial.rank or 0) > 1)
    notes += ["unconfirmed"] * (not trial.confirmed) + [f"borderline {limit}" for limit in trial.borderline]
    return notes + [f"{name} ties {' '.join(map(str, ids))}" for name, ids in trial.ties.items()]


def _figure(estimate: "Estimate | None") -> str:
    if estimate is None:
        return ""
    if estimate.low is None or estimate.high is None or not (reach := (estimate.high - estimate.low) / 2):
        return format_quantity(estimate.value, estimate.unit)
    if estimate.unit == "bytes" or not 1e-4 < abs(estimate.value) < 1e4:
        return f"{format_quantity(estimate.value, estimate.unit)} ±{reach / (abs(estimate.value) or 1):.0%}"
    digits = min(max(1 - math.floor(math.log10(reach)), 0), 5)
    return f"{estimate.value:.{digits}f} ±{reach:.{digits}f} {estimate.unit}".rstrip()


def interval(
    low: float | None, high: float | None, unit: str, show: Callable[[float, str], str] = format_quantity
) -> str:
    """The ends, if they differ. Only bytes repeat the unit, as theirs varies with the size."""
    if low is None or high is None or low == high:
        return ""
    return " to ".join(show(end, unit * (unit == "bytes")) for end in (low, high))


def _change(trial: "Trial", name: str) -> str:
    if (against := trial.against_baseline.get(name)) is None:
        return ""
    change = f"{against.change:+.3g}" if against.share is None else f"{against.share:+.1%}"
    return f"~{change}" if against.verdict == "tie" else change


def print_notes(warnings: Sequence[str], file: TextIO | None = None) -> None:
    for warning in warnings:
        print(f"Note: {warning}", file=file)
