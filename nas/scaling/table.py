"""Reading a table of runs: the header and rows of a CSV file, its columns, and the numbers in its cells."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import NamedTuple

from nas.errors import BadInput
from nas.text import read_text
from nas.units import split_number

_ALIASES = {
    "depth": "layers nlayer nlayers numlayers numhiddenlayers",
    "width": "dmodel hiddensize hiddendim nembd modeldim",
    "params": "parameters nparams numparams numparameters totalparams paramcount parametercount",
    "tokens": "ntokens numtokens traintokens trainingtokens tokensseen totaltokens",
    "loss": "valloss validloss validationloss evalloss testloss finalloss",
}
_SCALES = {
    name: 10**power
    for power, names in {
        3: "k thousand thousands",
        6: "m mn mio million millions",
        9: "b g bn billion billions",
        12: "t tn trillion trillions",
    }.items()
    for name in names.split()
}
# For each column: the least and the greatest value that makes sense, and an example.
_LIMITS = {
    "depth": (1, 1e5, "12"),
    "width": (2, 1e7, "768"),
    "params": (100, 1e16, "125M, 1.25e8 or 125,000,000"),
    "tokens": (1000, 1e19, "2.5B, 2.5e9 or 2,500,000,000"),
    "loss": (1e-6, 1e6, "3.21"),
}
_DELIMITERS = ",;\t| "
_TITLE_LINES = 50
_MAX_BYTES = 64 * 2**20

_LOOKALIKES = str.maketrans("\xa0\u202f\u2009\u2019\u2212", "   '-")
_SWAP_MARKS = str.maketrans(",.", ".,")
_GROUP_SEPARATOR = re.compile(r"(?<=\d)[' _](?=\d)")
_INDIAN_GROUPS = re.compile(r"^[+-]?[1-9]\d?(,\d\d)+,\d{3}(?![\d,])")


class Column(NamedTuple):
    """Where a column is, and the unit in its title, as in `params (M)`."""

    place: int
    scale: int


class Table(NamedTuple):
    header: list[str]
    rows: list[tuple[int, list[str]]]
    delimiter: str


def read_table(path: Path) -> Table:
    """Read a CSV file. The header is the line with the most known columns. Rows have their line numbers."""
    lines = io.StringIO(read_text(path, _MAX_BYTES)).readlines()
    if not any(line.strip() for line in lines):
        raise BadInput(f"{path} is empty; it should hold a header and a row for each run")
    start, delimiter = max(
        product(range(min(len(lines), _TITLE_LINES)), _DELIMITERS),
        key=lambda place: _header_score(lines[place[0]], place[1]),
    )
    if _header_score(lines[start], delimiter)[0] < 2:
        raise BadInput(f"{path} has no header; its first line should be like depth,width,params,tokens,loss")
    records = _records(lines, start, delimiter, path)
    _, header = next(records)
    rows, named = [], max(index for index, title in enumerate(header) if title) + 1
    for line, cells in records:
        # Concatenated files repeat the header, and Markdown has a line of dashes under it.
        if cells == header or not "".join(cells).strip("-:= ") or _is_comment(cells, named):
            continue
        if any(cells[len(header) :]) or (delimiter == "," and any(cells[named:])):
            hint = '; put a number with commas in quotes, as in "125,000,000"' if delimiter == "," else ""
            raise BadInput(f"{path}, line {line}: {len(cells)} cells under {named} column names{hint}")
        rows.append((line, cells + [""] * (len(header) - len(cells))))
    return Table(header, rows, delimiter)


def find_columns(header: Sequence[str], needed: Sequence[str]) -> dict[str, Column]:
    """Locate the known columns, by their own names or else by an alias."""
    titles, found = [_title(cell) for cell in header], {}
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


def read_cell(text: str, column: str, scale: int = 1) -> dict[str, float]:
    """A cell's value for each decimal mark that gives a plausible one. `scale` is the header's unit."""
    least, most, example = _LIMITS[column]
    # A leading apostrophe, or ="...", makes a spreadsheet keep a cell as text.
    plain = text.translate(_LOOKALIKES).strip().lstrip("'=").strip('"')
    if not plain:
        raise BadInput(f"{column} is empty; fill it in, or remove the row")
    found = {}
    for mark, spelling in ((".", plain), (",", plain.translate(_SWAP_MARKS))):
        spelling = _GROUP_SEPARATOR.sub(",", spelling)
        # A loss is too small to have thousands.
        if column == "loss" and "," in spelling:
            continue
        spelling = _INDIAN_GROUPS.sub(lambda groups: groups[0].replace(",", ""), spelling)
        with suppress(BadInput):
            number, suffix = split_number(spelling, example)
            if not suffix or (suffix in _SCALES and column != "loss"):
                found[mark] = float(number * _SCALES.get(suffix, scale))
    if not found:
        raise BadInput(f"cannot read {column} {text.strip()[:64]!r}; write it like {example}")
    if plausible := {mark: value for mark, value in found.items() if _is_plausible(value, column)}:
        return plausible
    value = next(iter(found.values()))
    if value <= 0:
        raise BadInput(f"{column} must be above zero, not {text.strip()}")
    cause = "too large" if value > most else "too small" if value < least else "not a whole number"
    if value < least and column in ("params", "tokens"):
        fix = f"if it is in millions or billions, head the column '{column} (M)' or '{column} (B)'"
    else:
        fix = f"write it like {example}"
    raise BadInput(f"{column} {text.strip()} is {cause}; {fix}")


def _is_plausible(value: float, column: str) -> bool:
    least, most, _ = _LIMITS[column]
    # A width may be the mean of a schedule, but 2.048 is not.
    whole = column == "depth" or (column == "width" and value < 16)
    return least <= value <= most and (value.is_integer() or not whole)


def _title(text: str) -> tuple[str, int]:
    """A column title without punctuation and unit, and the unit: `Params (M)` gives params and 10**6."""
    words = re.findall(r"[^\W_]+", text.lower())
    scale = _SCALES.get(words[-1]) if len(words) > 1 else None
    if scale:
        words = words[: -2 if words[-2] == "in" else -1]
    elif power := re.search(r"[(\[]\s*[x\xd7]?\s*(?:1e|10\^)(\d\d?)\s*[)\]]", text.lower()):
        scale = 10 ** int(power[1])
    bare = re.findall(r"[^\W_]+", re.split(r"[(\[]", text.lower())[0])
    return "".join(bare if len(bare) < len(words) else words), scale or 1


def _header_score(line: str, delimiter: str) -> tuple[int, bool]:
    """How many known columns the line names, and as a tie-break whether it is neither prose nor a comment."""
    try:
        titles = {_title(cell)[0] for cell in next(csv.reader([line], delimiter=delimiter), [])}
    except csv.Error:
        return 0, False
    named = sum(not titles.isdisjoint([name, *aliases.split()]) for name, aliases in _ALIASES.items())
    return named, delimiter != " " and not line.startswith("#")


def _is_comment(cells: Sequence[str], columns: int) -> bool:
    """Whether a row is a comment, rather than a run with a name such as #3."""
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
