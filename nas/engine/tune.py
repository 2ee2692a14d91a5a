"""Running a dispatcher's jobs as Ray Tune trials. Import it only inside `embedded_ray`."""

import logging
import os
import pickle
from collections import Counter, deque
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.search import Searcher

from nas.engine.capacity import Capacity
from nas.engine.dispatcher import Dispatcher, Job
from nas.engine.worker import Worker
from nas.plugins.metric import Outcome

ATTEMPTS = 3

_SETTINGS = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",  # the database is what a search resumes from
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1000000000",
    "RAY_AIR_NEW_OUTPUT": "0",
}


class JobSearcher(Searcher):
    """Hands Tune a job whenever the pool has room for it.

    Jobs start in order: one that needs a whole device makes later ones wait, or it would never get it.
    """

    def __init__(self, dispatcher: Dispatcher, capacity: Capacity, first: Job) -> None:
        super().__init__()
        self._dispatcher, self._capacity = dispatcher, capacity
        self._waiting = deque([first])
        self._running: dict[str, Job] = {}
        self._attempts: Counter[object] = Counter()
        self._news = True
        self.error: Exception | None = None

    def suggest(self, trial_id: str) -> Any:
        if self.error is not None:
            raise self.error
        alone = any(job.alone for job in self._running.values())
        if alone or len(self._running) >= self._capacity.workers:
            return None
        if (
            not self._waiting and self._news
        ):  # Tune asks ten times a second, and only results change the answer
            job = self._dispatcher.next_job()
            self._news = job is not None
            self._waiting.extend([job] if job else [])
        if not self._waiting:
            return None if self._running else Searcher.FINISHED
        if not self._fits(self._waiting[0]):
            return None
        job = self._running[trial_id] = self._waiting.popleft()
        return {
            "requests": pickle.dumps(job.requests),
            "resources": dict(job.resources),
            "home": str(Path.home()),
        }

    def _fits(self, job: Job) -> bool:
        if job.alone:
            return not self._running
        jobs = [job, *self._running.values()]
        wanted = {key: sum(each.resources.get(key, 0) for each in jobs) for key in job.resources}
        return all(amount <= self._capacity.resources[key] + 1e-9 for key, amount in wanted.items())

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        job, self._news = self._running.pop(trial_id, None), True
        if job is None:
            return
        if result and not error:
            outcomes = pickle.loads(result["outcomes"])
        else:
            self._attempts[job.work[0].key] += 1
            if self._attempts[job.work[0].key] < ATTEMPTS:
                self._waiting.appendleft(job)
                return
            outcomes = [Outcome("failed", error=f"its worker died {ATTEMPTS} times")] * len(job.work)
        try:
            self._dispatcher.finish(job, outcomes)
        except Exception as failure:  # Tune would take it for the trial's, and carry on
            self.error = failure

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its searcher, and nothing of ours belongs in its files

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()


def run_jobs(dispatcher: Dispatcher, capacity: Capacity, first: Job, scratch: Path) -> None:
    os.environ.update(_SETTINGS, TUNE_MAX_PENDING_TRIALS_PG=str(capacity.workers))
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    searcher = JobSearcher(dispatcher, capacity, first)
    tune.Tuner(
        Worker,
        tune_config=tune.TuneConfig(
            search_alg=searcher,
            num_samples=-1,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: str(trial.trial_id),
        ),
        run_config=tune.RunConfig(
            name="search",
            storage_path=str(scratch / "tune"),
            verbose=0,
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    ).fit()
    if searcher.error is not None:
        raise searcher.error
