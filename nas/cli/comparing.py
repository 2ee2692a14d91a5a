"""Commands that set one trial against another."""

import sys
from typing import Annotated

import typer

import nas
from nas.cli.options import Db, Format, FormatOption, Name, Server, TrialId
from nas.cli.output import print_csv, print_json, print_table
from nas.cli.tables import interval, print_notes
from nas.metric_names import MetricName
from nas.shape.summary import summary
from nas.units import format_quantity

Against = Annotated[int | None, typer.Option(metavar="ID", help="By default, the baseline.")]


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
        print(*(f"Trial {each.id}: {summary(each.shape)}" for each in pair), sep="\n", end="\n\n")
        rows = [
            [
                metric,
                *(format_quantity(side.metrics[metric].value, side.metrics[metric].unit) for side in pair),
                _signed(each.change, found.trial.metrics[metric].unit),
                "" if each.share is None else f"{each.share:+.1%}",
                interval(each.low, each.high, found.trial.metrics[metric].unit, _signed),
                each.verdict,
            ]
            for metric, each in found.metrics.items()
        ]
        header = ["Metric", *(f"Trial {each.id}" for each in pair), "Change", "", "90% interval", "Verdict"]
        print_table(header, rows, right=range(1, 5))
    print_notes(found.warnings, sys.stderr)


def _signed(value: float, unit: str) -> str:
    return "+" * (value > 0) + format_quantity(value, unit)


def savings(
    name: Name,
    trial: TrialId = None,
    against: Against = None,
    loss: Annotated[float | None, typer.Option(help="By default, the middle of both ladders.")] = None,
    db: Db = None,
    server: Server = None,
    format: FormatOption = Format.table,
) -> None:
    """Show what one kind of shape saves over another at equal loss, from a search's ladder."""
    search = nas.load(name, db=db, server=server)
    found = search.savings(trial, against, loss)
    rows = [{"metric": metric, "loss": found.loss} | each._asdict() for metric, each in found.costs.items()]
    if format is Format.json:
        print_json({"search": name, "loss": found.loss, "savings": rows, "warnings": found.warnings})
        return
    if format is Format.csv:
        print_csv(rows)
    else:
        metrics = search.summary()["metrics"].values()
        units = {MetricName.parse(metric["name"]).objective: metric["unit"] for metric in metrics}
        table = [
            [
                metric,
                *(format_quantity(cost, units[metric]) for cost in (each.cost, each.reference_cost)),
                f"{each.share:.1%}",
                f"{each.low:.1%} to {each.high:.1%}",
            ]
            for metric, each in found.costs.items()
        ]
        print(f"At a loss of {found.loss:.4g}, at the ladder's sizes (predicted):\n")
        print_table(["Cost", "Trial", "Against", "Saved", "90% interval"], table, right=[1, 2, 3])
    print_notes(found.warnings, sys.stderr)
