"""The JSON form of a dataclass. Pydantic derives it from the fields, as it does the OpenAPI schema."""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, ConfigDict, GetPydanticSchema, PlainSerializer, TypeAdapter

T = TypeVar("T")

# For a dataclass with defaults: its JSON form has those fields too, and its schema should say so.
ALL_FIELDS = ConfigDict(json_schema_serialization_defaults_required=True)
# Adapters are built on first use, since printing a table needs none.
_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


def written_as(form: object, write: Callable[[Any], Any], read: Callable[[Any], Any]) -> GetPydanticSchema:
    """An annotation for a field whose class has a JSON form of its own, of the type `form`."""
    converted = Annotated[form, AfterValidator(read), PlainSerializer(write, return_type=form)]  # type: ignore[valid-type]
    return GetPydanticSchema(lambda _, schema_of: schema_of(converted))


def to_dict(value: object) -> dict[str, Any]:
    return dict(_adapter(type(value)).dump_python(value))


def to_json(value: object) -> bytes:
    """NaN and infinity become null."""
    return _adapter(type(value)).dump_json(value)


def from_json(cls: type[T], text: bytes) -> T:
    """Unknown keys are ignored. Raises ValueError if the text is not the JSON form of this class."""
    value: T = _adapter(cls).validate_json(text)
    return value
