"""Running a schedule's jobs as Ray Tune trials. Import it only once Ray is connected."""

import logging
import os
import pickle
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from nas.engine.ray.cluster import live_nodes
from nas.engine.ray.files import FileBundle
from nas.engine.ray.worker import Worker
from nas.engine.search.tracker import AssignmentTracker
from nas.errors import NasError
from nas.hardware import machine
from nas.plugins.outcome import OUT_OF_MEMORY, Killed

_SETTINGS = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",  # the database is what a search resumes from
    "TUNE_MAX_PENDING_TRIALS_PG": "1000000",  # the schedule sets the limit
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1000000000",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S_AUTOSCALER": "1000000000",
    "RAY_AIR_NEW_OUTPUT": "0",
}
_LOOK_SECONDS, _START_SECONDS = 1.0, 180.0


class _Unsaved:
    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its searcher and callbacks, and nothing of ours belongs in its files


class JobSearcher(_Unsaved, Searcher):
    def __init__(self, schedule: AssignmentTracker) -> None:
        super().__init__()
        self._schedule = schedule

    def suggest(self, trial_id: str) -> Any:
        if (job := self._schedule.send(trial_id)) is None:
            return Searcher.FINISHED if self._schedule.over else None
        return {"requests": pickle.dumps(job.requests), "resources": dict(job.resources)}

    def on_trial_complete(self, *_: Any, **__: Any) -> None:
        """The Reporter has told the schedule."""

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()


class LetWorkersStart(FIFOScheduler):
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


class Reporter(_Unsaved, tune.Callback):
    """Tells the schedule what Tune sees. An error is kept for the next step, where Tune lets it through."""

    def __init__(self, schedule: AssignmentTracker) -> None:
        self._schedule, self._looked = schedule, 0.0
        self._error: Exception | None = None

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        self._schedule.started(trial.trial_id)

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **_: Any
    ) -> None:
        self._tell(self._schedule.measured, trial, pickle.loads(result.pop("outcome")))

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        story = ""
        with suppress(OSError):
            story = Path(trial.error_file).read_text(errors="replace").strip()
        if "low on memory" in story or "OutOfMemoryError" in story:  # Ray's memory monitor ended it
            self._tell(self._schedule.lost, trial, OUT_OF_MEMORY)
        else:
            self._tell(self._schedule.lost, trial, Killed("failed", error="its worker died", traceback=story))

    def _tell(self, listener: Any, trial: Trial, news: object) -> None:
        try:
            if isinstance(news, NasError):
                raise news
            listener(trial.trial_id, news)
        except Exception as error:
            self._error = self._error or error

    def on_step_end(self, iteration: int, trials: list[Trial], **_: Any) -> None:
        if self._error is not None:
            raise self._error
        if time.monotonic() - self._looked > _LOOK_SECONDS:
            self._looked = time.monotonic()
            self._schedule.see([each["Resources"] for each in live_nodes()])


def run_jobs(schedule: AssignmentTracker, bundle: FileBundle | None, scratch: Path) -> None:
    """Without `cargo`, the workers are on this machine."""
    os.environ.update(_SETTINGS)
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    home = None if bundle else str(Path.home())
    tune.Tuner(
        tune.with_parameters(Worker, bundle=bundle, home=home, version=machine.VERSION),
        tune_config=tune.TuneConfig(
            search_alg=JobSearcher(schedule),
            scheduler=LetWorkersStart(),
            num_samples=-1,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: str(trial.trial_id),
        ),
        run_config=tune.RunConfig(
            name=scratch.name,
            storage_path=str(scratch / "tune"),
            verbose=0,
            callbacks=[Reporter(schedule)],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    ).fit()
