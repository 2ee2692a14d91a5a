"""Rows of depth, width, params, tokens and loss, from a file or from Python."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from nas.errors import BadInput, about
from nas.scaling.form import VARIABLES
from nas.scaling.solver import Array
from nas.scaling.table import Column, find_columns, read_cell, read_table

if TYPE_CHECKING:
    import pandas

Source: TypeAlias = "str | os.PathLike[str] | Iterable[Mapping[str, Any]] | pandas.DataFrame"
# For each column of a row, its value under each possible decimal mark.
_Readings = dict[str, dict[str, float]]

# What trackers write for the loss of a run that diverged, or of a step without an evaluation.
_NO_LOSS = {"", "-", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "inf"}
_TOTALS = {"total", "totals", "grand total", "sum", "mean", "average"}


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


def load_rows(source: Source, need_loss: bool, origin: str = "the rows") -> Rows:
    """Read and check the rows. With `need_loss`, those that hold no run are left out, with a note."""
    records: Sequence[tuple[int, Sequence[Any]]]
    if isinstance(source, str | os.PathLike):
        origin, unit = str(source), "line"
        header, records, delimiter = read_table(Path(source))
    else:
        unit, delimiter = "row", ","
        header, records = _from_python(source)
    if not records:
        raise BadInput(f"{origin}: there are no rows; give one for each run")
    with about(origin):
        columns = find_columns(header, [*VARIABLES, "loss"] if need_loss else VARIABLES)

    skipped: dict[str, list[int]] = {}
    kept, rows = [], []
    try:
        for place, cells in records:
            if need_loss and (reason := _reason_to_skip(cells, columns)):
                skipped.setdefault(reason, []).append(place)
            else:
                kept.append((place, cells, _read(cells, columns, need_loss)))
        mark = _decimal_mark([found for _, _, found in kept], delimiter)
        known = {column.place for column in columns.values()}
        for place, cells, found in kept:  # noqa: B007 (the handler names it)
            others = {
                title: cells[index] for index, title in enumerate(header) if title and index not in known
            }
            rows.append(others | _resolve(found, mark))
    except BadInput as error:
        raise BadInput(f"{origin}, {unit} {place}: {error}") from None
    notes = [f"Left out {reason}: {some(unit, places)}." for reason, places in skipped.items()]
    if not rows:
        raise BadInput(f"{origin}: no row holds a run. {' '.join(notes)}")
    return Rows(origin, unit, [place for place, _, _ in kept], rows, notes)


def some(unit: str, places: Iterable[int | str]) -> str:
    """Such as `lines 3, 4, 9, 12, 15 and 20 more`."""
    numbers = list(dict.fromkeys(map(str, places)))
    label = f"{unit}s" if len(numbers) > 1 else unit
    more = f" and {len(numbers) - 5:,} more" if len(numbers) > 5 else ""
    return f"{label} {', '.join(numbers[:5])}{more}"


def _from_python(source: Any) -> tuple[list[str], list[tuple[int, list[Any]]]]:
    if hasattr(source, "columns") and hasattr(source, "to_dict"):
        source = source.to_dict("records")
    rows = list(source) if isinstance(source, Iterable) and not isinstance(source, Mapping) else [source]
    if not all(isinstance(row, Mapping) for row in rows):
        raise BadInput("give the rows as a CSV file's path, a DataFrame or a list of dicts")
    keys = list(dict.fromkeys(key for row in rows for key in row))
    return list(map(str, keys)), [(n, [row.get(key, "") for key in keys]) for n, row in enumerate(rows, 1)]


def _reason_to_skip(cells: Sequence[Any], columns: Mapping[str, Column]) -> str | None:
    first, tokens, loss = (
        str(cells[place]).lower() for place in (0, columns["tokens"].place, columns["loss"].place)
    )
    if first.rstrip(":") in _TOTALS:
        return "as a total"
    if loss in _NO_LOSS:
        return "for want of a loss"
    return "as untrained" if tokens in ("0", "0.0") else None


def _read(cells: Sequence[Any], columns: Mapping[str, Column], need_loss: bool) -> _Readings:
    found = {}
    for name, (place, scale) in columns.items():
        cell = cells[place]
        # In scientific notation, a float such as 85.333 cannot be taken for 85,333.
        text = f"{float(cell):.17e}" if isinstance(cell, Real) else str(cell)
        try:
            found[name] = read_cell(text, name, scale)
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
