"""Ending a search by time, by compute, or because its front has stopped improving."""

import numpy as np

from nas.engine.plan.plan import Plan
from nas.pareto.dominance import hypervolume_gain
from nas.store import SearchWriter, columns

# New shapes start only in this share of the time or compute. The rest finishes them and confirms the front.
STARTING_SHARE = 0.6
LEAST_GAIN = 0.005
LEAST_UNCOUNTED = 100
FAILURES_TO_STOP = 3


class Stopping:
    """`reason` says why no more shapes start, and `ended` why nothing at all does."""

    def __init__(self, plan: Plan, writer: SearchWriter) -> None:
        self._run, self._writer = plan.spec.run, writer
        self._before = {trial.id - 1 for trial in writer.search.trials if trial.state == "complete"}
        self.reason: str | None = None
        self.ended: str | None = None

    def must_end(self) -> bool:
        self.ended = self.ended or self._spent(1.0)
        return self.ended is not None

    def stop_starting(self, uncounted: int) -> bool:
        """`uncounted` is how many shapes were ruled out, or failed, before they reached training."""
        self.reason = self.reason or self._spent(STARTING_SHARE) or self._stalled()
        if self.reason is None and uncounted >= max(LEAST_UNCOUNTED, 10 * self._writer.search.trials_wanted):
            self.reason = f"{uncounted} shapes were ruled out before training; loosen the limits"
        return self.reason is not None

    def _spent(self, share: float) -> str | None:
        for key, used in (("time", self._writer.seconds), ("compute", self._writer.search.compute)):
            if (limit := getattr(self._run, key)) is not None and used >= share * limit:
                return f"run.{key} was used up" if share == 1 else f"run.{key} left room for no more shapes"
        return None

    def _stalled(self) -> str | None:
        if (patience := self._run.patience) is None:
            return None
        table = self._writer.table()
        (rows,) = table.eligible(table.estimator.objectives).nonzero()
        # A trial that is promoted late is news, however early it was proposed.
        rows = rows[np.argsort(table.column(columns.COMPLETED)[rows], kind="stable")]
        if len(rows) <= patience or self._before & set(rows[-patience:].tolist()):
            return None
        if hypervolume_gain(table.points(rows, table.estimator.objectives), patience) >= LEAST_GAIN:
            return None
        return f"the last {patience} complete trials added under {LEAST_GAIN:.1%} to the hypervolume"
