"""Pairs of input and output, in tab-separated files as COGS and the GeoQuery splits have them."""

import re
from pathlib import Path
from typing import NamedTuple

from nas import BadInput
from nas.text import read_text

MAX_BYTES = 64 * 2**20
MAX_WORDS = 1024  # in one pair

_FORM = "each line is an input, a tab, an output, and optionally a tab and a case"
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_INPUT = re.compile(r"(input|source|src|sentence|question|utterance|text)s?", re.IGNORECASE)
_OUTPUT = re.compile(r"(output|target|tgt|logical.?form|lf|program|query|parse|mr|funql)s?", re.IGNORECASE)


class Pair(NamedTuple):
    source: str
    target: str
    case: str = ""


def read_pairs(path: Path) -> list[Pair]:
    """A file's pairs, with single spaces between words. Blank lines and a header are skipped."""
    lines = enumerate(read_text(path, MAX_BYTES).split("\n"), 1)
    rows = [(number, cells) for number, line in lines if (cells := _cells(line))]
    if rows and _is_header(rows[0][1]):
        number, names = rows.pop(0)
        if not (_INPUT.fullmatch(names[0]) and _OUTPUT.fullmatch(names[1])):
            raise BadInput(f"{path}, line {number}: the columns are {', '.join(names[:4])}; {_FORM}")
    if not rows:
        raise BadInput(f"{path} holds no pairs; {_FORM}")
    first, first_cells = rows[0]
    for number, cells in rows:
        if problem := _problem(cells, len(first_cells), first):
            raise BadInput(f"{path}, line {number}: {problem}")
    pairs = [Pair(*cells) for _, cells in rows]
    sources, _, cases = (len(set(column)) for column in zip(*pairs, strict=True))
    if cases > sources:
        raise BadInput(f"{path} has more cases than inputs, so its columns seem out of order; {_FORM}")
    return pairs


def _is_header(cells: list[str]) -> bool:
    return any(map(_INPUT.fullmatch, cells)) and any(map(_OUTPUT.fullmatch, cells))


def _cells(line: str) -> list[str]:
    cells = [" ".join(_unquoted(cell.strip()).split()) for cell in line.split("\t")]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _unquoted(cell: str) -> str:
    quoted = _QUOTED.fullmatch(cell)
    return quoted[1].replace('""', '"') if quoted else cell


def _problem(cells: list[str], columns: int, first: int) -> str | None:
    if len(cells) == 1:
        return f"no tab and output follow {cells[0][:40]!r}; {_FORM}"
    if len(cells) > 3:
        return f"there are {len(cells)} columns; {_FORM}"
    if not all(cells):
        return f"the {'output' if cells[0] else 'input'} is empty; {_FORM}"
    if len(cells) != columns:
        return (
            f"there are {len(cells)} columns, and {columns} on line {first}; give all lines a case, or none"
        )
    if (words := len(cells[0].split()) + len(cells[1].split())) > MAX_WORDS:
        return f"the pair has {words:,} words, and the limit is {MAX_WORDS:,}; remove it"
    return None
