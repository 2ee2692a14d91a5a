"""The limits on what a spec holds, whether it comes from a file, from Python or over HTTP."""

import math
import re
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from nas.arguments import plain
from nas.errors import BadInput

MAX_DEPTH = 32
# A few lines of YAML aliases, or of Python, can stand for billions of values.
MAX_VALUES = 1_000_000
MAX_CHARACTERS = 4_000_000
_SURROGATE = re.compile("[\ud800-\udfff]")


class _Copy(NamedTuple):
    value: Any
    values: int = 1
    characters: int = 0


def plain_values(data: object, *place: str) -> Any:
    """A copy with Python's values in place of NumPy's. Raises BadInput, naming the key, past a limit."""
    # A table or list that appears many times is read once. Holding on to it keeps its id from being reused.
    seen: dict[tuple[int, int], tuple[object, _Copy]] = {}

    def copy(given: object, place: tuple[str, ...], depth: int) -> _Copy:
        if (id(given), depth) in seen:
            return seen[id(given), depth][1]
        value = plain(given)
        if not isinstance(value, list | tuple | range | Mapping):
            return _scalar(value, place)
        if depth > MAX_DEPTH:
            raise _refusal(place, f"nested more than {MAX_DEPTH} levels deep; flatten it")
        if isinstance(value, Mapping):
            keys = [_scalar(plain(key), place).value for key in value]
            items = [copy(value[key], (*place, str(key)), depth + 1) for key in keys]
            copied: object = {key: item.value for key, item in zip(keys, items, strict=True)}
        else:
            _check_size(place, len(value[: MAX_VALUES + 1]), 0)
            items = [copy(item, place, depth + 1) for item in value]
            copied = [item.value for item in items]
        result = _Copy(copied, 1 + sum(item.values for item in items), sum(item.characters for item in items))
        _check_size(place, result.values, result.characters)
        seen[id(given), depth] = given, result
        return result

    return copy(data, place, 0).value


def _scalar(value: object, place: tuple[str, ...]) -> _Copy:
    if isinstance(value, str):
        if _SURROGATE.search(value):
            raise _refusal(place, "the text is not valid Unicode; check its encoding")
        return _Copy(value, characters=len(value))
    if isinstance(value, float) and not math.isfinite(value):
        raise _refusal(place, f"should be a finite number, not {value}")
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise _refusal(place, "the number has hundreds of digits; shorten it")
    return _Copy(value)


def _check_size(place: tuple[str, ...], values: int, characters: int) -> None:
    if values > MAX_VALUES:
        raise _refusal(place, f"a spec holds at most {MAX_VALUES:,} values")
    if characters > MAX_CHARACTERS:
        raise _refusal(place, f"a spec holds at most {MAX_CHARACTERS:,} characters")


def _refusal(place: tuple[str, ...], problem: str) -> BadInput:
    return BadInput(f"{'.'.join(place[:3])}: {problem}" if place else problem)
