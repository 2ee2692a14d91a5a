"""The serving stack that advice is for. Where no hardware is named, a usual one stands in."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nas.advice.spec import name_or_path
from nas.engine.plan.serving import make_cost_model
from nas.errors import BadInput, unknown
from nas.hardware.cost_model import CostModel
from nas.hardware.devices import TYPICAL, known_hardware
from nas.plugins.registry import Registry
from nas.settings import EXPORT_FORMATS
from nas.shape import Shape
from nas.spec import ServingSpec, validate
from nas.units import DTYPE_BYTES, power_above


class Stack(NamedTuple):
    """The spec's `[serving]`, and its cost model. It is `elastic` if the user chose no number of devices."""

    table: dict[str, Any]
    model: CostModel | None
    elastic: bool = False

    @classmethod
    def of(
        cls, context: int, batch: int, kv_dtype: str | None, chosen: Mapping[str, Any], baseline: Shape | None
    ) -> "Stack":
        """`chosen` has further keys of `[serving]`. With none and no baseline, there is no cost model."""
        table: dict[str, Any] = {key: value for key, value in chosen.items() if value is not None}
        if not table and baseline is None:
            if kv_dtype not in (None, *DTYPE_BYTES):
                raise unknown("KV dtype", kv_dtype, DTYPE_BYTES)
            return cls({"context": context, "batch": batch, "kv_dtype": kv_dtype or "bfloat16"}, None)
        elastic = not table.keys() & {"hardware", "devices"}
        if "hardware" not in table:
            table["hardware"] = _usual_hardware(table.get("runtime"))
            is_usual = baseline is None or (baseline.stock and baseline.untyped().family == "llama")
            if not is_usual or kv_dtype in ("float16", "float32"):
                table.setdefault("runtime", "compiled")  # which takes every shape and float
        elif Path(table["hardware"]).suffix:
            table["hardware"] = name_or_path(table["hardware"], known_hardware())
        stack = cls._stated(table | {"context": context, "batch": batch, "kv_dtype": kv_dtype}, elastic)
        if stack.model and baseline and (reason := stack.model.runtime.objection(baseline)):
            runtime = stack.model.serving.runtime
            raise BadInput(f"baseline: {runtime} cannot run it: {reason}; choose another runtime")
        return stack

    @classmethod
    def _stated(cls, table: Mapping[str, Any], elastic: bool) -> "Stack":
        stated = validate(ServingSpec, table)
        return cls(stated.given(), make_cost_model(stated, Registry(), Path()), elastic)

    def holding(self, shapes: Sequence[Shape]) -> "Stack":
        """If it is elastic: with the fewest devices, in powers of two, on which these fit."""
        if not (self.elastic and self.model):
            return self
        needed = max(self.model.predict(shape).devices_needed or 1 for shape in shapes)
        devices = power_above(needed)
        return self if devices == 1 else self._stated(self.table | {"devices": devices}, self.elastic)


def _usual_hardware(runtime: str | None) -> str:
    if runtime in EXPORT_FORMATS:
        return TYPICAL["cpu"]
    boards = (
        name for name, device in known_hardware().items() if device.runtime == runtime and not device.is_gpu
    )
    return next(boards, TYPICAL["cuda"])
