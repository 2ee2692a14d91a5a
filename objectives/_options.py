"""Reading an objective's options. Each reader refuses a bad value by the option's name."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from nas import BadInput
from nas.units import format_quantity, parse_count, parse_quantity

Options = Mapping[str, Any]


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise BadInput(f"option {name}: {error}") from None


def count(options: Options, name: str, least: int, most: int) -> int:
    with _naming(name):
        value = parse_count(options[name])
        if not least <= value <= most:
            raise BadInput(f"give a whole number from {least:,} to {most:,}, not {options[name]!r}")
    return value


def quantity(options: Options, name: str, least: float, most: float, unit: str = "") -> float:
    """A number in `unit`. One in bytes is a rate, and may end in `/s`."""
    text = str(options[name]).strip().removesuffix("/s" if unit == "bytes" else "")
    with _naming(name):
        if unit == "bytes" and text.endswith("b"):
            raise BadInput(f"{options[name]!r} could mean bits; give bytes a second, like 50GB/s")
        value = parse_quantity(text, unit)
        if not least <= value <= most:
            low, high = format_quantity(least, unit), format_quantity(most, unit)
            raise BadInput(f"give a value from {low} to {high}, not {options[name]!r}")
    return value


def flag(options: Options, name: str) -> bool:
    value = options[name]
    if not isinstance(value, bool):
        raise BadInput(f"option {name}: give true or false, not {value!r}")
    return value
