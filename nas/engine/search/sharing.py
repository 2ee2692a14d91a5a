"""Sharing one training run between twins: trials whose shapes have the same proxy.

A twin gets a measurement and files of its own, so nothing else needs to know where they came from.
"""

import logging
from collections.abc import Iterable, Sequence

from nas.engine.measure.proxy_run import ProxyRecord, run_id, shared
from nas.engine.measure.request import Request
from nas.store import Reading, SearchWriter
from nas.store.twins import twin_readings

logger = logging.getLogger(__name__)


class SharedRuns:
    def __init__(self, writer: SearchWriter) -> None:
        self._database, self._search = writer.store.database, writer.search
        self._read_targets: set[str] = set()  # the metrics that were seen to look at a full-size shape

    def serves(self, running: Request, request: Request) -> bool:
        """Whether the request may be spared its training by waiting for the one that is `running`."""
        trained = running.objective.needs == request.objective.needs == "trained"
        name = request.objective.name
        if not trained and (name != running.objective.name or name in self._read_targets):
            return False
        if (running.fidelity, running.seed) != (request.fidelity, request.seed):
            return False
        return run_id(request) is not None and run_id(request) == run_id(running)

    def adopt(self, request: Request) -> Reading | None:
        """Give the request's shape any twin's trained proxy, and return the twin's result if that holds."""
        if (id := run_id(request)) is None:
            return None
        objective, tokens = request.objective, request.fidelity.tokens
        twins = [
            (shape_id, reading, run)
            for shape_id, reading in twin_readings(
                self._database, self._search, objective.metric, id, request.seed
            )
            if (run := ProxyRecord.of(reading.outcome)) and shape_id != request.shape.id
            # Another search may have run out of memory on another machine.
            if not reading.reused or (reading.ok and not self._search.fresh)
        ]
        # At any length: what an objective learnt of its target at one rung may stay in its working folder.
        read_target = any(run.read_target for _, _, run in twins)
        if read_target:
            self._read_targets.add(objective.name)
        if not (twins := [twin for twin in twins if twin[1].tokens == tokens]):
            return None
        shape_id, reading, run = twins[0]
        has_weights = self._copy_files([run for _, _, run in twins], request)
        if read_target or (reading.ok and not objective.required <= reading.outcome.metrics.keys()):
            return None
        if reading.ok and not (has_weights or reading.reused) and self._can_be_exported(request):
            return None  # the twin fell far behind the front and lost its weights, but this shape may not
        outcome = shared(reading.outcome, run.shared_from or shape_id, request)
        return Reading(objective.name, tokens, request.seed, outcome, reading.reused)

    def _can_be_exported(self, request: Request) -> bool:
        """Whether an export of the trial would take the weights of this run."""
        objective = request.objective
        final = (request.fidelity, request.seed) == (objective.full_fidelity, self._search.spec.seed)
        kept = request.context.checkpoints is not None and objective.needs == "trained"
        return final and kept and objective.metric.kind == "direct"

    def _copy_files(self, runs: Sequence[ProxyRecord], request: Request) -> bool:
        """Copy the checkpoint, for longer runs, and the weights. Returns whether the weights were there."""
        if (own := request.context.checkpoints) is None or not request.proxy_files:
            return False
        every_search, uid = own.parent, self._search.uid
        weights, checkpoint = request.proxy_files

        def copy(sources: Iterable[str], name: str) -> bool:
            paths = (f"{folder}/{source}" for source in sources for folder in (uid, *others))
            if found := next(filter(every_search.has, paths), None):
                every_search.copy(found, f"{uid}/{name}")
            return found is not None

        try:
            others = [] if self._search.fresh else sorted(set(every_search.names()) - {uid})
            has_weights = copy((run.files[0] for run in runs), weights)
            if has_weights and request.fidelity == request.objective.full_fidelity:
                own.remove(checkpoint)  # as after training
            else:
                copy((run.files[1] for run in runs), checkpoint)
        except OSError as error:
            logger.warning("could not copy a trained proxy in %s: %s", every_search, error)
            return False
        return has_weights
