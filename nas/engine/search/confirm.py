"""Repeating the front, so that no shape is on it through one lucky run or one lucky timing.

A repeat can push a member off the front and let another on, which is then repeated in its turn.
"""

from collections.abc import Collection, Sequence

from nas.engine.measure.request import BoundObjective
from nas.engine.plan.plan import Plan
from nas.engine.search.stages import Work, one_job
from nas.store import SearchRecord, TrialRecord

MOST_SITTINGS = 3


def repeat_cap(plan: Plan, trials: int) -> int:
    """The most runs to spend on fresh seeds."""
    run, further = plan.spec.run, plan.spec.proxy.seeds - 1
    if run.repeats is not None:
        return run.repeats
    return trials * further if run.confirm == "all" else max(trials, 10 * further)


def is_repeated(trial: TrialRecord, search: SearchRecord) -> bool:
    """The front and the baseline that it is compared with are, or else every complete trial."""
    wanted = trial.baseline or search.spec.run.confirm == "all"
    return trial.id in search.front or (wanted and trial.state == "complete")


class Confirmation:
    def __init__(self, plan: Plan, search: SearchRecord) -> None:
        self._plan, self._search = plan, search
        self._sittings = 0

    def next_work(self, busy: Collection[Work]) -> Sequence[Work]:
        taken = {work.key for work in busy}
        left = [work for work in self._repeats("expensive") if not work.done and work.key not in taken]
        if left and self._spent(busy) < repeat_cap(self._plan, self._search.trials_wanted):
            return one_job(left)
        if busy or self._sittings >= MOST_SITTINGS or all(work.done for work in self._repeats("timed")):
            return []
        self._sittings += 1
        return self._sitting()

    def is_sitting(self, work: Sequence[Work]) -> bool:
        return work[0].instrument.metric.cost == "timed" and work[0].seed != self._plan.spec.seed

    def progress(self) -> tuple[int, int]:
        work = [*self._repeats("expensive"), *self._repeats("timed")]
        return sum(each.done for each in work), len(work)

    def _members(self) -> list[TrialRecord]:
        return [each for each in self._search.trials if is_repeated(each, self._search)]

    def _noisy(self, cost: str) -> list[BoundObjective]:
        return [each for each in self._plan.of_cost(cost) if each.metric.repeats > 1]

    def _repeats(self, cost: str) -> list[Work]:
        """Every member's repeats, done or not. All get a second seed before any gets a third."""
        members, seed = self._members(), self._plan.spec.seed
        work = [
            Work(trial, each, each.metric.tokens, seed + repeat)
            for each in self._noisy(cost)
            for repeat in range(1, each.metric.repeats)
            for trial in members
        ]
        return sorted(work, key=lambda each: each.seed)

    def _spent(self, busy: Collection[Work]) -> int:
        runs = {(work.trial.id, work.seed) for work in busy if work.tokens}
        runs |= {
            (trial.id, each.seed) for trial in self._search.trials for each in trial.readings if each.tokens
        }
        return sum(seed != self._plan.spec.seed for _, seed in runs)

    def _sitting(self) -> list[Work]:
        """The whole front in turn, in several passes, with nothing else running."""
        passes = []
        for each in self._noisy("timed"):
            for trial in self._members():
                seeds = [reading.seed for reading in trial.readings if reading.metric == each.name]
                if each.name not in self._plan.timings or len(seeds) < each.metric.repeats:
                    last = max(seeds, default=self._plan.spec.seed)
                    passes += [
                        (turn, Work(trial, each, None, last + turn)) for turn in range(1, each.metric.repeats)
                    ]
        return [work for _, work in sorted(passes, key=lambda each: each[0])]
