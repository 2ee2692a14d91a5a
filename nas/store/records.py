"""What the database holds, as plain data."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from nas.shape import Shape
from nas.spec import Spec
from nas.units import digest

TrialState = Literal["queued", "running", "complete", "stopped", "infeasible", "failed"]
SearchState = Literal["queued", "running", "finished", "interrupted", "cancelled", "failed"]


@dataclass(frozen=True)
class Metric:
    """An objective as one search measures it, with all that queries need when its plug-in is gone.

    `version` holds what identifies the objective (its declared version, and hashes of its code and
    inputs), and `conditions` all else that can change a result but for the tokens, which vary by rung.
    `tokens` are the last rung's, if they matter. A member of the front is confirmed by `repeats` readings.
    `fields` gives the unit and goal of the further values that it declares.
    """

    name: str
    objective: str
    unit: str
    goal: Literal["min", "max"]
    cost: Literal["instant", "timed", "expensive"]
    version: dict[str, Any]
    conditions: dict[str, Any]
    tokens: int | None = None
    repeats: int = 1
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
    """What one run of an objective gave. `error` is one line, and `traceback` the user's own."""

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


@dataclass(frozen=True)
class Reading:
    """A measurement as a trial holds it. A `reused` one was taken before the search asked for it."""

    metric: str
    tokens: int | None
    seed: int
    outcome: Outcome
    reused: bool = False
    id: int | None = None

    @property
    def ok(self) -> bool:
        return self.outcome.state == "ok"


@dataclass
class TrialRecord:
    """`values` are its knobs; the baseline has none."""

    id: int
    shape: Shape
    values: dict[str, Any] | None
    baseline: bool = False
    state: TrialState = "queued"
    reason: str | None = None
    readings: list[Reading] = field(default_factory=list)


@dataclass
class SearchRecord:
    """`folder` is where the spec's relative paths start, and `inputs` what must not change on a resume.

    `seconds` and `compute` are the wall time and the workers' time spent toward the spec's limits.
    """

    name: str
    uid: str
    spec: Spec
    folder: str
    inputs: dict[str, Any]
    environment: dict[str, Any]
    trials_wanted: int
    fresh: bool
    notes: list[str]
    created: datetime
    state: SearchState = "queued"
    reason: str | None = None
    seconds: float = 0.0
    compute: float = 0.0
    id: int = 0
    metrics: dict[str, Metric] = field(default_factory=dict)
    trials: list[TrialRecord] = field(default_factory=list)
    front: set[int] = field(default_factory=set)

    def has_values(self, metric: str) -> bool:
        return any(each.metric == metric and each.ok for trial in self.trials for each in trial.readings)
