"""What the cost model predicts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from nas.arguments import checked
from nas.units import NORMAL_MARGIN

# The methods of the cost model that give one figure.
Predicted = Literal["latency", "prefill", "throughput", "memory", "cost"]

# Most of an error is the device's, and cannot reorder shapes. This share is assumed to be the shape's, up to
# about the error of a shape on a well-known device.
_OWN_SHARE, _MOST_OWN_ERROR = 1 / 3, 0.04


@checked
@dataclass(frozen=True)
class Figure:
    """A predicted value with its 90% interval, and the `parts` that it is the sum of, if any."""

    value: float
    low: float
    high: float
    unit: str
    parts: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def around(cls, value: float, error: float, unit: str, **parts: float) -> "Figure":
        """`error` is the standard deviation of its logarithm."""
        factor = math.exp(NORMAL_MARGIN * error)
        return cls(value, value / factor, value * factor, unit, parts)

    @property
    def own_error(self) -> float:
        """The standard deviation of the error that other shapes do not share."""
        return min((self.high - self.low) / 2 / NORMAL_MARGIN * _OWN_SHARE, _MOST_OWN_ERROR * abs(self.value))

    def inverted(self, numerator: float, unit: str) -> "Figure":
        return Figure(numerator / self.value, numerator / self.high, numerator / self.low, unit)

    def to_dict(self) -> dict[str, Any]:
        """The JSON form."""
        figures = {"value": self.value, "low": self.low, "high": self.high}
        return figures | {"unit": self.unit, "source": "predicted"}


@dataclass(frozen=True)
class Prediction:
    """How one shape would be served. If it does not fit, its times are those with enough memory.

    Attributes:
        devices_needed: The fewest that hold it at the serving batch, or None if 1,024 do not.
        largest_batch: That fits on the serving devices. 0 if not even one sequence does.
        memory: On all the devices together.
        cost: Of a million decoded tokens, if there is a price.
        training: The GPU-hours of the real training run, on the device that `training_conditions` name.
    """

    fits: bool
    devices_needed: int | None
    largest_batch: int
    latency: Figure
    prefill: Figure
    throughput: Figure
    memory: Figure
    cost: Figure | None
    training: Figure
    conditions: Mapping[str, Any]
    training_conditions: Mapping[str, Any]

    @property
    def figures(self) -> dict[str, Figure]:
        """By name, those that it has."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Figure)}

    def to_dict(self) -> dict[str, Any]:
        """The `serving` object in the JSON of `nas shape` and `nas advise`."""
        data = {name: value for name, value in vars(self).items() if name != "cost"}
        parts = {name: dict(figure.parts) for name, figure in self.figures.items() if figure.parts}
        return data | {name: figure.to_dict() for name, figure in self.figures.items()} | {"parts": parts}

    def to_row(self) -> dict[str, Any]:
        row: dict[str, Any] = {key: vars(self)[key] for key in ("fits", "devices_needed", "largest_batch")}
        for name, figure in self.figures.items():
            row |= {name: figure.value, f"{name}_low": figure.low, f"{name}_high": figure.high}
        return row
