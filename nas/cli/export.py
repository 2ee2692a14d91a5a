"""Commands that write a search out: as a model, a page or an Optuna study."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import nas
from nas.cli.options import Db, Format, FormatOption, Name, Server, TrialId
from nas.cli.output import print_data
from nas.settings import ExportFormat


def export(
    name: Name,
    to: Annotated[
        Path, typer.Option(metavar="DIR", help="A new or empty folder, or with --as gguf a new file.")
    ],
    trial: TrialId = None,
    weights: Annotated[bool, typer.Option("--weights", help="The trained proxy's, not fresh ones.")] = False,
    config_only: Annotated[bool, typer.Option("--config-only", help="Write no weights.")] = False,
    model_format: Annotated[
        ExportFormat,
        typer.Option("--as", case_sensitive=False, help="For transformers, llama.cpp or ONNX Runtime."),
    ] = "hf",
    quant: Annotated[
        str | None, typer.Option(metavar="q4_k_m", help="By default, the search's own, or else float32.")
    ] = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(
            metavar="PATH_OR_NAME", help="The real model's: a file, a folder or a Hugging Face name."
        ),
    ] = None,
    db: Db = None,
    server: Server = None,
    format: FormatOption = Format.table,
) -> None:
    """Write a shape as a Hugging Face model folder, a GGUF file or an ONNX model."""
    exported = nas.load(name, db=db, server=server).export(
        to,
        trial,
        weights=weights,
        config_only=config_only,
        format=model_format,
        quant=quant,
        tokenizer=tokenizer,
    )
    if format is not Format.table:
        paths = {"folder": str(exported.folder), "file": exported.file and str(exported.file)}
        print_data(format, vars(exported), [vars(exported) | paths | {"notes": " ".join(exported.notes)}])
    else:
        print(f"Wrote {exported.file or exported.folder} ({exported.model_type}).", *exported.notes, sep="\n")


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
