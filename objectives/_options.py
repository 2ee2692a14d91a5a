"""The base of the pydantic models that check an objective's options."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from nas import BadInput
from nas.units import format_quantity, parse_count, parse_quantity

Count = Annotated[int, BeforeValidator(parse_count)]
Number = Annotated[float, BeforeValidator(lambda value: parse_quantity(value, ""))]


class Options(BaseModel):
    """A field's description completes the error "give ...". The defaults are in `@nas.objective`."""

    @classmethod
    def read(cls, options: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            if problem["type"] == "value_error":
                cause = problem["ctx"]["error"]
            else:
                cause = f"give {cls.model_fields[name].description}, not {options.get(name)!r}"
            raise BadInput(f"option {name}: {cause}") from None

    @classmethod
    def check(cls, options: Mapping[str, Any]) -> None:
        cls.read(options)


def count_field(least: int, most: int) -> Any:
    return Field(ge=least, le=most, description=f"a whole number from {least:,} to {most:,}")


def quantity_field(least: float, most: float, unit: str = "") -> Any:
    low, high = format_quantity(least, unit), format_quantity(most, unit)
    return Field(ge=least, le=most, description=f"a value from {low} to {high}")
