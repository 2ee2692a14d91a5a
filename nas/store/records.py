"""What the database holds, as plain data."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from nas.plugins.metric import Metric, Outcome
from nas.plugins.revisions import faults
from nas.plugins.spaces import name_key
from nas.shape import Shape
from nas.shape.shrinking import Shrinking, scale_windows
from nas.spec import Spec

TrialState = Literal["queued", "running", "complete", "stopped", "infeasible", "failed"]
SearchState = Literal["queued", "running", "finished", "interrupted", "cancelled", "failed"]
# A trial's state, and the reason for it.
Verdict = tuple[TrialState, str | None]


@dataclass(frozen=True)
class Reading:
    """A trial's use of a measurement. A `reused` one was taken before the search asked for it."""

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
    """`values` are its knobs; the baseline has none. `completed` is in seconds since 1970."""

    id: int
    shape: Shape
    values: dict[str, Any] | None
    baseline: bool = False
    state: TrialState = "queued"
    reason: str | None = None
    completed: float | None = None
    readings: list[Reading] = field(default_factory=list)


@dataclass(frozen=True)
class SearchStats:
    """Aggregates over all of a search's trials, so that a query reads only the trials that it shows.

    Attributes:
        valued: The metrics that have given a value. `fields` has their further values.
        measured: By a value's name, the number of complete trials that have it.
        squares: By a value's name, its repeats' sum of squared deviations, and degrees of freedom.
        references: By timing, its reference readings' median, relative standard deviation and number.
        failures: By metric: a `count` of trials, their `ids` if they are few, and the first `text`.
        warnings: The same, by the warning's text.
        largest_proxy: The most non-embedding parameters of any trained proxy.
        kv_ratios: The query heads per KV head of the shapes that were trained.
        twins: Some groups of trials that have the same proxy.
    """

    counts: dict[str, int] = field(default_factory=dict)
    measurements: int = 0
    reused: int = 0
    baseline: int | None = None
    valued: list[str] = field(default_factory=list)
    fields: dict[str, list[str]] = field(default_factory=dict)
    measured: dict[str, int] = field(default_factory=dict)
    squares: dict[str, tuple[float, int]] = field(default_factory=dict)
    references: dict[str, tuple[float, float, int]] = field(default_factory=dict)
    failures: dict[str, dict[str, Any]] = field(default_factory=dict)
    warnings: dict[str, dict[str, Any]] = field(default_factory=dict)
    largest_proxy: int = 0
    kv_ratios: list[int] = field(default_factory=list)
    twins: list[list[int]] = field(default_factory=list)

    @property
    def trials(self) -> int:
        return sum(self.counts.values())


@dataclass(frozen=True)
class JobRecord:
    """Work for a job runner. One that is no longer `pending` has an `error` if it failed."""

    task: dict[str, Any]
    pending: bool
    error: str | None
    exit_status: int | None

    @property
    def kind(self) -> Literal["search", "evaluate"]:
        return "evaluate" if "evaluate" in self.task else "search"


@dataclass
class SearchRecord:
    """`folder` is where the spec's relative paths start, and `inputs` what must not change on a resume.

    `seconds` and `compute` are the wall time and the workers' time spent toward the spec's limits.
    `held` is whether a driver has the lease. Until one has planned the search, it has no inputs or metrics.
    """

    name: str
    uid: str
    spec: Spec
    folder: str
    fresh: bool
    created: datetime
    inputs: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    trials_wanted: int = 0
    state: SearchState = "queued"
    reason: str | None = None
    seconds: float = 0.0
    compute: float = 0.0
    id: int = 0
    revision: int = 0
    held: bool = False
    progress: dict[str, Any] | None = None
    job: JobRecord | None = None
    stats: SearchStats = field(default_factory=SearchStats)
    metrics: dict[str, Metric] = field(default_factory=dict)
    trials: list[TrialRecord] = field(default_factory=list)
    front: set[int] = field(default_factory=set)
    stock_front: set[int] = field(default_factory=set)

    @property
    def active(self) -> bool:
        """Whether anything is being measured, or waits to be."""
        return self.held or (self.job is not None and self.job.pending)

    @property
    def spent_before(self) -> Sequence[float]:
        """The `seconds` and `compute` from before it was last extended, which renews both."""
        return list(self.inputs.get("spent_before", [0.0, 0.0]))

    @property
    def planned_before(self) -> float:
        """The same compute, as a reproducible plan counts it."""
        return float(self.inputs.get("planned_before", 0.0))

    @property
    def done(self) -> bool:
        """Whether it is finished, and no later job that was to continue it has failed."""
        failed = self.job is not None and self.job.kind == "search" and self.job.error is not None
        return self.state == "finished" and not failed

    @property
    def proxy_metric(self) -> Metric | None:
        """The metric whose revisions say how the search's proxies were made."""
        direct = (metric for metric in self.metrics.values() if metric.kind == "direct")
        expensive = (metric for metric in direct if metric.cost == "expensive")
        return max(expensive, key=lambda metric: (metric.by_tokens, bool(metric.revisions)), default=None)

    def scaled(self, shape: Shape) -> Shape | None:
        """The proxy that was trained, if the search scales the shape down, or its windows."""
        metric = self.proxy_metric
        revisions, proxy = (metric.revisions, shape.untyped()) if metric else ({}, shape)
        if rule := self.inputs.get("shrinking"):
            # A rule that is stored without a `min_depth` allows one layer.
            shrinking = Shrinking(**{"min_depth": 1} | rule)
            proxy = shrinking(shape) if "pattern" in revisions else shrinking.evenly(shape)
        if "windows" in revisions:
            proxy = scale_windows(proxy, *revisions["windows"])
        return proxy if rule or proxy != shape else None

    def name_of(self, shape: Shape) -> str | None:
        """The name that the search's list of shapes gives this one, if any."""
        name: str | None = self.inputs.get("space", {}).get(name_key(shape))
        return name

    def config_for(self, shape: Shape) -> dict[str, Any] | None:
        """The config whose settings the shape's export keeps: that which was listed, or the baseline's."""
        configs: dict[str, dict[str, Any]] = self.inputs.get("configs", {})
        return configs.get(shape.id) or configs.get(self.inputs.get("baseline", ""))

    def faults(self, metric: Metric, trials: Iterable[TrialRecord]) -> list[str]:
        """What is wrong with these trials' stored results, by the revisions that `metric` has."""
        if (stored := self.metrics.get(metric.name)) is None:
            return []
        return faults(stored.revisions, metric.revisions, measured_shapes(trials, metric.name))

    def readings_of(self, metric: str) -> dict[int, list[Reading]]:
        return {
            trial.id: [reading for reading in trial.readings if reading.metric == metric]
            for trial in self.trials
        }

    def has_values(self, metric: str) -> bool:
        return metric in self.stats.valued


def measured_shapes(trials: Iterable[TrialRecord], metric: str) -> Iterator[Shape]:
    """The shapes for which the metric has a result: a value, or that they are infeasible."""
    for trial in trials:
        if any(reading.metric == metric and reading.outcome.state != "failed" for reading in trial.readings):
            yield trial.shape
