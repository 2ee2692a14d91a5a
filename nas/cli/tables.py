"""Trials and fronts, laid out for a person to read."""

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from nas.cli.options import Format
from nas.cli.output import print_csv, print_json, print_notes, print_table
from nas.errors import NoMatch, command_line
from nas.metric_names import MetricName
from nas.pareto.gap import describe_gap, gaps_among
from nas.results.layout import FrontTable, change, described, figure
from nas.shape.summary import summary
from nas.units import format_quantity

if TYPE_CHECKING:
    from nas import Search, Trial, Trials


def print_front(front: "Trials", search: "Search", format: Format, query: Sequence[str] = ()) -> None:
    """Print a search's front. Raises NoMatch, after printing, if it is empty.

    `query` is the flags that narrowed or joined it, which a further command must repeat.
    """
    if format is Format.json:
        print_json(front.to_dict())
    elif format is Format.csv:
        print_csv([trial.to_row() for trial in front])
        print_notes(front.warnings if front else (), sys.stderr)
    elif front.recommended is not None:
        _print_front(front, front.recommended, query, search.flags)
    if not front:
        raise NoMatch("\n".join(filter(None, [*front.warnings, front.reason])))


def print_trials(trials: "Trials", search: "Search") -> None:
    """Further values are shown only if the spec names them, and then in place of their objective's own."""
    spec, metrics = search.spec, search.summary()["metrics"].values()
    asked = [*spec.objectives, *spec.track]
    steps = (metric["name"] for metric in metrics if metric["kind"] == "step")
    hidden = {*steps, *(MetricName.parse(name).base for name in asked)}
    names = [
        name
        for name in dict.fromkeys(name for trial in trials for name in trial.metrics)
        if name in asked or (name not in hidden and MetricName.parse(name).field is None)
    ]
    rows = []
    for trial in trials:
        notes = ["front" if trial.on_front else None, "baseline" if trial.baseline else None, trial.reason]
        figures = (figure(trial, name) for name in names)
        rows.append([trial.id, trial.state, described(trial), *figures, ", ".join(filter(None, notes))])
    print_table(["Trial", "State", "Shape", *names, "Notes"], rows, right=[0, *range(3, 3 + len(names))])
    print_notes(trials.warnings)


def print_gaps(trial: "Trial") -> None:
    for gap in gaps_among(trial.metrics).values():
        if not gap.exact:
            print(describe_gap(gap))


def print_trial(trial: "Trial") -> None:
    print(
        f"Trial {trial.id} of {trial.search!r}: {described(trial)}; {trial.params.total:,} parameters; "
        f"{trial.reason or trial.state}"
    )
    if trial.why:
        print(trial.why)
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
        rows.append([name, value, bounds, estimate.source, estimate.n, change(trial, name), ties])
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


def _print_front(front: "Trials", recommended: "Trial", query: Sequence[str], flags: Sequence[str]) -> None:
    table, count = FrontTable(front), sum(trial.on_front for trial in front)
    columns = table.columns
    print(f"Pareto front of {front.search!r}: {count} {'shapes' if count > 1 else 'shape'}\n")
    print_table(
        [column.title for column in columns],
        zip(*(column.cells for column in columns), strict=True),
        right=[index for index, column in enumerate(columns) if column.right],
    )
    print("", *table.legend, sep="\n")
    print_notes(front.notes)
    if more := len(front.warnings) - len(front.notes):
        lesser = "1 lesser note" if more == 1 else f"{more} lesser notes"
        print(f"To read {lesser}: {command_line('trials', front.search, *flags)}")
    print("", *table.verdict, sep="\n")
    print_gaps(recommended)
    weights = ",".join(f"{objective['name']}=1" for objective in front.objectives)
    command = command_line("pick", front.search, *query, *flags, "--weights", weights)
    print(f"To weigh the objectives your way: {command}")
    if (new := table.alternative if recommended.baseline else recommended) is not None:
        export = command_line("export", new.search, "--trial", str(new.id), "--to", "model", *flags)
        print(f"To hand {'the alternative' if recommended.baseline else 'it'} to your trainer: {export}")


def interval(
    low: float | None, high: float | None, unit: str, show: Callable[[float, str], str] = format_quantity
) -> str:
    """The ends, if they differ. Only bytes repeat the unit, as theirs varies with the size."""
    if low is None or high is None or low == high:
        return ""
    return " to ".join(show(end, unit if unit == "bytes" else "") for end in (low, high))
