"""Confirming the front with repeats, so that no shape is on it through one lucky run or timing.

A repeat can push a member off the front and let another on, which is then repeated too.
"""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from itertools import accumulate

from nas.engine.measure.request import BoundObjective
from nas.engine.plan.plan import Plan
from nas.engine.search.budget import ComputeBudget
from nas.engine.search.dispatcher import Work, first_run
from nas.plugins.metric import Cost
from nas.store import SearchRecord, SearchWriter, TrialRecord

MAX_RETIMINGS = 3
# Timing the front again may take an automatic plan this share past its compute.
OVERRUN = 0.05


def refines(plan: Plan) -> bool:
    """Whether further runs are chosen by what they reveal about the gap."""
    has_gap = plan.full_size is not None and plan.full_size.metric is not None
    return (
        has_gap
        and plan.proxy_plan is not None
        and plan.spec.ladder is None
        and plan.spec.run.confirm != "all"
    )


def is_repeated(trial: TrialRecord, search: SearchRecord) -> bool:
    """The front and the baseline are repeated or, with `run.confirm = "all"`, every complete trial."""
    wanted = trial.baseline or search.spec.run.confirm == "all"
    return trial.id in search.front or (wanted and trial.state == "complete")


class Confirmation:
    """Trains the members with further seeds, and then times them all again together."""

    phase = "Confirming the front"

    def __init__(self, plan: Plan, writer: SearchWriter) -> None:
        self._plan, self._writer, self._search, self._seed = plan, writer, writer.search, plan.spec.seed
        self._retimings = 0

    def next_work(self, busy: Collection[Work]) -> Sequence[Work]:
        running = {work.key for work in busy}
        pending = [work for work in self._repeats("expensive") if not work.done and work.key not in running]
        if (budget := self._budget(busy)) is not None:
            left = budget.left - budget.total(self.retimings_due())
            pending = [work for work in pending if budget.seconds(work) <= left]
        if pending and self._runs_spent(busy) < self._plan.max_repeats(self._search.trials_wanted):
            return first_run(pending)
        if busy or self._retimings >= MAX_RETIMINGS or all(work.done for work in self._repeats("timed")):
            return []
        self._retimings += 1
        retiming = self._retiming()
        if budget is None:
            return retiming
        room = budget.left + OVERRUN * budget.compute
        return retiming[: bisect_right(list(accumulate(map(budget.seconds, retiming))), room)]

    def retimings_due(self) -> list[Work]:
        """The timings that would follow if the front stayed as it is."""
        return [] if all(work.done for work in self._repeats("timed")) else self._retiming()

    def is_retiming(self, work: Sequence[Work]) -> bool:
        return work[0].objective.metric.cost == "timed" and work[0].seed != self._seed

    def progress(self) -> tuple[int, int]:
        repeats = [*self._repeats("expensive"), *self._repeats("timed")]
        return sum(work.done for work in repeats), len(repeats)

    def _budget(self, busy: Collection[Work]) -> ComputeBudget | None:
        return None if self._plan.proxy_plan is None else ComputeBudget(self._plan, self._writer, busy)

    def _members(self) -> list[TrialRecord]:
        return [trial for trial in self._search.trials if is_repeated(trial, self._search)]

    def _noisy(self, cost: Cost) -> list[BoundObjective]:
        """Those that are repeated here. If the runs of the gap's evidence are refined, those are not."""
        plan = self._plan
        evidence = plan.full_size.quality if plan.full_size and refines(plan) else None
        return [
            objective
            for objective in plan.of_cost(cost)
            if objective.metric.repeats > 1 and (objective is not evidence or objective.name in plan.criteria)
        ]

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
