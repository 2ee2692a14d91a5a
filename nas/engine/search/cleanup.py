"""Deleting the checkpoints that a search no longer needs."""

import logging
import time

from nas.engine.measure.checkpoints import Checkpoints
from nas.pareto.dominance import ranked
from nas.store import SearchWriter, TrialRecord

# Repeats can bring a shape back to the front, but rarely from a Pareto rank worse than this.
FRONTS_KEPT = 3
SECONDS_BETWEEN = 30.0

logger = logging.getLogger(__name__)


class CheckpointCleaner:
    def __init__(self, writer: SearchWriter, checkpoints: Checkpoints | None) -> None:
        self._writer, self._search, self._checkpoints = writer, writer.search, checkpoints
        self._last = time.monotonic()

    def clean_if_due(self, busy: set[int]) -> None:
        """Delete the checkpoints of infeasible trials, and of complete ones far behind the front."""
        if self._checkpoints is None or time.monotonic() - self._last < SECONDS_BETWEEN:
            return
        table, ladder = self._writer.table(), self._search.spec.ladder
        (rows,) = table.eligible(table.estimator.objectives).nonzero()
        fronts = max(FRONTS_KEPT, ladder.runners_up + 1) if ladder else FRONTS_KEPT
        behind = rows[ranked(table.points(rows, table.estimator.objectives), fronts) == 0]
        infeasible = [trial.id for trial in self._search.trials if trial.state == "infeasible"]
        self._remove({*(behind + 1).tolist(), *infeasible} - busy)
        self._last = time.monotonic()

    def finish(self) -> None:
        """Delete those of all ended trials off the front. An evaluated search may have unfinished ones."""
        ended = {trial.id for trial in self._search.trials if trial.state not in ("queued", "running")}
        self._remove(ended - self._search.front)

    def _remove(self, ids: set[int]) -> None:
        if self._checkpoints is None:
            return
        self._writer.require_lease()
        try:
            stored = set(self._checkpoints.names())
            for trial in self._search.trials:
                if trial.id in ids and trial.shape.id in stored and not self._always_kept(trial):
                    self._checkpoints.remove(trial.shape.id)
        except OSError as error:
            logger.warning("could not delete old checkpoints in %s: %s", self._checkpoints, error)

    def _always_kept(self, trial: TrialRecord) -> bool:
        """True for the baseline, trials that were trained at other sizes, and those with a failure."""
        return trial.baseline or any(
            reading.outcome.state == "failed" or self._search.metrics[reading.metric].kind == "step"
            for reading in trial.readings
        )
