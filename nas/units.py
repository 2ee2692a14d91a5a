"""Counts and quantities as people write them: `125M`, `20ms`, `2MiB`, `3%`."""

import math
import re
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction

from nas.arguments import checked, plain
from nas.errors import BadInput, brief, unknown

__all__ = ["DTYPE_BYTES", "format_quantity", "parse_count", "parse_quantity", "parse_rate"]

_NUMBER = re.compile(
    r"""\s*(?P<number>[+-]?
        (?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+(?:_\d+)*)(?:\.\d*)?|\.\d+)
        (?:[eE][+-]?0?\d{1,2})?)
        \s*(?P<suffix>[^\s\d.,_+-]\S*)?\s*""",
    re.VERBOSE | re.ASCII,
)
_MAX_LENGTH = 64

_COUNTS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_SECONDS = {
    "ns": "1e-9",
    "us": "1e-6",
    "µs": "1e-6",
    "μs": "1e-6",
    "ms": "1e-3",
    "s": 1,
    "min": 60,
    "h": 3600,
}
_BYTES = {"b": 1, "bytes": 1} | {
    prefix + ending: base**power
    for power, prefix in enumerate("kmgt", 1)
    for ending, base in (("b", 1000), ("ib", 1024))
}
_DURATIONS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}

# The half-width of a 90% interval, in standard deviations, if those are known exactly.
NORMAL_MARGIN = 1.645

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float8": 1}


def dtype_bytes(dtype: str) -> int:
    if dtype not in DTYPE_BYTES:
        raise unknown("dtype", dtype, DTYPE_BYTES)
    return DTYPE_BYTES[dtype]


def cache_value_bytes(dtype: str) -> float:
    """A KV cache may also be in llama.cpp's blocks, where 32 values share a 16-bit scale."""
    sizes = DTYPE_BYTES | {"q8_0": 34 / 32, "q4_0": 18 / 32}
    if dtype not in sizes:
        raise unknown("dtype", dtype, sizes)
    return sizes[dtype]


def split_number(value: object, example: str) -> tuple[Decimal, str]:
    """A number and its suffix in lower case. Commas may only group thousands. `example` is for the error."""
    value = plain(value)
    text = str(value) if isinstance(value, str | Decimal | Fraction) else brief(value)
    match = _NUMBER.fullmatch(text) if len(text) <= _MAX_LENGTH else None
    if match is None:
        raise BadInput(f"cannot read {text[:_MAX_LENGTH]!r} as a number; write it like {example}")
    return Decimal(match["number"].replace(",", "")), (match["suffix"] or "").lower()


def parse_count(value: object) -> int:
    """A whole number, from `125M`, `125m`, `1.25e8`, `125_000_000` or `125,000,000`."""
    number, suffix = split_number(value, "125M, 1.25e8 or 125,000,000")
    if suffix not in _COUNTS:
        raise BadInput(f"cannot read {value!r} as a count; the suffixes are k, M, B and T")
    number *= _COUNTS[suffix]
    if number != number.to_integral_value():
        raise BadInput(f"{value!r} is not a whole number")
    return int(number)


def parse_fraction(value: object) -> float:
    """A share between 0 and 1, from `3%` or `0.03`."""
    number, suffix = split_number(value, '"3%" or 0.03')
    share = number / 100 if suffix == "%" else number
    if suffix not in ("", "%") or not 0 <= share <= 1:
        raise BadInput(f'{value!r} is not between 0 and 100%; write it like "3%" or 0.03')
    return float(share)


def parse_ratio(value: object, name: str = "the ratio") -> float:
    """A finite number, from `3.5` or `8/3`. `name` is for the error."""
    above, slash, below = str(value).partition("/")
    with suppress(ValueError, ZeroDivisionError):
        if math.isfinite(ratio := float(above) / float(below if slash else 1)):
            return ratio
    raise BadInput(f"cannot read {name} {brief(value)}; write it like 3.5 or 8/3")


def parse_duration(value: object) -> float:
    """Seconds, from `90`, `90s`, `30m`, `8h` or `2d`."""
    number, suffix = split_number(value, "90s, 30m or 8h")
    if suffix not in _DURATIONS or number <= 0:
        raise BadInput(f"{value!r} is not a length of time; write it like 90s, 30m or 8h")
    return float(number * _DURATIONS[suffix])


@checked
def parse_quantity(value: object, unit: str) -> float:
    """A value in `unit`. A bare number is already in it; `2MiB` or `5us` is converted."""
    number, suffix = split_number(value, "5ms, 2MiB or 1.5")
    if suffix in ("", unit.lower()):
        return float(number)
    for scales in (_SECONDS, _BYTES):
        if unit.lower() in scales:
            if suffix in scales:
                return float(number * Decimal(str(scales[suffix])) / Decimal(str(scales[unit.lower()])))
            break
    else:
        if suffix in _COUNTS:
            return float(number * _COUNTS[suffix])
        if suffix == "%":
            return float(number / 100)
    raise BadInput(f"{value!r} cannot be converted to {unit or 'a plain number'}")


def parse_rate(value: object) -> float:
    """Bytes per second, from `50GB/s` or `50GB`."""
    text = str(value).strip().removesuffix("/s")
    if text.endswith("b"):
        raise BadInput(f"{value!r} could mean bits; give bytes a second, like 50GB/s")
    return parse_quantity(text, "bytes")


def format_count(count: float) -> str:
    """Three significant digits and a suffix: `99.8k`, `8.03B`."""
    rounded = float(f"{count:.3g}")
    for suffix, scale in (("P", 1e15), ("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if abs(rounded) >= scale:
            return f"{rounded / scale:.3g}{suffix}"
    return f"{rounded:g}"


def format_duration(seconds: float) -> str:
    """In the largest unit that it has two of: `90 s`, `10 min`, `2.5 h`."""
    unit, scale = ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 120 else ("s", 1)
    return f"{float(f'{seconds / scale:.3g}'):,g} {unit}"


@checked
def format_quantity(value: float, unit: str) -> str:
    """A value with its unit, in binary multiples for bytes."""
    if unit == "bytes":
        for suffix, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
            if abs(value) >= scale:
                return f"{value / scale:.4g} {suffix}"
        return f"{value:.4g} B"
    if unit == "%":
        return f"{format_count(value) if abs(value) >= 1e4 else format(value + 0.0, '.4g')}%"
    return f"{format_count(value) if abs(value) >= 1e4 else format(value, '.4g')} {unit}".rstrip()


def power_above(number: int) -> int:
    """The smallest power of 2 that is at least the number."""
    return 1 << (number - 1).bit_length()


def power_below(number: float) -> int:
    """The largest power of 2 that is at most the number, or else 1."""
    return 1 << (max(1, int(number)).bit_length() - 1)
