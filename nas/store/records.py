"""What the database holds, as plain data."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from nas.plugins.metric import Metric, Outcome
from nas.shape import Shape
from nas.spec import Spec

TrialState = Literal["queued", "running", "complete", "stopped", "infeasible", "failed"]
SearchState = Literal["queued", "running", "finished", "interrupted", "cancelled", "failed"]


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

    def readings_of(self, metric: str) -> dict[int, list[Reading]]:
        return {trial.id: [each for each in trial.readings if each.metric == metric] for trial in self.trials}

    def has_values(self, metric: str) -> bool:
        return any(each.metric == metric and each.ok for trial in self.trials for each in trial.readings)
