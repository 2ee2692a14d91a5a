"""Pydantic's findings as short sentences that name the key and what to try."""

import re
from collections.abc import Iterator
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError

from nas.errors import unknown

_MOST = 5


def explain(error: ValidationError, root: type[BaseModel]) -> str:
    problems = list(dict.fromkeys(_sentence(each, root) for each in error.errors()))
    # A list with a bad item is also reported as too short, which says nothing new.
    problems = [each for each in problems if "after validation" not in each] or problems
    more = [f"and {len(problems) - _MOST} more"] if len(problems) > _MOST else []
    return "\n".join(problems[:_MOST] + more).replace(" after validation", "")


def _sentence(problem: Any, root: type[BaseModel]) -> str:
    place = [str(part) for part in problem["loc"] if isinstance(part, str)]
    key, value = ".".join(place), problem["input"]
    match problem["type"]:
        case "extra_forbidden":
            known = list(_keys(root, place[1] if len(place) > 2 else "NAME"))
            elsewhere = [each for each in known if each.rpartition(".")[2] == place[-1]]
            if elsewhere:
                return f"unknown key {key!r}; did you mean {elsewhere[0]!r}?"
            table = key.rpartition(".")[0]
            siblings = [each.rpartition(".")[2] for each in known if each.rpartition(".")[0] == table]
            return f"{f'{table}: ' if table else ''}{unknown('key', place[-1], siblings)}"
        case "literal_error":
            text = str(unknown("value", value, re.findall("'([^']*)'", problem["ctx"]["expected"])))
        case "value_error":
            text = str(problem["ctx"]["error"])
        case "model_type" | "dict_type":
            text = f"expected a table of keys, not {_short(value)}"
        case "too_short" | "too_long":
            text = problem["msg"].replace("Tuple", "the list").replace("Value", "the list")
        case _:
            text = f"{problem['msg'].replace('Input ', '').replace('tuple', 'list')}, not {_short(value)}"
    return f"{key}: {text}" if key else text


def _short(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _keys(model: type[BaseModel], name: str) -> Iterator[str]:
    """Every dotted key, with `name` for that of a profile or an objective."""
    for key, field in model.model_fields.items():
        yield key
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                prefix = f"{key}.{name}" if get_origin(field.annotation) is dict else key
                yield from (f"{prefix}.{inner}" for inner in _keys(kind, name))
