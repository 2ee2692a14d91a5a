"""Checking the arguments of public functions against their annotations.

This needs no library, since the model and the trainer run where only PyTorch is installed.
"""

import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from functools import cache, wraps
from numbers import Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, ForwardRef, Literal, Protocol, TypeVar, Union, cast, get_args, get_origin

from nas.errors import BadInput, brief, explain_bad_path, unknown

T = TypeVar("T", bound=Callable[..., Any])

_WORDS = {
    NoneType: "None",
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "a string",
    Path: "a path",
    os.PathLike: "a path",
    Callable: "a function",
    Mapping: "a dict",
    type: "a class",
}
_LISTS = (Iterable, Sequence, list, tuple)


class _Mismatch(Exception):
    """A value is not of the annotated type."""


def plain(value: Any) -> Any:
    """A NumPy scalar as Python's own, and an array as a list of those. Anything else stays as it is."""
    if type(value).__module__ != "numpy" or not hasattr(value, "dtype"):
        return value
    if value.ndim:
        return [plain(item) for item in value]
    # By way of its text, float32's 0.1 stays 0.1 and does not become 0.10000000149.
    return float(str(value)) if value.dtype.kind == "f" else value.item()


def checked(target: T) -> T:
    """Make a function, or a class's constructor, raise BadInput for an argument of the wrong type.

    NumPy values become Python's own, a whole float serves as an int, and any iterable but a string serves
    as a list. An annotation in quotes is not checked.
    """
    if isinstance(target, type):
        target.__init__ = checked(target.__init__)  # type: ignore[misc]
        return cast(T, target)
    parameters = inspect.signature(target).parameters
    positional = [parameter for parameter in parameters.values() if parameter.kind < parameter.VAR_POSITIONAL]

    @wraps(target)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = list(map(_argument, positional, args))
        for name in kwargs.keys() & parameters.keys():
            kwargs[name] = _argument(parameters[name], kwargs[name])
        try:
            return target(*given, *args[len(given) :], **kwargs)
        except (OSError, BadInput) as error:
            explain_bad_path(error)
            raise

    return cast(T, call)


def check_fields(instance: Any, *names: str) -> None:
    """Check and convert some of a dataclass's fields, or all of them, as `checked` does arguments."""
    parameters = _parameters(instance.__class__)
    for name in names or parameters:
        vars(instance)[name] = _argument(parameters[name], getattr(instance, name))


@cache
def _parameters(target: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(target).parameters


def unchecked(value: Any) -> Any:
    """The function that `checked` wrapped. Anything else stays as it is."""
    is_checked = inspect.isfunction(value) and value.__globals__ is globals()
    return vars(value).get("__wrapped__", value) if is_checked else value


def _argument(parameter: inspect.Parameter, value: Any) -> Any:
    kind = parameter.annotation
    if kind is parameter.empty or value is parameter.default:
        return value
    if value is None and parameter.default is False:
        return False
    if isinstance(value, str) and "\0" in value:
        raise BadInput(f"{parameter.name} holds a NUL character; remove it")
    try:
        return _convert(value, kind)
    except _Mismatch:
        for option in (kind, *get_args(kind)):
            if get_origin(option) is Literal and isinstance(value, str):
                raise unknown(parameter.name, value, get_args(option)) from None
        raise BadInput(f"{parameter.name} must be {_describe(kind)}, not {brief(value)}") from None


def _convert(value: Any, kind: Any) -> Any:
    """The value as the annotated type. Raises _Mismatch if it is not one."""
    if kind is Any or (type(value) is kind and (kind is not int or abs(value) <= sys.float_info.max)):
        return value
    if kind in (bool, int, float, str):
        return _scalar(plain(value), kind)
    origin, inner = get_origin(kind) or kind, get_args(kind)
    if origin in (Union, UnionType):
        for option in inner:
            try:
                return _convert(value, option)
            except _Mismatch:
                continue
    elif origin is Literal:
        if isinstance(value, str) and value in inner:
            return plain(value)
    elif origin in (Path, os.PathLike):
        if isinstance(value, str | os.PathLike) and isinstance(os.fspath(value), str):
            return Path(value)
    elif origin is Mapping:
        if isinstance(value, Mapping):
            return {_convert(key, inner[0]): _convert(item, inner[1]) for key, item in value.items()}
    elif origin is tuple and ... not in inner:
        if isinstance(value, list | tuple) and len(value) == len(inner):
            return tuple(map(_convert, value, inner))
    elif origin in _LISTS:
        if isinstance(items := plain(value), Iterable) and not isinstance(items, str | bytes):
            converted = [item if type(item) is inner[0] else _convert(item, inner[0]) for item in items]
            return tuple(converted) if origin is tuple or isinstance(value, tuple) else converted
    elif _is_instance(value, origin):
        return value
    raise _Mismatch


def _scalar(value: Any, kind: type) -> Any:
    if kind is str:
        if isinstance(value, str):
            return value
    elif kind is bool:
        if isinstance(value, int) and value in (0, 1):
            return bool(value)
    elif isinstance(value, Real | Decimal) and not isinstance(value, bool):
        if isinstance(value, int):
            if abs(value) <= sys.float_info.max:
                return value
        elif kind is float:
            return float(value)
        elif float(value).is_integer():
            return int(float(value))
    raise _Mismatch


def _is_instance(value: object, kind: Any) -> bool:
    if isinstance(kind, TypeVar):
        return _is_instance(value, kind.__bound__ or object)
    if isinstance(kind, str | ForwardRef):
        return True
    if isinstance(value, type) and Protocol in kind.__mro__:  # a class has its instances' methods too
        return False
    if hasattr(kind, "forward"):  # a model may come wrapped in another module, as by torch.compile
        return hasattr(value, "forward") and not isinstance(value, type)
    return isinstance(value, kind)


def _describe(kind: Any) -> str:
    origin, inner = get_origin(kind) or kind, get_args(kind)
    if isinstance(kind, TypeVar):
        return _describe(kind.__bound__)
    if origin in (Union, UnionType):
        return " or ".join(dict.fromkeys(map(_describe, inner)))
    if origin is Literal:
        return " or ".join(map(repr, inner))
    if origin is tuple and ... not in inner:
        return f"({', '.join(map(_describe, inner))})"
    if origin in _LISTS:
        return f"a list (each item {_describe(inner[0])})"
    if origin is Mapping and inner[1] not in (Any, object):
        return f"a dict (each key {_describe(inner[0])}, each value {_describe(inner[1])})"
    name = origin.__name__
    return _WORDS.get(origin) or f"{'an' if name[0] in 'AEIOU' else 'a'} {name}"
