"""Knobs: the values that a space lets the sampler choose."""

import random
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from nas.arguments import check_fields, plain
from nas.errors import BadInput, brief, unknown
from nas.units import parse_quantity, parse_ratio

Value = bool | int | float | str
# The length of a range of whole numbers must fit in 63 bits.
MAX_WHOLE = 10**18


@dataclass(frozen=True)
class Range:
    """Any number from `low` to `high`; whole numbers if both are. An `optional` knob is used only if set."""

    low: float
    high: float
    log: bool = False
    optional: bool = False

    def __post_init__(self) -> None:
        vars(self).update(low=plain(self.low), high=plain(self.high))
        check_fields(self, "log", "optional")
        if not (_is_number(self.low) and _is_number(self.high) and self.low <= self.high):
            raise BadInput(
                f"a range is two numbers, the lower first, not [{brief(self.low)}, {brief(self.high)}]"
            )
        if self.log and self.low <= 0:
            raise BadInput(f"a range on a log scale starts above zero, not at {self.low}")

    @property
    def whole(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)

    @property
    def options(self) -> Sequence[Value] | None:
        """Every value, if they can be listed."""
        return range(int(self.low), int(self.high) + 1) if self.whole else None

    def at(self, share: float) -> float:
        """The value that lies `share` of the way through the range."""
        low, high = (self.low - 0.5, self.high + 0.5) if self.whole else (self.low, self.high)
        value = low * (high / low) ** share if self.log else low + (high - low) * share
        return min(max(round(value) if self.whole else value, self.low), self.high)

    def draw(self, rng: random.Random) -> Value:
        return self.at(rng.random())

    def __contains__(self, value: Value) -> bool:
        return not isinstance(value, str) and self.low <= value <= self.high

    def __str__(self) -> str:
        return f"{self.low:g} to {self.high:g}"


@dataclass(frozen=True)
class Choice:
    """One of `options`; a single one is a fixed value. A spec may choose only from `allowed`, if given."""

    options: Sequence[Value]
    allowed: Sequence[Value] = field(default=(), kw_only=True)
    optional: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        check_fields(self, "optional")
        options = _listed(self.options)
        if not isinstance(options, list | tuple | range) or not options:
            raise BadInput(f"choices must be a list of at least one value, not {brief(options)}")
        if not all(map(_is_value, options)):
            raise BadInput(f"choices must be numbers, words, true or false, not {brief(options)}")
        vars(self)["options"] = tuple(dict.fromkeys(options))
        allowed = () if self.allowed is None else _listed(self.allowed)
        if (
            not isinstance(allowed, Collection)
            or isinstance(allowed, str | bytes)
            or not all(map(_is_value, allowed))
        ):
            raise BadInput(f"allowed must be a list of values, not {brief(allowed)}")
        vars(self)["allowed"] = allowed

    def draw(self, rng: random.Random) -> Value:
        return rng.choice(self.options)

    def __contains__(self, value: Value) -> bool:
        return value in self.options

    def __str__(self) -> str:
        return ", ".join(f"{value:g}" if isinstance(value, float) else str(value) for value in self.options)


Knob = Range | Choice


def _listed(values: Any) -> Any:
    """A list, tuple or array with Python's own values in place of NumPy's; anything else as it is."""
    values = plain(values)
    return type(values)(map(plain, values)) if type(values) in (list, tuple) else values


def _is_value(value: object) -> bool:
    return isinstance(value, str | bool) or _is_number(value)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= sys.float_info.max


def _spelled_number(value: Any) -> Any:
    """The number in a text such as `4k`, `8/3`, or `3e-1` (text to YAML); anything else as it is."""
    with suppress(BadInput):
        if isinstance(value, str):
            number = parse_ratio(value) if "/" in value else parse_quantity(value, "")
            return int(number) if number.is_integer() else number
    return value


def as_knob(written: object) -> Knob:
    """A knob from the way a spec writes it: one value, a pair, or `{choices = [...]}`."""
    written = _listed(written)
    if isinstance(written, Range | Choice):
        return written
    if isinstance(written, Mapping) and set(written) == {"choices"}:
        return Choice(written["choices"])
    if isinstance(written, list | tuple) and len(written) == 2:
        low, high = map(_spelled_number, written)
        if _is_number(low) and _is_number(high):
            return Range(low, high)
    if isinstance(written, Value):
        return Choice([written])
    raise BadInput(f"write one value, a range like [2, 8], or {{choices = [...]}}, not {brief(written)}")


def conform(given: Knob, default: Knob) -> Knob:
    """The spec's knob, with its values checked and cast to the type of the space's default."""
    ends = (given.low, given.high) if isinstance(given, Range) else given.options
    values = [_cast(value, default) for value in ends]
    if isinstance(given, Choice) or values[0] == values[1]:
        return Choice(values)
    low, high = values
    assert not isinstance(low, str) and not isinstance(high, str)
    return Range(low, high, log=isinstance(default, Range) and default.log)


def _cast(value: Value, default: Knob) -> Value:
    examples = (default.low, default.high) if isinstance(default, Range) else default.options
    if isinstance(default, Choice) and default.allowed and value not in default.allowed:
        raise unknown("value", value, map(str, default.allowed))
    if not all(map(_is_number, examples)):
        if type(value) not in {type(example) for example in examples}:
            raise BadInput(f"{brief(value)} is not a value like {examples[0]!r}")
        return value
    if isinstance(value := _spelled_number(value), str | bool):
        raise BadInput(f"{brief(value)} is not a number")
    if isinstance(default, Range) and default.log and value <= 0:
        raise BadInput(f"must be above zero, not {value}")
    if not all(isinstance(example, int) for example in examples):
        return float(value)
    if abs(value) > MAX_WHOLE:
        raise BadInput(f"must be at most {MAX_WHOLE:.0e} in size, not {value:.3g}")
    if value != int(value):
        raise BadInput(f"{value} is not a whole number")
    return int(value)
