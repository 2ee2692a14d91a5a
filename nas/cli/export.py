"""Commands that write a search out: as a model, a page or an Optuna study."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import nas
from nas.cli.options import Db, Format, FormatOption, Name, Server, TrialId
from nas.cli.output import print_data


def export(
    name: Name,
    to: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    trial: TrialId = None,
    weights: Annotated[bool, typer.Option("--weights", help="The trained proxy's, not fresh ones.")] = False,
    config_only: Annotated[bool, typer.Option("--config-only", help="Write no weights.")] = False,
    db: Db = None,
    server: Server = None,
    format: FormatOption = Format.table,
) -> None:
    """Write a shape as a Hugging Face model folder."""
    exported = nas.load(name, db=db, server=server).export(
        to, trial, weights=weights, config_only=config_only
    )
    if format is not Format.table:
        row = vars(exported) | {"folder": str(exported.folder), "notes": " ".join(exported.notes)}
        print_data(format, vars(exported), [row])
    else:
        print(f"Wrote {exported.folder} ({exported.model_type}).", *exported.notes, sep="\n")


def report(
    name: Name,
    to: Annotated[Path | None, typer.Option(metavar="FILE", help="By default, NAME.html.")] = None,
    db: Db = None,
    server: Server = None,
) -> None:
    """Write the dashboard's views of a search as one HTML file."""
    print(nas.load(name, db=db, server=server).report(to))


def study(
    name: Name,
    to: Annotated[str, typer.Option(metavar="URL_OR_PATH", help="The Optuna storage to write to.")],
    db: Db = None,
    server: Server = None,
) -> None:
    """Copy a search into an Optuna study, which optuna-dashboard opens."""
    count = len(nas.load(name, db=db, server=server).to_optuna(to).get_trials(deepcopy=False))
    print(f"Wrote the study {name!r}, with {count} trials.", file=sys.stderr)
