"""Running assignments as Ray Tune trials. Import it only once Ray is connected."""

import logging
import os
import pickle
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from nas.engine.ray.cluster import live_nodes
from nas.engine.ray.files import FileBundle
from nas.engine.ray.worker import Worker
from nas.errors import NasError
from nas.hardware import machine
from nas.plugins.metric import OUT_OF_MEMORY, Killed, Outcome

_SETTINGS = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",  # the database is what a search resumes from
    "TUNE_MAX_PENDING_TRIALS_PG": "1000000",  # the tracker sets the limit
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1000000000",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S_AUTOSCALER": "1000000000",
    "RAY_AIR_NEW_OUTPUT": "0",
}
_POLL_SECONDS, _START_SECONDS = 1.0, 180.0


class Tracker(Protocol):
    """The source of the work. An `id` is that of the Tune trial that runs one assignment."""

    @property
    def finished(self) -> bool:
        """Whether all work is done."""

    def submit(self, id: str) -> Any:
        """The next assignment, with its `requests` and `resources`; or None if there is none, or no room."""

    def started(self, id: str) -> None:
        """The assignment has a worker."""

    def measured(self, id: str, outcome: Outcome) -> None:
        """The assignment's next measurement has ended."""

    def lost(self, id: str, outcome: Outcome) -> None:
        """The worker is gone, and this is the outcome of the measurement that it was taking."""

    def update_nodes(self, nodes: Sequence[dict[str, float]]) -> None:
        """The live nodes' resources. Raises NasError if a kind of node has been missing for too long."""


class _NotPickled:
    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its searcher and callbacks, and nothing of ours belongs in its files


class AssignmentSearcher(_NotPickled, Searcher):
    def __init__(self, tracker: Tracker) -> None:
        super().__init__()
        self._tracker = tracker

    def suggest(self, trial_id: str) -> Any:
        if (assignment := self._tracker.submit(trial_id)) is None:
            return Searcher.FINISHED if self._tracker.finished else None
        return {"requests": pickle.dumps(assignment.requests), "resources": dict(assignment.resources)}

    def on_trial_complete(self, *_: Any, **__: Any) -> None:
        """The Reporter has told the tracker."""

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()


class KeepStartingWorkers(FIFOScheduler):
    """A worker that comes free takes a new trial, unless an earlier one has waited long for its own.

    By default it takes the oldest, whose own worker is then killed as it starts, so a busy pool never fills.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._added: dict[Trial, float] = {}

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        self._added[trial] = time.monotonic()

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        self._added = {trial: at for trial, at in self._added.items() if trial.status == Trial.PENDING}
        late = (trial for trial, at in self._added.items() if time.monotonic() - at > _START_SECONDS)
        return next(late, None)


class Reporter(_NotPickled, tune.Callback):
    """Tells the tracker what Tune sees. An error is kept for the next step, where Tune lets it through."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker, self._polled = tracker, 0.0
        self._error: Exception | None = None

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        self._tracker.started(trial.trial_id)

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **_: Any
    ) -> None:
        self._tell(self._tracker.measured, trial, pickle.loads(result.pop("outcome")))

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        log = ""
        with suppress(OSError):
            log = Path(trial.error_file).read_text(errors="replace").strip()
        if "low on memory" in log or "OutOfMemoryError" in log:  # Ray's memory monitor ended it
            self._tell(self._tracker.lost, trial, OUT_OF_MEMORY)
        else:
            self._tell(self._tracker.lost, trial, Killed("failed", error="its worker died", traceback=log))

    def _tell(self, listener: Any, trial: Trial, outcome: object) -> None:
        try:
            if isinstance(outcome, NasError):
                raise outcome
            listener(trial.trial_id, outcome)
        except Exception as error:
            self._error = self._error or error

    def on_step_end(self, iteration: int, trials: list[Trial], **_: Any) -> None:
        if self._error is not None:
            raise self._error
        if time.monotonic() - self._polled > _POLL_SECONDS:
            self._polled = time.monotonic()
            self._tracker.update_nodes([node["Resources"] for node in live_nodes()])


def run_trials(tracker: Tracker, bundle: FileBundle | None, scratch: Path) -> None:
    """Run assignments until the tracker has none left. Without a `bundle`, the workers are local."""
    os.environ.update(_SETTINGS)
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    home = None if bundle else str(Path.home())
    tune.Tuner(
        tune.with_parameters(Worker, bundle=bundle, home=home, version=machine.VERSION),
        tune_config=tune.TuneConfig(
            search_alg=AssignmentSearcher(tracker),
            scheduler=KeepStartingWorkers(),
            num_samples=-1,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: str(trial.trial_id),
        ),
        run_config=tune.RunConfig(
            name=scratch.name,
            storage_path=str(scratch / "tune"),
            verbose=0,
            callbacks=[Reporter(tracker)],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    ).fit()
