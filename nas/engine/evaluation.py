"""The agenda of `nas evaluate`: more measurements of trials that a search already has."""

from collections.abc import Collection, Sequence

from nas.engine.confirmation import is_repeated
from nas.engine.plan import Plan
from nas.engine.stages import Work, one_job
from nas.store import SearchRecord, TrialRecord
from nas.store.journal import Verdict


class EvaluationAgenda:
    """Cheap objectives go to every complete trial; expensive ones to those that are repeated, or to all."""

    phase = "Measuring"

    def __init__(self, plan: Plan, search: SearchRecord, everything: bool) -> None:
        complete = [trial for trial in search.trials if trial.state == "complete"]
        self._work = []
        for each in plan.instruments.values():
            cheap = each.metric.cost != "expensive"
            for repeat in range(each.metric.repeats):
                for trial in complete:
                    if cheap or is_repeated(trial, search) or (everything and not repeat):
                        self._work.append(Work(trial, each, each.metric.tokens, plan.spec.seed + repeat))

    @property
    def trials(self) -> list[TrialRecord]:
        return [work.trial for work in self._work]

    def next_work(self, busy: Collection[Work]) -> Sequence[Work]:
        taken = {work.key for work in busy}
        left = [work for work in self._work if work.key not in taken and not work.done]
        return one_job(left) if left else []

    def alone(self, work: Sequence[Work]) -> bool:
        return work[0].instrument.metric.cost == "timed"

    def verdict(self, trial: TrialRecord, running: bool) -> Verdict:
        return trial.state, trial.reason

    def progress(self) -> tuple[int, int]:
        return sum(work.done for work in self._work), len(self._work)

    def finish(self) -> None:
        return None
