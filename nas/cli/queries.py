"""Commands that read or remove stored searches."""

import sys
from typing import Annotated, Any

import typer

import nas
from nas.cli.options import Db, Format, FormatOption, Name, Where, pairs
from nas.cli.output import print_csv, print_json, print_table
from nas.cli.tables import print_front, print_notes, print_trial, print_trials


def list_searches(db: Db = None, format: FormatOption = Format.table) -> None:
    """List the stored searches."""
    summaries = [search.summary() for search in nas.searches(db=db)]
    if format is Format.json:
        print_json({"searches": summaries, "next": None})
    elif format is Format.csv:
        print_csv([_row(each) for each in summaries])
    elif not summaries:
        print("No searches yet; `nas search` runs one.", file=sys.stderr)
    else:
        rows = [
            (each["name"], each["state"], _counts(each), len(each["front"]), each["created"])
            for each in summaries
        ]
        print_table(["Name", "State", "Trials", "Front", "Created"], rows, right=[3])


def show(
    name: Name,
    trial: Annotated[
        int | None, typer.Option(metavar="ID", help="Show one trial, with its raw measurements in JSON.")
    ] = None,
    db: Db = None,
    format: FormatOption = Format.table,
) -> None:
    """Show a search's state and conditions, or one of its trials."""
    search = nas.load(name, db=db)
    if trial is not None:
        _print_one(search.trial(trial), format, measurements=search.measurements(trial))
        return
    summary = search.summary()
    if format is Format.json:
        print_json(summary)
    elif format is Format.csv:
        print_csv([_row(summary)])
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
            ("Machine", ", ".join([f"{machine['cores']} cores of {machine['cpu']}", *machine["gpus"]])),
            *((metric, _conditions(each)) for metric, each in summary["metrics"].items()),
        ]
        print_table(["", ""], rows)


def trials(name: Name, db: Db = None, format: FormatOption = Format.table) -> None:
    """List every trial of a search."""
    found = nas.load(name, db=db).trials()
    if format is Format.json:
        print_json(found.to_dict())
    elif format is Format.csv:
        print_csv([trial.to_row() for trial in found])
    else:
        print_trials(found)


def front(
    name: Name,
    where: Where = None,
    objectives: Annotated[
        str | None, typer.Option(metavar="A,B", help="Other metrics to take the front over.")
    ] = None,
    db: Db = None,
    format: FormatOption = Format.table,
) -> None:
    """Show the Pareto front."""
    print_front(nas.load(name, db=db).front(where, objectives), format)


def pick(
    name: Name,
    where: Where = None,
    weights: Annotated[
        str | None, typer.Option(metavar="A=2,B=1", help="Metrics left out weigh nothing.")
    ] = None,
    db: Db = None,
    format: FormatOption = Format.table,
) -> None:
    """Pick one shape from the front, by score."""
    weighed = None if weights is None else pairs("--weights", weights.split(","), "loss=2,latency=1")
    search = nas.load(name, db=db)
    _print_one(search.pick(where, weighed), format)
    print_notes(search.front(where, [*search.spec.objectives, *(weighed or ())]).warnings, sys.stderr)


def delete(name: Name, db: Db = None) -> None:
    """Remove a search, its checkpoints, and the measurements that no other search uses."""
    nas.delete(name, db=db)
    print(f"Deleted {name!r}.", file=sys.stderr)


def _print_one(trial: "nas.Trial", format: Format, **more: object) -> None:
    if format is Format.json:
        print_json(trial.to_dict() | more)
    elif format is Format.csv:
        print_csv([trial.to_row()])
    else:
        print_trial(trial)


def _row(summary: dict[str, Any]) -> dict[str, Any]:
    return {key: summary[key] for key in ("name", "state", "created", "reused", "seconds")} | dict(
        summary["counts"]
    )


def _counts(summary: dict[str, Any]) -> str:
    return ", ".join(f"{count} {state}" for state, count in summary["counts"].items() if count) or "none"


def _conditions(metric: dict[str, Any]) -> str:
    facts = (
        {"tokens": metric["tokens"]}
        | metric["conditions"]
        | {"noise": metric["noise"] and round(metric["noise"], 4)}
    )
    return ", ".join(f"{key} {value}" for key, value in facts.items() if value is not None)
