"""The numbers in the cells of a table of runs, however they are written."""

import re
from contextlib import suppress
from numbers import Integral, Real

from nas.errors import BadInput
from nas.units import split_number

SCALES = {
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
# What trackers write for the loss of a run that diverged, or for a key that a run did not log.
_NO_VALUE = {"", "-", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "inf", "infinity"}

_LOOKALIKES = str.maketrans("\xa0\u202f\u2009\u2019\u2212", "   '-")
_SWAP_MARKS = str.maketrans(",.", ".,")
_GROUP_SEPARATOR = re.compile(r"(?<=\d)[' _](?=\d)")
_INDIAN_GROUPS = re.compile(r"^[+-]?[1-9]\d?(,\d\d)+,\d{3}(?![\d,])")
_NUMBER_START = re.compile(r"""[\s'="]*[+-]?[.,]?\d""")


def is_blank(cell: object) -> bool:
    return str(cell).strip().lower() in _NO_VALUE


def has_number(cell: object) -> bool:
    """Whether a cell starts like a number."""
    return _NUMBER_START.match(str(cell)) is not None


def read_cell(cell: object, column: str, scale: int = 1) -> dict[str, float]:
    """A cell's value for each decimal mark that gives a plausible one. `scale` is the header's unit."""
    least, most, example = _LIMITS[column]
    # In scientific notation, a float such as 85.333 cannot be taken for 85,333.
    text = f"{float(cell):.17e}" if isinstance(cell, Real) and not isinstance(cell, Integral) else str(cell)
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
            if not suffix or (suffix in SCALES and column != "loss"):
                found[mark] = float(number * SCALES.get(suffix, scale))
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
