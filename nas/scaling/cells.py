"""Numbers as spreadsheets and people write them, with either a decimal point or a decimal comma."""

import re
from decimal import Decimal

from nas.errors import BadInput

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
_CELL = re.compile(r"([+-]?[\d.,' _]*\d[.,]?)(e[+-]?\d{1,3})? ?([a-z]*)", re.ASCII)
_LOOKALIKES = str.maketrans("\xa0\u202f\u2009\u2019\u2212", "   '-")
_MAX_LENGTH = 64


def readings(text: str, column: str, scale: int = 1) -> dict[str, float]:
    """The cell's value under each decimal mark that makes sense of it. `scale` is the header's unit."""
    least, most, example = _LIMITS[column]
    # A leading apostrophe, or ="...", makes a spreadsheet keep a cell as text.
    plain = text.translate(_LOOKALIKES).strip().lower().lstrip("'=").strip('"')
    if not plain:
        raise BadInput(f"{column} is empty; fill it in, or remove the row")
    match, found = _CELL.fullmatch(plain) if len(plain) <= _MAX_LENGTH else None, {}
    if match and (not match[3] or (match[3] in SCALES and column != "loss")):
        for mark in ".,":
            if (digits := _digits(match[1], mark, grouped=column != "loss")) is not None:
                found[mark] = float(Decimal(digits + (match[2] or "")) * SCALES.get(match[3], scale))
    if not found:
        raise BadInput(f"cannot read {column} {text.strip()[:_MAX_LENGTH]!r}; write it like {example}")
    if sound := {mark: value for mark, value in found.items() if _sound(value, column)}:
        return sound
    value = next(iter(found.values()))
    if value <= 0:
        raise BadInput(f"{column} must be above zero, not {text.strip()}")
    cause = "too large" if value > most else "too small" if value < least else "not a whole number"
    hint = f"; if it is in millions or billions, head the column '{column} (M)' or '{column} (B)'"
    raise BadInput(
        f"{column} {text.strip()} is {cause}"
        + (hint if value < least and column in ("params", "tokens") else f"; write it like {example}")
    )


def _digits(text: str, mark: str, grouped: bool) -> str | None:
    """The number in Python's spelling, if it is well formed with this decimal mark."""
    separator = "[,' _]" if mark == "." else "[.' _]"
    # Groups of two are the Indian way.
    groups = rf"|[1-9]\d{{0,2}}(?:{separator}\d{{3}})+|[1-9]\d?(?:{separator}\d\d)+{separator}\d{{3}}"
    if not re.fullmatch(rf"[+-]?(?:\d*{groups * grouped})(?:[{mark}]\d*)?", text):
        return None
    return re.sub(separator, "", text).replace(mark, ".")


def _sound(value: float, column: str) -> bool:
    least, most, _ = _LIMITS[column]
    # A width may be the mean of a schedule, but 2.048 is not.
    whole = column == "depth" or (column == "width" and value < 16)
    return least <= value <= most and (value.is_integer() or not whole)
