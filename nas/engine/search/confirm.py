"""Confirming the front with repeats, so that no shape is on it through one lucky run or timing.

A repeat can push a member off the front and let another on, which is then repeated too.
"""

from collections.abc import Collection, Sequence

from nas.engine.measure.request import BoundObjective
from nas.engine.plan.plan import Plan
from nas.engine.search.dispatcher import Work, first_run
from nas.plugins.metric import Cost
from nas.store import SearchRecord, TrialRecord

MAX_RETIMINGS = 3


def is_repeated(trial: TrialRecord, search: SearchRecord) -> bool:
    """The front and the baseline are repeated or, with `run.confirm = "all"`, every complete trial."""
    wanted = trial.baseline or search.spec.run.confirm == "all"
    return trial.id in search.front or (wanted and trial.state == "complete")


class Confirmation:
    """Trains the members with further seeds, and then times them all again together."""

    def __init__(self, plan: Plan, search: SearchRecord) -> None:
        self._plan, self._search, self._seed = plan, search, plan.spec.seed
        self._retimings = 0

    def next_work(self, busy: Collection[Work]) -> Sequence[Work]:
        running = {work.key for work in busy}
        pending = [work for work in self._repeats("expensive") if not work.done and work.key not in running]
        if pending and self._runs_spent(busy) < self._plan.max_repeats(self._search.trials_wanted):
            return first_run(pending)
        if busy or self._retimings >= MAX_RETIMINGS or all(work.done for work in self._repeats("timed")):
            return []
        self._retimings += 1
        return self._retiming()

    def is_retiming(self, work: Sequence[Work]) -> bool:
        return work[0].objective.metric.cost == "timed" and work[0].seed != self._seed

    def progress(self) -> tuple[int, int]:
        repeats = [*self._repeats("expensive"), *self._repeats("timed")]
        return sum(work.done for work in repeats), len(repeats)

    def _members(self) -> list[TrialRecord]:
        return [trial for trial in self._search.trials if is_repeated(trial, self._search)]

    def _noisy(self, cost: Cost) -> list[BoundObjective]:
        return [objective for objective in self._plan.of_cost(cost) if objective.metric.repeats > 1]

    def _repeats(self, cost: Cost) -> list[Work]:
        """Every member's repeats, done or not. All get a second seed before any gets a third."""
        members = self._members()
        repeats = [
            Work(trial, objective, objective.full_fidelity, self._seed + repeat)
            for objective in self._noisy(cost)
            for repeat in range(1, objective.metric.repeats)
            for trial in members
        ]
        return sorted(repeats, key=lambda work: work.seed)

    def _runs_spent(self, busy: Collection[Work]) -> int:
        runs = {(work.trial.id, work.seed) for work in busy if work.tokens}
        for trial in self._search.trials:
            runs.update((trial.id, reading.seed) for reading in trial.readings if reading.tokens)
        return sum(seed != self._seed for _, seed in runs)

    def _retiming(self) -> list[Work]:
        """Several passes over all members, which run with nothing else on the machine."""
        passes = []
        for objective in self._noisy("timed"):
            repeats = objective.metric.repeats
            for trial in self._members():
                seeds = [reading.seed for reading in trial.readings if reading.metric == objective.name]
                if objective.name in self._plan.timings and len(seeds) >= repeats:
                    continue  # its file has no further timings
                last = max(seeds, default=self._seed)
                for number in range(1, repeats):
                    passes.append((number, Work(trial, objective, objective.full_fidelity, last + number)))
        return [work for _, work in sorted(passes, key=lambda item: item[0])]
