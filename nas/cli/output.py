"""Printing results as JSON, CSV or tables. Users' text is never read as markup or as a formula."""

import csv
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.table import Table

from nas.cli.options import Format

# Where output is not a terminal, nothing is gained by wrapping a table.
_UNBOUNDED = 250


@contextmanager
def reader_may_leave() -> Iterator[None]:
    """Ignore a closed standard output, as in `nas trials NAME | head`."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def console() -> Console:
    return Console(
        markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else _UNBOUNDED
    )


def print_data(format: Format, data: object, rows: Iterable[Mapping[str, Any]]) -> None:
    """For programs to read: `data` as JSON, or `rows` as CSV."""
    if format is Format.json:
        print_json(data)
    else:
        print_csv(list(rows))


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2, default=str))


def print_csv(rows: Sequence[Mapping[str, Any]]) -> None:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerows([columns] if columns else [])
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)


def _cell(value: Any) -> Any:
    if isinstance(value, dict | list):
        return json.dumps(value, default=str)
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"
    return value


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], right: Iterable[int] = ()) -> None:
    """`right` holds the indices of the columns of figures."""
    table = Table(
        box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True, show_header=any(header)
    )
    figures = set(right)
    for index, title in enumerate(header):
        table.add_column(
            title, justify="right" if index in figures else "left", overflow="fold", no_wrap=index in figures
        )
    for row in rows:
        table.add_row(*("" if cell is None else str(cell) for cell in row))
    with (terminal := console()).capture() as text:  # by itself, Rich exits when the reader has left
        terminal.print(table)
    print(text.get(), end="")


def print_notes(warnings: Sequence[str], file: TextIO | None = None) -> None:
    for warning in warnings:
        print(f"Note: {warning}", file=file)
