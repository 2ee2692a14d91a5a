"""Rows of depth, width, params, tokens and loss, from a file or from Python."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from nas.errors import BadInput, about
from nas.scaling.cells import is_blank, read_cell
from nas.scaling.columns import Column, check_choices, find_columns, status_places
from nas.scaling.form import VARIABLES
from nas.scaling.solver import Array
from nas.scaling.table import Table, read_table, table_of

if TYPE_CHECKING:
    import pandas

Source: TypeAlias = "str | os.PathLike[str] | Iterable[Mapping[str, Any]] | pandas.DataFrame"
# For each column of a row, its value under each possible decimal mark.
_Readings = dict[str, dict[str, float]]

_TOTALS = {"total", "totals", "grand total", "sum", "mean", "average"}
# The states of MLflow and Weights & Biases in which a run's last loss is not its final one.
_UNFINISHED = {"failed", "crashed", "killed", "preempted", "deleted", "running", "scheduled", "pending"}


@dataclass(frozen=True)
class Rows:
    """`rows` hold the known columns as numbers, and others unchanged. `places` are their lines or rows.

    `origin` names the source, and `unit` what `places` count, for messages.
    """

    origin: str
    unit: str
    places: Sequence[int | str]
    rows: list[dict[str, Any]]
    notes: list[str]

    @property
    def values(self) -> Array:
        return np.array([[row[name] for name in VARIABLES] for row in self.rows], float)

    @property
    def losses(self) -> Array:
        return np.array([row["loss"] for row in self.rows], float)


def load_rows(
    source: Source, need_loss: bool, columns: Mapping[str, str] | None = None, origin: str = "the rows"
) -> Rows:
    """Read and check the rows. Those that hold no run are left out, with a note.

    `columns` gives the titles of the columns that the user chose, by their names here.
    """
    chosen = check_choices(columns)
    if isinstance(source, str | os.PathLike):
        origin, table = str(source), read_table(Path(source), chosen)
    else:
        table = table_of(source)
    if not table.rows:
        raise BadInput(f"{origin}: there are no rows; give one for each run")
    with about(origin):
        needed = [*VARIABLES, "loss"] if need_loss else VARIABLES
        located, notes = find_columns(table.header, [cells for _, cells in table.rows], needed, chosen)

    skipped: dict[str, list[int]] = {}
    kept, rows = [], []
    try:
        for (place, cells), reason in zip(
            table.rows, _reasons_to_skip(table, located, need_loss), strict=True
        ):
            if reason:
                skipped.setdefault(reason, []).append(place)
            else:
                kept.append((place, cells, _read(cells, located, need_loss)))
        mark = _decimal_mark([found for _, _, found in kept], table.delimiter)
        known = {column.place for column in located.values()}
        others = {
            title: index
            for index, title in enumerate(table.header[: table.own])
            if title and index not in known and title not in (*VARIABLES, "loss")
        }
        for place, cells, found in kept:  # noqa: B007 (the handler names it)
            rows.append({title: cells[index] for title, index in others.items()} | _resolve(found, mark))
    except BadInput as error:
        raise BadInput(f"{origin}, {table.unit} {place}: {error}") from None
    notes += [f"Left out {reason}: {some(table.unit, places)}." for reason, places in skipped.items()]
    if not rows:
        raise BadInput(f"{origin}: no row holds a run. {' '.join(notes)}")
    return Rows(origin, table.unit, [place for place, _, _ in kept], rows, notes)


def some(unit: str, places: Iterable[int | str]) -> str:
    """Such as `lines 3, 4, 9, 12, 15 and 20 more`."""
    numbers = list(dict.fromkeys(map(str, places)))
    label = f"{unit}s" if len(numbers) > 1 else unit
    more = f" and {len(numbers) - 5:,} more" if len(numbers) > 5 else ""
    return f"{label} {', '.join(numbers[:5])}{more}"


def _reasons_to_skip(table: Table, columns: Mapping[str, Column], need_loss: bool) -> Iterator[str | None]:
    """For each row, why it holds no run, or None. A run can be predicted before it has finished."""
    statuses = status_places(table.header)
    # The first titled column labels a row, and so does an untitled index before it.
    labels = [0, next(place for place, title in enumerate(table.header) if title)]
    # Another column may hold a setting such as `mean`. It labels rows if it ends with a "Total".
    first, last = table.rows[0][1], table.rows[-1][1]
    labels += [place for place in range(table.own) if _word(last[place]) == "total" != _word(first[place])]
    for _, cells in table.rows:
        blank = {name for name, column in columns.items() if is_blank(cells[column.place])}
        unfinished = [place for place in statuses if _word(cells[place]) in _UNFINISHED]
        if any(_word(cells[place]) in _TOTALS for place in labels):
            yield "as a total"
        elif unfinished and (need_loss or blank - {"loss"}):
            yield f"as not finished, going by {table.header[unfinished[0]]!r}"
        elif need_loss and "loss" in blank:
            yield "for want of a loss"
        elif blank.issuperset(VARIABLES) and not need_loss:
            yield "for want of a model"
        else:
            yield "as untrained" if str(cells[columns["tokens"].place]) in ("0", "0.0") else None


def _word(cell: object) -> str:
    return str(cell).lower().rstrip(":")


def _read(cells: Sequence[Any], columns: Mapping[str, Column], need_loss: bool) -> _Readings:
    found = {}
    for name, (place, scale) in columns.items():
        try:
            found[name] = read_cell(cells[place], name, scale)
        except BadInput:
            if name != "loss" or need_loss:
                raise
    return found


def _decimal_mark(rows: Sequence[_Readings], delimiter: str) -> str | None:
    """The mark that all the cells with only one reading agree on."""
    marks = {mark for row in rows for found in row.values() if len(found) == 1 for mark in found}
    if not marks and delimiter == ",":
        return "."
    return marks.pop() if len(marks) == 1 else None


def _resolve(row: _Readings, mark: str | None) -> dict[str, float]:
    numbers = {}
    for name, found in row.items():
        value, *others = set(found.values())
        if others and mark is None:
            raise BadInput(
                f"{name} could be {min(found.values()):.15g} or {max(found.values()):.15g}, and the other "
                "cells do not show one decimal mark; write it in plain digits"
            )
        value = found[mark] if others and mark else value
        numbers[name] = int(value) if value.is_integer() and name != "loss" else value
    if numbers["params"] < numbers["depth"] * numbers["width"]:
        raise BadInput(
            f"{numbers['params']:,} params are too few for depth {numbers['depth']} and width "
            f"{numbers['width']}; if they are in millions, head the column 'params (M)'"
        )
    return numbers
