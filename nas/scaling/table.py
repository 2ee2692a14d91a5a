"""The header and rows of a table of runs: a CSV, JSON or JSON Lines file, a DataFrame or dicts."""

import ast
import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nas.errors import BadInput, about
from nas.scaling.cells import has_number
from nas.scaling.columns import count_known
from nas.text import parse_json, read_text

_DELIMITERS = ",;\t| "
_TITLE_LINES = 50
_MAX_BYTES, _MAX_COLUMNS, _MAX_CELLS, _MAX_NESTING = 64 * 2**20, 10_000, 30_000_000, 8
# A comment or a Markdown fence above it is for the JSON parser to refuse.
_JSON_START = re.compile(r'(\s*+(#|//|```).*\n)*\s*(\[\s*)?\{\s*["}]')
# The export script of Weights & Biases writes each of these as one cell that holds a Python dict.
_DICT_COLUMNS = ("config", "summary")


class Table(NamedTuple):
    """Rows have their numbers, which count `unit`s.

    The first `own` columns are the source's. The rest are the keys nested in them, such as `config.n_layer`.
    """

    header: list[str]
    own: int
    rows: list[tuple[int, list[Any]]]
    unit: str
    delimiter: str = ","


def read_table(path: Path, chosen: Mapping[str, str]) -> Table:
    """Read a file, by its content and not its suffix. The `chosen` titles help to find the header."""
    text = read_text(path, _MAX_BYTES)
    if not text.strip():
        raise BadInput(f"{path} is empty; it should hold a header and a row for each run")
    lines = io.StringIO(text).readlines()
    if not _JSON_START.match(text):
        return _read_csv(lines, path, chosen)
    filled = [(number, line.rstrip()) for number, line in enumerate(lines, 1) if line.strip()]
    if len(filled) == 1 or not re.fullmatch(r"\s*\{.*\},?", filled[0][1]):
        value = parse_json(text, path)
        with about(path):
            return table_of(value)
    records = [(number, parse_json(line, path, first_line=number)) for number, line in filled]
    with about(path):
        return _from_records(records, "line")


def table_of(source: Any) -> Table:
    """Read a DataFrame, dicts, one dict, or a dict of columns."""
    if hasattr(source, "columns") and hasattr(source, "to_dict"):
        # The index is an untitled first column, as in the frame's CSV file. It may label a total.
        frame = source.to_dict("tight")
        header = ["", *map(str, frame["columns"])]
        labelled = ([label, *cells] for label, cells in zip(frame["index"], frame["data"], strict=False))
        return _with_nested(Table(header, len(header), list(enumerate(labelled, 1)), "row"))
    if isinstance(source, Mapping) and all(isinstance(item, list | np.ndarray) for item in source.values()):
        if len(set(map(len, source.values()))) > 1:
            raise BadInput("the columns differ in length; give each a value for every run")
        source = [dict(zip(source, row, strict=True)) for row in zip(*source.values(), strict=True)]
    rows = source if isinstance(source, Iterable) and not isinstance(source, Mapping) else [source]
    return _from_records(list(enumerate(rows, 1)), "row")


def _from_records(records: Sequence[tuple[int, Any]], unit: str) -> Table:
    for number, record in records:
        if not isinstance(record, Mapping):
            raise BadInput(
                f"{unit} {number} has no keys and values; give the rows as a CSV or JSON Lines file, "
                "a DataFrame or a list of dicts"
            )
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    _check_size(len(records), len(keys))
    rows = [(number, [record.get(key, "") for key in keys]) for number, record in records]
    return _with_nested(Table(list(map(str, keys)), len(keys), rows, unit))


def _with_nested(table: Table) -> Table:
    """Add a column for each value inside a cell that is a dict."""
    nested = [
        {
            path: value
            for title, cell in zip(table.header, cells, strict=True)
            if isinstance(cell, Mapping)
            for path, value in _leaves(cell, title, _MAX_NESTING)
        }
        for _, cells in table.rows
    ]
    paths = list(dict.fromkeys(path for values in nested for path in values))
    _check_size(len(nested), table.own + len(paths))
    for (_, cells), values in zip(table.rows, nested, strict=True):
        cells += [values.get(path, "") for path in paths]
    return table._replace(header=table.header + paths)


def _leaves(value: Any, path: str, levels: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping) and levels:
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}", levels - 1)
    else:
        yield path, value


def _check_size(rows: int, columns: int) -> None:
    if columns > _MAX_COLUMNS or rows * columns > _MAX_CELLS:
        raise BadInput(
            f"{rows:,} rows of {columns:,} columns are over the limit of {_MAX_COLUMNS:,} columns or "
            f"{_MAX_CELLS:,} cells; export fewer columns"
        )


def _read_csv(lines: list[str], path: Path, chosen: Mapping[str, str]) -> Table:
    # The header may look like a comment, or follow any number of them.
    filled = (index for index, line in enumerate(lines) if line.strip() and not line.startswith("#"))
    starts = sorted({*range(min(len(lines), _TITLE_LINES)), *islice(filled, _TITLE_LINES)})
    start, delimiter = max(
        product(starts, _DELIMITERS),
        key=lambda place: _header_score(lines, place[0], place[1], chosen),
    )
    records = _records(lines, start, delimiter, path)
    _, header = next(records)
    titles = [title for title in header if title]
    with about(path):
        _check_size(len(lines), len(header))
    if count_known(titles, chosen) < 2 and 2 * sum(map(has_number, titles)) >= len(titles):
        raise BadInput(f"{path} has no header; its first line should be like depth,width,params,tokens,loss")
    rows, named = [], max(index for index, title in enumerate(header) if title) + 1
    for line, cells in records:
        # Concatenated files repeat the header, and Markdown has a line of dashes under it.
        if cells == header or not "".join(cells).strip("-:= ") or _is_comment(cells, named):
            continue
        if any(cells[len(header) :]) or (delimiter == "," and any(cells[named:])):
            hint = '; put a number with commas in quotes, as in "125,000,000"' if delimiter == "," else ""
            raise BadInput(f"{path}, line {line}: {len(cells)} cells under {named} column names{hint}")
        padded = zip(header, cells + [""] * len(header), strict=False)
        rows.append(
            (line, [_as_dict(cell) if title.lower() in _DICT_COLUMNS else cell for title, cell in padded])
        )
    with about(path):
        return _with_nested(Table(header, len(header), rows, "line", delimiter))


def _header_score(
    lines: Sequence[str], start: int, delimiter: str, chosen: Mapping[str, str]
) -> tuple[int, bool, bool, int]:
    """How like a header a line is: by the known columns that it names, or else by its number of titles."""
    cells = _split(lines[start], delimiter)
    # A cell with a brace or a quoted key is part of a dict.
    titles = [cell for cell in cells if not has_number(cell) and not re.search("[{}]|':", cell)]
    known = count_known([cell for cell in cells if cell in chosen.values()] + titles, chosen)
    if delimiter == " " and (known < 4 or ":" in lines[start]):
        # Prose has spaces too, but no row of as many cells under it.
        below = next((line for line in lines[start + 1 : start + 4] if line.strip("-= \n")), "")
        row = _split(below, delimiter)
        if titles != cells or len(row) != len(cells) or not any(map(has_number, row)):
            return 0, False, False, 0
    plain = delimiter != " " and not lines[start].startswith("#")
    untitled_index = lines[start].startswith((delimiter, '""'))
    return known if known > 1 else 0, len(titles) > 1, plain, len(titles) + untitled_index


def _split(line: str, delimiter: str) -> list[str]:
    """The cells of a line that are not empty."""
    try:
        cells = next(csv.reader([line], delimiter=delimiter), [])[:_MAX_COLUMNS]
    except csv.Error:
        return []
    return [cell.strip() for cell in cells if cell.strip()]


def _as_dict(cell: str) -> Any:
    """The dict that a cell spells in Python or JSON, or else the cell."""
    try:
        return _literal(ast.parse(cell, mode="eval").body) if cell.startswith("{") else cell
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return cell


def _literal(node: ast.expr | None) -> Any:
    """Like `ast.literal_eval`, which refuses a whole dict for one `nan` in it."""
    if isinstance(node, ast.Dict):
        return {
            str(_literal(key)): _literal(value) for key, value in zip(node.keys, node.values, strict=True)
        }
    return node.value if isinstance(node, ast.Constant) else node and ast.unparse(node)


def _is_comment(cells: Sequence[str], columns: int) -> bool:
    """Whether a row is a comment, rather than a run with a name such as #3, or a spreadsheet's error."""
    return cells[0].startswith("#") and (
        len(cells) < columns or not re.match(r"#(\d|N/A|[A-Z/0]+[!?])", cells[0])
    )


def _records(lines: list[str], start: int, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    text = [line.strip() + "\n" if delimiter == " " else line for line in lines[start:]]
    reader, line = csv.reader(text, delimiter=delimiter, skipinitialspace=True), start + 1
    columns = 0
    try:
        for cells in reader:
            columns = columns or len(cells)
            # A quote that is left open swallows the rows below it. A run's notes may have several lines too.
            most = max(columns - 2, 3) if len(cells) == columns else 3
            if any("\n" in cell and cell.count(delimiter) > most and delimiter != " " for cell in cells):
                raise csv.Error("a quote is not closed")
            yield line, [cell.strip() for cell in cells]
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise BadInput(f"{path}, line {line}: {error}; check the quotes on that line") from None
