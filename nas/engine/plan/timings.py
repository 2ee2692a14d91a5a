"""Timings that are taken on one device and read by a search on another, as a JSON file."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError

from nas.engine.measure.request import BoundObjective
from nas.errors import BadInput, about
from nas.metric_names import MetricName
from nas.output import OutputKind
from nas.plugins import Draw
from nas.plugins.knobs import Value
from nas.plugins.metric import Metric, Outcome
from nas.plugins.revisions import faults, without_reference
from nas.shape import Shape
from nas.spec import ServingSpec, Spec, validate
from nas.text import read_json

FORMAT = 1
TIMINGS_FILE = OutputKind("a file of timings", rb'\{\s*"aspect_nas_timings"')


class _Part(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class _Reading(_Part):
    value: float
    samples: list[float]
    reference: float | None = Field(gt=0)
    source: str
    metrics: dict[str, float]
    warnings: list[str] = []


class _Entry(_Part):
    shape: dict[str, Any]
    knobs: dict[str, Value] | None
    readings: dict[str, list[_Reading]]


class _Setup(_Part):
    version: dict[str, JsonValue]
    conditions: dict[str, JsonValue]
    revisions: dict[str, JsonValue] = {}


class _File(_Part):
    aspect_nas_timings: int
    objectives: dict[str, _Setup]
    shapes: list[_Entry]
    keeps_parts: bool = False  # that of the budget which the shapes were drawn under


@dataclass(frozen=True)
class Timings:
    """One objective's part of a file. `metric` has the conditions of the device that was timed."""

    path: Path
    metric: Metric
    draws: Sequence[Draw]
    outcomes: Mapping[str, Sequence[Outcome]]

    def outcome(self, shape: Shape, repeat: int) -> Outcome:
        if repeat < len(outcomes := self.outcomes.get(shape.id, ())):
            return outcomes[repeat]
        error = f"not among the shapes in {self.path.name}; `nas evaluate` on that device times it"
        return Outcome("infeasible", error=error)


def write_timings(
    path: Path, metrics: Sequence[Metric], timed: Sequence[tuple[Shape, Any, Mapping[str, Sequence[Outcome]]]]
) -> None:
    """Write shapes, each with its knobs and its good outcomes by objective."""
    file = _File(
        aspect_nas_timings=FORMAT,
        objectives={
            MetricName.parse(metric.name).objective: _Setup(
                version=metric.version, conditions=metric.conditions, revisions=metric.revisions
            )
            for metric in metrics
        },
        shapes=[
            _Entry(
                shape=shape.to_dict(),
                knobs=knobs,
                readings={
                    name: [_Reading(**asdict(outcome)) for outcome in found]
                    for name, found in outcomes.items()
                },
            )
            for shape, knobs, outcomes in timed
        ],
        keeps_parts=True,
    )
    TIMINGS_FILE.write(path, json.dumps(file.model_dump()))


def drawn_with_parts(spec: Spec, folder: Path) -> bool:
    """False if the spec reads a file whose shapes were drawn before spaces kept their baseline's parts."""
    tables = (table for table in (spec.serving, *spec.profile.values()) if not table.hardware)
    paths = (folder / table.timings for table in tables if table.timings)
    return all(_read(path).keeps_parts for path in paths if path.is_file())


def with_timed_device(path: Path, serving: ServingSpec) -> ServingSpec:
    """Fill in the device, number formats and default runtime that the spec leaves open, from the file."""
    timed = next(iter(_read(path).objectives.values()), _Setup(version={}, conditions={})).conditions
    given = {key: value for key, value in serving.given().items() if value != "auto"}
    keys = {key: timed.get(key) for key in ("device", "dtype", "kv_dtype", "quant")}
    table = validate(ServingSpec, keys | given)
    return table.with_gpu_runtime("eager") if timed.get("runtime") == "eager" else table


def read_timings(path: Path, objective: BoundObjective) -> Timings:
    """The file's timings for an objective, if they were taken with the spec's settings."""
    file, metric = _read(path), objective.metric
    name = MetricName.parse(metric.name).objective
    if name not in file.objectives:
        raise BadInput(f"{path} has no timings of {name}; run `nas time` with this spec on the device")
    setup = file.objectives[name]
    timed, wanted = setup.conditions, metric.conditions
    # In a timing's conditions, `hardware` is the device that was timed, and not the serving setting.
    for key in (*(key for key in asdict(objective.serving) if key != "hardware"), "options"):
        if timed.get(key) != wanted.get(key):
            raise BadInput(
                f"{path} was timed with {key} = {timed.get(key)}, and the spec has {wanted.get(key)}; "
                "run `nas time` with this spec on the device"
            )
    if setup.version != metric.version:
        raise BadInput(f"{path} was timed with another version of {name}; time the shapes again")

    draws, outcomes, shapes = [], {}, []
    for number, entry in enumerate(file.shapes, 1):
        with about(f"{path}: shape {number}"):
            shape = Shape.from_dict(entry.shape)
        if readings := entry.readings.get(name):
            shapes.append(shape)
            outcomes[shape.id] = [Outcome("ok", **reading.model_dump()) for reading in readings]
            if entry.knobs is not None:
                draws.append(Draw(entry.knobs, shape))
    if wrong := faults(setup.revisions, without_reference(metric.revisions), shapes):
        raise BadInput(f"{path} is from a version in which {wrong[0]}; time the shapes again")
    repeats = min(map(len, outcomes.values()), default=1)
    metric = replace(metric, conditions=setup.conditions, repeats=repeats, revisions=setup.revisions)
    return Timings(path, metric, draws, outcomes)


def _read(path: Path) -> _File:
    data = read_json(path)
    if not isinstance(data, dict) or "aspect_nas_timings" not in data:
        raise BadInput(f"{path} is not a file of timings; `nas time` writes one")
    if data["aspect_nas_timings"] != FORMAT:
        raise BadInput(
            f"{path} is in format {data['aspect_nas_timings']!r}, not {FORMAT}; upgrade aspect-nas"
        )
    try:
        return _File.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
        raise BadInput(f"{path} is damaged: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
