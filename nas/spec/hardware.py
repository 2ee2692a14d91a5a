"""Hardware by its name, or from a user's file."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, model_validator

from nas.errors import BadInput, unknown
from nas.hardware.devices import Calibration, Hardware, known_hardware
from nas.hardware.operations import CONSTANTS
from nas.spec.files import load_table
from nas.spec.schema import Count, Section, ServingSpec, Text
from nas.text import expand_home
from nas.units import parse_quantity, parse_rate, split_number

_SUFFIXES = (".toml", ".json", ".yaml", ".yml")
_DATA_SHEET = ("memory", "memory_bandwidth", "flops")


def _between(least: float, most: float, example: str) -> AfterValidator:
    def check(value: float) -> float:
        if not least <= value <= most:
            raise BadInput(f'no device has {value:.4g}; write it with its unit, like "{example}"')
        return value

    return AfterValidator(check)


def _bytes(value: object) -> float:
    return parse_quantity(value, "bytes")


def _flops(value: object) -> float:
    """Also as data sheets write them: `148 TFLOPS`, or `2.25 PFLOP/s`."""
    text = re.sub(r"(?i)\s*flop(s|/s)?\s*$", "", str(value))
    number, suffix = split_number(text, '"148T"')
    return float(number * 10**15) if suffix == "p" else parse_quantity(text, "")


def _known(name: str) -> str:
    if (found := name.strip().lower()) not in known_hardware():
        raise unknown("hardware", name, known_hardware())
    return found


def _constants(table: dict[str, float]) -> dict[str, float]:
    for name, value in table.items():
        if name not in CONSTANTS:
            raise unknown("constant", name, CONSTANTS)
        least = 1 if name == "overlap" else 1e-6 if name.endswith(("bandwidth", "flops")) else 0
        if not least <= value <= (most := 8 if name == "overlap" else 1e6):
            raise BadInput(f"{name} must be from {least:g} to {most:g}, not {value:g}")
    return table


_Rate = Annotated[float, BeforeValidator(parse_rate), _between(1e6, 1e16, "4TB/s")]
_Error = Annotated[float, Field(ge=0, le=5)]


class CalibrationTable(Section):
    device: str
    version: str
    settings: ServingSpec
    params: tuple[Count, Count]
    error: _Error
    drift: _Error
    constants: Annotated[dict[str, float], AfterValidator(_constants)]

    @model_validator(mode="after")
    def _names_its_runtime(self) -> Self:
        if self.settings.runtime is None:
            raise BadInput("settings needs the runtime that was timed")
        return self


class HardwareFile(Section):
    name: Annotated[Text, Field(max_length=100)] | None = None
    like: Annotated[str, AfterValidator(_known)] | None = None
    memory: Annotated[float, BeforeValidator(_bytes), _between(1e6, 1e16, "96GB")] | None = None
    memory_bandwidth: _Rate | None = None
    flops: Annotated[float, BeforeValidator(_flops), _between(1e6, 1e19, "148T")] | None = None
    link_bandwidth: _Rate | None = None
    fp8: StrictBool | None = None
    calibration: CalibrationTable | None = None

    @model_validator(mode="after")
    def _has_a_data_sheet(self) -> Self:
        if self.like is None and (missing := [key for key in _DATA_SHEET if getattr(self, key) is None]):
            raise BadInput(f"give {' and '.join(missing)}, or like, a known device to take them from")
        return self


def load_hardware(source: str, folder: Path) -> Hardware:
    """A known name wins over a file's."""
    if (name := source.strip().lower()) in known_hardware():
        return known_hardware()[name]
    if not name.endswith(_SUFFIXES):
        raise BadInput(f"{unknown('hardware', source, known_hardware())}; or name a .toml or .json file")
    path = folder / expand_home(source)
    file = load_table(HardwareFile, path, "hardware file")
    given: dict[str, Any] = {"name": path.stem, "title": ""} | file.model_dump(exclude_none=True)
    if (table := file.calibration) is not None:
        fields: dict[str, Any] = vars(table) | {"settings": table.settings.given()}
        given["calibration"] = Calibration(**fields)
        given["runtime"] = table.settings.runtime
    if file.like:
        return replace(known_hardware()[file.like], **given)
    # GPUs that link at all closely have about a tenth of their memory's bandwidth for it.
    return Hardware(**{"link_bandwidth": math.ceil(given["memory_bandwidth"] / 10)} | given)
