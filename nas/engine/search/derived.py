"""Derived metrics: computed from all of a search's measurements, and refreshed as those arrive."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from nas.plugins.metric import Metric, Outcome
from nas.store import Reading, SearchWriter

# After a refresh, the next waits this many times as long as it took, so that workers are not kept idle.
PAUSE_FACTOR = 10


class DerivedMetric(Protocol):
    """`inputs` names the metrics whose new readings call for a refresh."""

    inputs: Collection[str]

    def compute(self) -> tuple[Metric, Mapping[int, Outcome]]:
        """The definition, with notes on what is missing, and the outcome of each trial that has one."""


class DerivedMetrics:
    """Keeps the stored values up to date. A refresh replaces all of a metric's values in one transaction."""

    def __init__(self, writer: SearchWriter, metrics: Sequence[DerivedMetric]) -> None:
        self._writer, self._metrics = writer, metrics
        self._changed: set[str] = set()
        self._due = 0.0

    def update(self, measured: Collection[str]) -> None:
        """Call it with the names of the metrics that have new readings."""
        self._changed.update(measured)
        stale = [derived for derived in self._metrics if not self._changed.isdisjoint(derived.inputs)]
        if stale and (start := time.monotonic()) >= self._due:
            for derived in stale:
                refresh(self._writer, derived)
            self._changed.clear()
            self._due = time.monotonic() + PAUSE_FACTOR * (time.monotonic() - start)

    def finish(self) -> None:
        for derived in self._metrics:
            refresh(self._writer, derived, final=True)


def refresh(writer: SearchWriter, derived: DerivedMetric, final: bool = False) -> None:
    """Store the metric's current values. Only `final` ones get its notes, as what is missing may come."""
    (metric, outcomes), seed = derived.compute(), writer.search.spec.seed
    readings = {id: [Reading(metric.name, None, seed, outcome)] for id, outcome in outcomes.items()}
    writer.define(metric if final else replace(metric, notes=[]), readings)
