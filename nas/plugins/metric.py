"""An objective as a search measures it, and what one run of it gives, as plain data."""

from dataclasses import dataclass, field
from typing import Any, Literal

from nas.shape import Shape
from nas.units import digest


@dataclass(frozen=True)
class Metric:
    """An objective as one search measures it, with all that queries need when its plug-in is gone.

    `version` holds what identifies the objective (its declared version, and hashes of its code and
    inputs), and `conditions` all else that can change a result but for the tokens, which vary by rung.
    `tokens` are the last rung's, if they matter. A member of the front is confirmed by `repeats` readings.
    If it is `pooled`, all trials have the same noise. `fields` gives the unit and goal of the further
    values that it declares.
    """

    name: str
    objective: str
    unit: str
    goal: Literal["min", "max"]
    cost: Literal["instant", "timed", "expensive"]
    version: dict[str, Any]
    conditions: dict[str, Any]
    tokens: int | None = None
    noisy: bool = False
    repeats: int = 1
    pooled: bool = True
    fields: dict[str, dict[str, str]] = field(default_factory=dict)

    @property
    def setup(self) -> str:
        """Equal for measurements that may be compared, whichever search took them."""
        return digest([self.objective, self.version, self.conditions])

    def unit_of(self, field: str | None) -> str:
        return self.unit if field is None else self.fields.get(field, {}).get("unit", "")

    def goal_of(self, field: str | None) -> Literal["min", "max"]:
        return "max" if self.fields.get(field or "", {}).get("goal", self.goal) == "max" else "min"

    def key(self, shape: Shape, tokens: int | None, seed: int) -> str:
        return digest([self.setup, shape.id, tokens, seed])


@dataclass(frozen=True)
class Outcome:
    """What one run of an objective gave. `error` is one line, and `traceback` the user's own.

    A prediction has its own `interval`: the ends, and the standard error of its difference from others.
    """

    state: Literal["ok", "infeasible", "failed"]
    value: float | None = None
    samples: list[float] = field(default_factory=list)
    reference: float | None = None
    source: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    error: str | None = None
    traceback: str | None = None
    seconds: float = 0.0
    interval: list[float] | None = None


class Killed(Outcome):
    """A failure from outside, such as a pre-emption, so that another try may work."""


OUT_OF_MEMORY = Outcome("infeasible", error="out of memory")
