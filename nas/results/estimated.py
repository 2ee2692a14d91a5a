"""A stored trial with its estimates, and what their intervals say of a limit."""

import math
from collections.abc import Sequence

from nas.pareto.gap import is_baselines
from nas.pareto.where import Limit
from nas.store import Estimator, TrialRecord


class EstimatedTrial:
    def __init__(self, estimator: Estimator, record: TrialRecord) -> None:
        self.estimator, self.record = estimator, record
        self.metrics = {
            name: estimate for name in estimator.names if (estimate := estimator.estimate(record, name))
        }
        self.warnings = list({text: None for reading in record.readings for text in reading.outcome.warnings})

    def confirmed(self, names: Sequence[str]) -> bool:
        """Whether it is complete, and each noisy value has been repeated as often as the spec asks."""
        for name in names:
            metric, estimate = self.estimator.metric(name), self.metrics.get(name)
            if metric.noisy and (estimate is None or estimate.n < max(metric.repeats, 2)):
                return False
        return self.record.state == "complete"

    def interval(self, limit: Limit, baseline: "EstimatedTrial | None") -> tuple[float, float]:
        """The 90% interval of what the limit bounds. The terms of a sum are taken to err together.

        Against the baseline, that one's error counts too, and the drift that both share does not.
        """
        low = high = self.estimator.total(self.record, limit)
        for name in limit.names:
            ours, theirs = self.metrics.get(name), baseline and baseline.metrics.get(name)
            if ours is None or ours.low is None or ours.high is None:
                continue
            if not (limit.relative and theirs) or is_baselines(theirs):
                low, high = low + (ours.low - ours.value), high + (ours.high - ours.value)
            elif self is not baseline:
                margin = math.hypot(ours.error.margin, limit.factor * theirs.error.margin)
                low, high = low - margin, high + margin
        return low, high

    def borderline(self, limit: Limit, baseline: "EstimatedTrial | None") -> bool:
        low, high = self.interval(limit, baseline)
        return low < limit.threshold < high
