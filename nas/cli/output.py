"""Printing results as JSON, CSV or tables. Users' text is never read as markup or as a formula."""

import codecs
import csv
import io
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
_SPELL_OUT = "nas.spell_out"


class _Outlet(io.FileIO):
    """A standard stream that drops what it cannot write, so that the command still finishes its work."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:  # the reader has all that it wants, as in `nas trials NAME | head`
            pass
        except OSError as error:
            self.failure = error
        return len(data)


def _guarded(stream: Any, descriptor: int) -> tuple[TextIO, _Outlet]:
    if stream is None:  # it is closed, and the next file to be opened must not get its descriptor
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        os.set_inheritable(descriptor, True)
    outlet = _Outlet(descriptor, "w", closefd=False)
    by_line = stream is not None and (stream.line_buffering or stream.write_through)
    encoding = getattr(stream, "encoding", None)
    return io.TextIOWrapper(io.BufferedWriter(outlet), encoding, _SPELL_OUT, line_buffering=by_line), outlet


@contextmanager
def guarded_streams() -> Iterator[None]:
    """Print whatever the encoding, and whether or not anyone reads. If output is lost, exit with status 1."""
    sys.stdout, outlet = _guarded(sys.stdout, 1)
    sys.stderr, _ = _guarded(sys.stderr, 2)
    try:
        yield
    finally:
        sys.stdout.flush()
        if outlet.failure is not None:
            sys.exit(f"error: cannot write to standard output: {outlet.failure.strerror}")


def _spell_out(error: UnicodeError) -> tuple[str, int]:
    """Replace characters that the encoding lacks by ASCII of the same meaning, or else by their escapes."""
    assert isinstance(error, UnicodeEncodeError)
    missing = error.object[error.start : error.end].replace("±", "+/-")
    return missing.encode("ascii", "backslashreplace").decode(), error.end


codecs.register_error(_SPELL_OUT, _spell_out)


def _printable(text: str) -> str:
    return text.encode(sys.stdout.encoding or "utf-8", _SPELL_OUT).decode(sys.stdout.encoding or "utf-8")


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
    writer = csv.writer(buffer := io.StringIO(), lineterminator="\n")
    writer.writerows([columns] if columns else [])
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
    if _printable(text := buffer.getvalue()) == text:
        print(text, end="")
    else:  # a program would take escapes for the data
        print_notes(
            [f"The CSV is in UTF-8, as {sys.stdout.encoding} lacks some of its characters."], sys.stderr
        )
        sys.stdout.flush()
        sys.stdout.buffer.write(text.encode(errors="backslashreplace"))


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
            _printable(title),
            justify="right" if index in figures else "left",
            overflow="fold",
            no_wrap=index in figures,
        )
    for row in rows:
        table.add_row(*("" if cell is None else _printable(str(cell)) for cell in row))
    console().print(table)


def print_notes(warnings: Sequence[str], file: TextIO | None = None) -> None:
    for warning in warnings:
        print(f"Note: {warning}", file=file)
