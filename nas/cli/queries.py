"""Commands that read, compare or remove stored searches."""

import sys
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

import nas
from nas.cli.options import Against, Db, Format, FormatOption, Joint, Name, Server, TrialId, Where
from nas.cli.output import print_csv, print_data, print_json, print_notes, print_table
from nas.cli.savings import print_savings
from nas.cli.tables import interval, print_front, print_gaps, print_trial, print_trials
from nas.results.layout import described
from nas.units import format_quantity

_MOST_CHANGES = 8


def list_searches(db: Db = None, server: Server = None, format: FormatOption = Format.table) -> None:
    """List the stored searches."""
    from nas.client.api import connect
    from nas.client.search import summaries_of

    summaries = summaries_of(connect(db, server))
    if format is not Format.table:
        print_data(format, {"searches": summaries, "next": None}, map(_row, summaries))
    elif not summaries:
        print("No searches yet; `nas search` runs one.", file=sys.stderr)
    else:
        rows = [
            (summary["name"], summary["state"], _counts(summary), len(summary["front"]), summary["created"])
            for summary in summaries
        ]
        print_table(["Name", "State", "Trials", "Front", "Created"], rows, right=[3])


def show(
    name: Name,
    trial: Annotated[
        int | None, typer.Option(metavar="ID", help="Show one trial, with its raw measurements in JSON.")
    ] = None,
    db: Db = None,
    server: Server = None,
    format: FormatOption = Format.table,
) -> None:
    """Show a search's state and conditions, or one of its trials."""
    search = nas.load(name, db=db, server=server)
    if trial is not None:
        found = search.trial(trial)
        _print_one(found, format, measurements=search.measurements(trial))
        if format is Format.table:
            print_notes(found.warnings)
        return
    summary = search.summary()
    if format is not Format.table:
        print_data(format, summary, [_row(summary)])
    else:
        machine = summary["environment"]
        rows = [
            ("Name", name),
            ("State", ": ".join(filter(None, [summary["state"], summary["reason"]]))),
            ("Trials", _counts(summary)),
            ("Front", ", ".join(map(str, summary["front"]))),
            ("Objectives", ", ".join(summary["spec"]["objectives"])),
            ("Limits", ", ".join(summary["spec"]["limits"]) or "none"),
            ("Measurements", f"{summary['measurements']}, of which {summary['reused']} reused"),
            ("Time", f"{summary['seconds']:.0f} s, and {summary['compute_seconds']:.0f} s on the workers"),
            (
                "Machine",
                ", ".join([f"{machine['cores']} cores of {machine['cpu']}", *machine["gpus"]])
                if machine
                else "",
            ),
            *((key, _conditions(metric)) for key, metric in summary["metrics"].items()),
        ]
        print_table(["", ""], rows)


def trials(name: Name, db: Db = None, server: Server = None, format: FormatOption = Format.table) -> None:
    """List every trial of a search."""
    search = nas.load(name, db=db, server=server)
    found = search.trials()
    if format is Format.json:
        print_json(found.to_dict())
    elif format is Format.csv:
        print_csv([trial.to_row() for trial in found])
    else:
        print_trials(found, search)


def front(
    name: Name,
    where: Where = None,
    objectives: Annotated[
        str | None, typer.Option(metavar="A,B", help="Other metrics to take the front over.")
    ] = None,
    ranks: Annotated[
        int, typer.Option(help="How many fronts: the best, the best of the rest, and so on.")
    ] = 1,
    joint: Joint = None,
    db: Db = None,
    server: Server = None,
    format: FormatOption = Format.table,
) -> None:
    """Show the Pareto front."""
    search = nas.load(name, db=db, server=server)
    found = search.front(where, objectives, ranks=ranks, joint=joint)
    print_front(found, search, format, [*_repeated("--where", where), *_repeated("--with", joint)])


def pick(
    name: Name,
    where: Where = None,
    weights: Annotated[
        str | None, typer.Option(metavar="A=2,B=1", help="Metrics left out weigh nothing.")
    ] = None,
    best: Annotated[
        str | None, typer.Option(metavar="A", help="The best in this metric, whatever the others.")
    ] = None,
    knee: Annotated[bool, typer.Option("--knee", help="Where the front bends most.")] = False,
    joint: Joint = None,
    db: Db = None,
    server: Server = None,
    format: FormatOption = Format.table,
) -> None:
    """Pick one shape from the front: the recommended one, or by your weights."""
    from nas.results.query import parse_weights

    parsed = parse_weights(weights)
    search = nas.load(name, db=db, server=server)
    _print_one(picked := search.pick(where, parsed, best=best, knee=knee, joint=joint), format)
    names = [*search.spec.objectives, *(parsed or ()), *filter(None, [best])]
    print_notes(search.front(where, names, joint=joint).notes_for(picked), sys.stderr)


def compare(
    name: Name,
    trial: TrialId = None,
    against: Against = None,
    db: Db = None,
    server: Server = None,
    format: FormatOption = Format.table,
) -> None:
    """Show how one trial differs from another in every metric, with 90% intervals."""
    found = nas.load(name, db=db, server=server).compare(trial, against)
    if format is Format.json:
        print_json(found.to_dict())
        return
    if format is Format.csv:
        print_csv(found.to_dict()["metrics"])
    else:
        pair = (found.trial, found.against)
        for side in pair:
            print(f"Trial {side.id}: {described(side)}")
            print_gaps(side)
        print()
        rows = [
            [
                metric,
                *(format_quantity(side.metrics[metric].value, side.metrics[metric].unit) for side in pair),
                _signed(difference.change, found.trial.metrics[metric].unit),
                "" if difference.share is None else f"{difference.share:+.1%}",
                interval(difference.low, difference.high, found.trial.metrics[metric].unit, _signed),
                difference.verdict,
            ]
            for metric, difference in found.metrics.items()
        ]
        header = ["Metric", *(f"Trial {side.id}" for side in pair), "Change", "", "90% interval", "Verdict"]
        print_table(header, rows, right=range(1, 5))
    print_notes(found.warnings, sys.stderr)


def _signed(value: float, unit: str) -> str:
    return ("+" if value > 0 else "") + format_quantity(value, unit)


def savings(
    name: Name,
    trial: TrialId = None,
    against: Against = None,
    loss: Annotated[
        float | None, typer.Option(help="To compare ladders at. By default, the middle of both.")
    ] = None,
    db: Db = None,
    server: Server = None,
    format: FormatOption = Format.table,
) -> None:
    """Show what one kind of shape saves over another at equal loss: at full size, and on a ladder."""
    search = nas.load(name, db=db, server=server)
    print_savings(search.savings(trial, against, loss), search, format)


def check(
    name: Name,
    where: Where = None,
    against: Annotated[
        str | None,
        typer.Option(metavar="OTHER", help="An earlier search, or the JSON that `nas front` printed of it."),
    ] = None,
    tolerance: Annotated[
        str, typer.Option(help="By how much a metric may get worse, such as 5% or 5%,loss=0.5%.")
    ] = "5%",
    across_changes: Annotated[
        bool, typer.Option("--across-changes", help="Compare although the data, recipe or a plug-in changed.")
    ] = False,
    db: Db = None,
    server: Server = None,
    format: FormatOption = Format.table,
) -> None:
    """A gate for pipelines. Exits with 0 if it passes, 3 if it fails, and 4 if it is inconclusive."""
    found = nas.load(name, db=db, server=server).check(
        where, against, tolerance, across_changes=across_changes
    )
    if format is not Format.table:
        print_data(format, found.to_dict(), found.findings)
    else:
        print_table(["Check", "Verdict", "Reason"], [list(finding.values()) for finding in found.findings])
        _print_changes(found.changes)
        print(f"\n{name}: {found.verdict}")
    raise typer.Exit({"pass": 0, "fail": 3, "inconclusive": 4}[found.verdict])


def _print_changes(changes: Sequence[Mapping[str, Any]]) -> None:
    from nas.results.changes import format_worsening

    rows = [
        [
            change["earlier_trial"],
            change["shape"],
            change["metric"],
            *(format_quantity(change[side], change["unit"]) for side in ("earlier", "value")),
            format_worsening(change["worsening"], change["margin"]),
            change["trial"],
        ]
        for change in changes
        if change["worsening"] > 0
    ]
    if rows:
        print()
        header = ["Earlier trial", "Shape", "Metric", "Was", "Is", "Change", "In trial"]
        print_table(header, rows[:_MOST_CHANGES], right=[0, 3, 4, 5, 6])


def delete(name: Name, db: Db = None, server: Server = None) -> None:
    """Remove a search, its checkpoints, and the measurements that no other search uses."""
    nas.delete(name, db=db, server=server)
    print(f"Deleted {name!r}.", file=sys.stderr)


def print_state(search: "nas.Search", format: Format) -> None:
    """What a command prints that only starts or stops something."""
    summary = search.summary()
    if format is not Format.table:
        print_data(format, summary, [_row(summary)])
    else:
        print(search.name)
        print(f"The search is {summary['state']}.", file=sys.stderr)


def _print_one(trial: "nas.Trial", format: Format, **more: object) -> None:
    if format is not Format.table:
        print_data(format, trial.to_dict() | more, [trial.to_row()])
    else:
        print_trial(trial)


def _repeated(flag: str, values: list[str] | None) -> list[str]:
    return [word for value in values or () for word in (flag, value)]


def _row(summary: Mapping[str, Any]) -> dict[str, Any]:
    facts = {key: summary[key] for key in ("name", "state", "created", "reused", "seconds")}
    return facts | dict(summary["counts"])


def _counts(summary: Mapping[str, Any]) -> str:
    return ", ".join(f"{count} {state}" for state, count in summary["counts"].items() if count) or "none"


def _conditions(metric: dict[str, Any]) -> str:
    facts = (
        {"tokens": metric["tokens"]}
        | metric["conditions"]
        | {"noise": metric["noise"] and round(metric["noise"], 4)}
    )
    return ", ".join(f"{key} {value}" for key, value in facts.items() if value is not None)
