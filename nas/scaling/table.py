"""Finding the header and the rows of a CSV file."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from nas.errors import BadInput
from nas.scaling.cells import SCALES
from nas.text import read_text

_ALIASES = {
    "depth": "layers nlayer nlayers numlayers numhiddenlayers",
    "width": "dmodel hiddensize hiddendim nembd modeldim",
    "params": "parameters nparams numparams numparameters totalparams paramcount parametercount",
    "tokens": "ntokens numtokens traintokens trainingtokens tokensseen totaltokens",
    "loss": "valloss validloss validationloss evalloss testloss finalloss",
}
_DELIMITERS = ",;\t| "
_TITLE_LINES = 50
_MAX_BYTES = 64 * 2**20


class Column(NamedTuple):
    """Where a column is, and the unit in its title, as in `params (M)`."""

    place: int
    scale: int


class Table(NamedTuple):
    header: list[str]
    rows: list[tuple[int, list[str]]]
    delimiter: str


def read_table(path: Path) -> Table:
    """The header is the line that names most of our columns. Rows come with their line numbers."""
    lines = io.StringIO(read_text(path, _MAX_BYTES)).readlines()
    if not any(line.strip() for line in lines):
        raise BadInput(f"{path} is empty; it should hold a header and a row for each run")
    start, delimiter = max(
        ((index, each) for index in range(min(len(lines), _TITLE_LINES)) for each in _DELIMITERS),
        key=lambda place: _likeness(lines[place[0]], place[1]),
    )
    if _likeness(lines[start], delimiter)[0] < 2:
        raise BadInput(f"{path} has no header; its first line should be like depth,width,params,tokens,loss")
    (_, header), *rest = _records(lines, start, delimiter, path)
    rows, named = [], max(index for index, title in enumerate(header) if title) + 1
    for line, cells in rest:
        # Files that were joined repeat the header, and Markdown rules it off.
        if cells == header or not "".join(cells).strip("-:= ") or _is_comment(cells, named):
            continue
        if any(cells[len(header) :]) or (delimiter == "," and any(cells[named:])):
            hint = '; put a number with commas in quotes, as in "125,000,000"' * (delimiter == ",")
            raise BadInput(f"{path}, line {line}: {len(cells)} cells under {named} column names{hint}")
        rows.append((line, cells + [""] * (len(header) - len(cells))))
    return Table(header, rows, delimiter)


def find_columns(header: Sequence[str], needed: Sequence[str]) -> dict[str, Column]:
    """Our columns, by their own names or else by usual ones."""
    titles, found = [_title(each) for each in header], {}
    for name, aliases in _ALIASES.items():
        places = [index for index, (title, _) in enumerate(titles) if title == name]
        places = places or [index for index, (title, _) in enumerate(titles) if title in aliases.split()]
        if len(places) == 1:
            found[name] = Column(places[0], titles[places[0]][1] if name in ("params", "tokens") else 1)
        elif places and name in needed:
            both = " and ".join(repr(header[index]) for index in places)
            raise BadInput(f"the columns {both} could each be {name}; leave that name to one of them")
    if missing := [name for name in needed if name not in found]:
        present = ", ".join(repr(title[:40]) for title in header[:20] if title)
        raise BadInput(f"no column for {' or '.join(missing)} among {present}; add or rename one")
    return found


def _title(text: str) -> tuple[str, int]:
    words = re.findall(r"[^\W_]+", text.lower())
    scale = SCALES.get(words[-1]) if len(words) > 1 else None
    if scale:
        words = words[: -2 if words[-2] == "in" else -1]
    elif power := re.search(r"[(\[]\s*[x\xd7]?\s*(?:1e|10\^)(\d\d?)\s*[)\]]", text.lower()):
        scale = 10 ** int(power[1])
    bare = re.findall(r"[^\W_]+", re.split(r"[(\[]", text.lower())[0])
    return "".join(bare if len(bare) < len(words) else words), scale or 1


def _likeness(line: str, delimiter: str) -> tuple[int, bool]:
    """How many of our columns the line names. A sentence that names as many loses to a real header."""
    try:
        titles = {_title(cell)[0] for cell in next(csv.reader([line], delimiter=delimiter), [])}
    except csv.Error:
        return 0, False
    named = sum(not titles.isdisjoint([name, *aliases.split()]) for name, aliases in _ALIASES.items())
    return named, delimiter != " " and not line.startswith("#")


def _is_comment(cells: Sequence[str], columns: int) -> bool:
    """A run may be called #3."""
    return cells[0].startswith("#") and (len(cells) < columns or not re.match(r"#\d", cells[0]))


def _records(lines: list[str], start: int, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    text = [line.strip() + "\n" if delimiter == " " else line for line in lines[start:]]
    reader, line = csv.reader(text, delimiter=delimiter, skipinitialspace=True), start + 1
    try:
        for cells in reader:
            # A quote that is left open swallows the rows below it.
            if any("\n" in cell and cell.count(delimiter) > 3 and delimiter != " " for cell in cells):
                raise csv.Error("a quote is not closed")
            yield line, [cell.strip() for cell in cells]
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise BadInput(f"{path}, line {line}: {error}; check the quotes on that line") from None
