"""Deleting the checkpoints that a search no longer needs."""

import logging
import time

import numpy as np

from nas.engine.measure.checkpoints import Checkpoints
from nas.pareto.dominance import undominated
from nas.store import SearchWriter

# Repeats can bring a shape back to the front, though hardly from behind this many fronts.
FRONTS_KEPT = 3
SECONDS_BETWEEN = 30.0

logger = logging.getLogger(__name__)


class CheckpointCleaner:
    """The files of the baseline and the ladder's members stay, and those that may explain a failure."""

    def __init__(self, writer: SearchWriter, checkpoints: Checkpoints | None) -> None:
        self._writer, self._checkpoints = writer, checkpoints
        self._last = time.monotonic()

    def now_and_then(self, busy: set[int]) -> None:
        """While the search runs: those of infeasible shapes, and of complete ones far behind the front."""
        if self._checkpoints is None or time.monotonic() - self._last < SECONDS_BETWEEN:
            return
        table = self._writer.table()
        (behind,) = table.eligible(objectives := table.estimator.objectives).nonzero()
        ladder = self._writer.search.spec.ladder
        for _ in range(max(FRONTS_KEPT, ladder.runners_up + 1 if ladder else 0)):
            if len(behind):
                kept = behind[undominated(table.points(behind, objectives))]
                behind = behind[~np.isin(behind, kept)]
        infeasible = (each.id for each in self._writer.search.trials if each.state == "infeasible")
        self._remove({*(behind + 1).tolist(), *infeasible} - busy)
        self._last = time.monotonic()

    def at_the_end(self) -> None:
        search = self._writer.search
        unfinished = ("queued", "running")  # as after an evaluation of an interrupted search
        self._remove({each.id for each in search.trials if each.state not in unfinished} - search.front)

    def _remove(self, ids: set[int]) -> None:
        if self._checkpoints is None:
            return
        self._writer.require_lease()
        try:
            stored = set(self._checkpoints.names())
            for trial in self._writer.search.trials:
                wanted = any(
                    each.outcome.state == "failed" or each.outcome.interval for each in trial.readings
                )
                if trial.id in ids and trial.shape.id in stored and not (trial.baseline or wanted):
                    self._checkpoints.remove(trial.shape.id)
        except OSError as error:
            logger.warning("could not delete old checkpoints in %s: %s", self._checkpoints, error)
