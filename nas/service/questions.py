"""The start page's questions: what can be chosen, and the predicted front with the spec that tests it."""

import tomllib
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, Field

from nas.errors import about, unknown
from nas.hardware.devices import TYPICAL, known_hardware
from nas.plugins.registry import built_ins
from nas.shape.presets import PRESETS
from nas.spec import Spec, validate
from nas.spec.files import to_toml
from nas.units import parse_count

if TYPE_CHECKING:
    from nas.advice.types import Advice

Text = Annotated[str, Field(min_length=1, max_length=1_024)]
Count = Text | Annotated[int, Field(strict=True)]
_OF_THE_SEARCH = {"name", "compute", "data", "timings"}


class Question(BaseModel, extra="forbid"):
    """The arguments of `nas advise` that name no file, and then four settings of the search."""

    baseline: Text | None = Field(None, description="A model of the catalog.")
    budget: Count | None = None
    tokens: Count | None = None
    hardware: Text = Field(TYPICAL["cuda"], description="A device of the catalog.")
    runtime: Text | None = None
    quant: Text | None = None
    context: Count = 1024
    batch: Count = 1
    devices: Count | None = None
    where: Text | None = None
    name: Text | None = None
    compute: Text | None = None
    data: Text | None = None
    timings: Literal["predicted", "measured"] = "predicted"


def catalog() -> dict[str, Any]:
    models = sorted((shape.params.total, name) for name, shape in PRESETS.items() if not shape.hybrid)
    return {
        "models": [{"name": name, "params": params} for params, name in models],
        "hardware": [{"name": name, "runtime": device.runtime} for name, device in known_hardware().items()],
        "runtimes": [
            {"name": name, "quants": list(cls.quants)} for name, cls in built_ins("runtime").items()
        ],
    }


def answer_question(question: Question) -> dict[str, Any]:
    """What `nas advise` prints as JSON, with its `objectives`, and the spec as the body of a new `search`."""
    for key, name, known in (
        ("baseline", question.baseline, PRESETS),
        ("hardware", question.hardware, known_hardware()),
    ):
        if name is not None and name not in known:
            with about(key):
                raise unknown("name", name, known)
    advice = _advise(**question.model_dump(exclude=_OF_THE_SEARCH, exclude_none=True))
    table = tomllib.loads(advice.spec)
    if question.timings == "measured":
        serving = table["serving"] | {"runtime": advice.conditions["runtime"]}
        table["serving"] = {
            key: value for key, value in serving.items() if key not in ("hardware", "devices")
        }
    table["data"] |= {"path": question.data} if question.data else {}
    table["run"] |= {"compute": question.compute} if question.compute else {}
    table = {key: value for key, value in {"name": question.name, **table}.items() if value}
    validate(Spec, table)
    data = advice.to_dict()
    metrics = data["recommended"]["metrics"]
    objectives = [
        {"name": name, "unit": metrics[name]["unit"], "goal": "min"} for name in table["objectives"]
    ]
    return data | {"objectives": objectives, "search": table, "spec": to_toml(table)}


@lru_cache(maxsize=16)
def _advise(batch: int | str, **arguments: Any) -> "Advice":
    from nas.advice.advise import advise

    with about("batch"):
        sequences = parse_count(batch)
    return advise(batch=sequences, **arguments)
