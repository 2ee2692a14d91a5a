"""The scheduler of `nas evaluate`: more measurements of trials that a search already has."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from nas.engine.plan.plan import Plan
from nas.engine.search.confirm import is_repeated
from nas.engine.search.derived import DerivedMetric
from nas.engine.search.dispatcher import Work, first_run
from nas.errors import NasError
from nas.store import SearchWriter, TrialRecord
from nas.store.records import Verdict


class EvaluationScheduler:
    """Cheap objectives go to every complete trial; expensive ones to those that are repeated, or to all."""

    phase = "Measuring"
    derived: Sequence[DerivedMetric] = ()

    def __init__(self, plan: Plan, writer: SearchWriter, all_trials: bool) -> None:
        self._plan, self._writer = plan, writer
        complete = [trial for trial in writer.search.trials if trial.state == "complete"]
        self._work = []
        for objective in plan.objectives.values():
            cheap = objective.metric.cost != "expensive"
            for repeat in range(objective.metric.repeats):
                for trial in complete:
                    if cheap or is_repeated(trial, writer.search) or (all_trials and not repeat):
                        self._work.append(
                            Work(trial, objective, objective.full_fidelity, plan.spec.seed + repeat)
                        )

    @contextmanager
    def defining_metrics(self) -> Iterator[None]:
        """Run the evaluation within this. Values that it replaces are restored if it does not succeed."""
        search = self._writer.search
        metrics = [objective.metric for objective in self._plan.objectives.values()]
        replaced = [
            (search.metrics[metric.name], search.readings_of(metric.name))
            for metric in metrics
            if search.has_values(metric.name)
            and (search.metrics[metric.name].setup != metric.setup or search.faults(metric, search.trials))
        ]
        try:
            for metric in metrics:
                self._writer.redefine(metric, retried={work.trial.id for work in self._work})
            yield
            for metric, _ in replaced:
                if not search.has_values(metric.name):
                    raise NasError(f"every new measurement of {metric.name} failed, so its old values stay")
        except BaseException:
            for metric, readings in replaced:
                self._writer.define(metric, readings)
            raise

    def next_work(self, busy: Collection[Work]) -> Sequence[Work]:
        running = {work.key for work in busy}
        pending = [work for work in self._work if work.key not in running and not work.done]
        return first_run(pending) if pending else []

    def runs_alone(self, work: Sequence[Work]) -> bool:
        return work[0].objective.metric.cost == "timed"

    def verdict(self, trial: TrialRecord, running: bool) -> Verdict:
        return trial.state, trial.reason

    def progress(self) -> tuple[int, int]:
        return sum(work.done for work in self._work), len(self._work)

    def share(self, done: int, total: int) -> float:
        return done / max(total, 1)

    def finish(self) -> None:
        return None
