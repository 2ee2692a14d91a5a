"""An objective as a search measures it, as plain data."""

from dataclasses import dataclass, field
from typing import Any, Literal

from nas.hashing import digest
from nas.plugins.objectives import Goal
from nas.shape import Shape

# instant: known for any shape at no cost. timed: measured before training. expensive: measured last.
Cost = Literal["instant", "timed", "expensive"]


@dataclass(frozen=True)
class Metric:
    """An objective as one search measures it, with all that queries need when its plug-in is gone.

    `version` holds what identifies the objective (its declared version, and hashes of its code and
    inputs), and `conditions` all else that can change a result but for the tokens, which vary by rung.
    `tokens` are the last rung's, if it is expensive. They say nothing of one with its `own_length`, such as
    a task that trains from scratch. A member of the front is confirmed by `repeats` readings. If it is
    `pooled`, all trials have the same noise. `fields` gives the unit and goal of the further values that
    it declares.
    """

    name: str
    objective: str
    unit: str
    goal: Goal
    cost: Cost
    version: dict[str, Any]
    conditions: dict[str, Any]
    tokens: int | None = None
    own_length: bool = False
    noisy: bool = False
    repeats: int = 1
    pooled: bool = True
    fields: dict[str, dict[str, str]] = field(default_factory=dict)

    @property
    def setup(self) -> str:
        """Equal for measurements that may be compared, whichever search took them."""
        return digest([self.objective, self.version, self.conditions])

    @property
    def by_tokens(self) -> bool:
        """Whether `proxy.tokens` is how long it trains."""
        return self.tokens is not None and not self.own_length

    def unit_of(self, field: str | None) -> str:
        return self.unit if field is None else self.fields.get(field, {}).get("unit", "")

    def goal_of(self, field: str | None) -> Goal:
        return "max" if self.fields.get(field or "", {}).get("goal", self.goal) == "max" else "min"

    def key(self, shape: Shape, tokens: int | None, seed: int) -> str:
        return digest([self.setup, shape.id, tokens, seed])
