"""Commands that fit scaling laws, and predict from them."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import nas
from nas.cli.options import Db, Format, FormatOption, Server, parse_pairs
from nas.cli.output import print_data, print_notes, print_table
from nas.errors import BadInput, NotFound
from nas.units import format_count

if TYPE_CHECKING:
    from nas import Search

_MOST_WARNINGS = 10
_TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")

Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--column", metavar="NAME=TITLE", help="Which column to read, as in depth=numl. Repeatable."
    ),
]


def _file(metavar: str, text: str) -> Any:
    return typer.Argument(metavar=metavar, help=text, show_default=False)


def fit(
    runs: Annotated[
        list[str],
        _file(
            "RUNS.csv | NAME...",
            "A CSV or JSON Lines file with depth, width, params, tokens and loss, or stored searches.",
        ),
    ],
    to: Annotated[Path | None, typer.Option(metavar="LAW.json", help="Where to save the law.")] = None,
    column: Columns = None,
    db: Db = None,
    server: Server = None,
    format: FormatOption = Format.table,
) -> None:
    """Fit a law of loss in depth, width, parameters and tokens to your past runs."""
    columns = _columns(column)
    if not any(map(_is_file, runs)):
        law = nas.fit([_search(name, db, server) for name in runs], to, columns=columns)
    elif len(runs) > 1:
        raise BadInput("give one file, or the names of searches; files may be joined, headers and all")
    else:
        law = nas.fit(runs[0], to, columns=columns)
    if format is not Format.table:
        print_data(format, law.summary(), [law.summary()])
    else:
        print(f"{law.formula}\n")
        rows = (
            [name, law.domain.range(name), "yes" if name in law.ranks else "no"] for name in law.domain.spans
        )
        print_table(["Variable", "Range of the runs", "Ranked"], rows)
        print(
            f"\nFrom {law.rows:,} rows of {law.models:,} models. Mean error on one left out: {law.error:.2%}."
        )
    print_notes(law.notes, sys.stderr)
    print(f"Saved to {to}." if to else "To keep the law, add --to LAW.json.", file=sys.stderr)


def _columns(pairs: list[str] | None) -> dict[str, str]:
    return parse_pairs("--column", pairs or [], "depth=numl")


def _is_file(name: str) -> bool:
    """The name of a search has no slash, and at most 100 characters."""
    return "/" in name or len(name) > 100 or name.lower().endswith(_TABLE_SUFFIXES) or Path(name).is_file()


def _search(name: str, db: str | None, server: str | None) -> "Search":
    try:
        return nas.load(name, db=db, server=server)
    except NotFound as error:
        raise NotFound(f"{name} is not a file, and {error}") from None


def predict(
    law: Annotated[Path, _file("LAW.json", "From `nas fit`.")],
    rows: Annotated[
        Path, _file("ROWS.csv", "A CSV or JSON Lines file with depth, width, params and tokens.")
    ],
    column: Columns = None,
    format: FormatOption = Format.table,
) -> None:
    """Predict the loss of models from a fitted law, with 90% intervals."""
    from nas.scaling.law import predict_rows  # slow to import
    from nas.scaling.runs import load_rows

    fitted = nas.Law.load(law)
    table = load_rows(rows, need_loss=False, columns=_columns(column))
    found = predict_rows(fitted, table)
    if format is not Format.table:
        print_data(format, found, (row | {"warnings": "; ".join(row["warnings"])} for row in found))
    else:
        _print_predictions(found)
        print("\nThese losses hold for the text, tokenizer and recipe of the law's runs.")
    warnings = [f"Row {number}: {text}." for number, row in enumerate(found, 1) for text in row["warnings"]]
    if len(warnings) > _MOST_WARNINGS:
        warnings[_MOST_WARNINGS:] = [f"{len(warnings) - _MOST_WARNINGS:,} more; JSON and CSV list them all."]
    print_notes(table.notes, sys.stderr)
    if ignored := [name for name in fitted.domain.spans if name not in fitted.ranks]:
        print_notes([f"The law does not rank {', '.join(ignored)}: its runs could not tell."], sys.stderr)
    for warning in warnings:
        print(f"Warning: {warning}", file=sys.stderr)


def _print_predictions(found: list[dict[str, Any]]) -> None:
    known = {"depth", "width", "params", "tokens", "observed", "loss", "low", "high", "source", "warnings"}
    label = [key for key, value in found[0].items() if key not in known and not isinstance(value, dict)][:1]
    header = ["Row", *label, "Layers x width", "Params", "Tokens", "Predicted loss", "90% interval"]
    if any("observed" in row for row in found):
        header.append("Observed")
    rows = []
    for number, row in enumerate(found, 1):
        cells = [f"{number} !" if row["warnings"] else number, *(row[key] for key in label)]
        cells += [
            f"{row['depth']} x {row['width']:g}",
            format_count(row["params"]),
            format_count(row["tokens"]),
        ]
        cells += [f"{row['loss']:.4f}", f"{row['low']:.4f} to {row['high']:.4f}"]
        if "observed" in row:
            cells.append(f"{row['observed']:.4f}")
        rows.append(cells)
    print_table(header, rows, right=range(2 + len(label), len(header)))
