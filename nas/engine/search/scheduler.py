"""What a search does next: carry on with a trial, start or promote one, or confirm the front."""

from collections.abc import Collection, Sequence
from typing import Protocol

from nas.engine.measure.request import BoundObjective
from nas.engine.plan.candidates import CandidateFilter
from nas.engine.plan.plan import Plan
from nas.engine.search.confirm import Confirmation, is_repeated
from nas.engine.search.history import History
from nas.engine.search.ladder import Ladder
from nas.engine.search.stages import Stages, Work, one_job
from nas.engine.search.stopping import Stopping
from nas.sampler import Strategy
from nas.sampler.problem import Promote
from nas.store import SearchRecord, SearchWriter, TrialRecord
from nas.store.write import Verdict
from nas.units import format_count


class Scheduler(Protocol):
    """Decides what to measure. `busy` is the work that is under way."""

    phase: str

    def next_work(self, busy: Collection[Work]) -> Sequence[Work]:
        """The next job's work. Nothing, with nothing busy, is the end."""

    def alone(self, work: Sequence[Work]) -> bool: ...

    def verdict(self, trial: TrialRecord, running: bool) -> Verdict: ...

    def progress(self) -> tuple[int, int]: ...

    def finish(self) -> str | None:
        """Settle what is left, and say why the search ended early, if it did."""


class SearchScheduler:
    def __init__(self, plan: Plan, writer: SearchWriter, screen: CandidateFilter) -> None:
        self._plan, self._writer, self._search = plan, writer, writer.search
        self._screen, self._stages = screen, Stages(plan, self._search)
        self._stopping = Stopping(plan, writer)
        self._confirmation = Confirmation(plan, self._search)
        self._history = History(plan, writer, self._stages)
        problem = screen.problem()
        self._strategy = Strategy(problem, plan.spec.run.sampler, plan.spec.seed)
        self._total = screen.most_trials(
            [each.shape for each in problem.candidates], self._search.trials_wanted
        )
        self._promoted: dict[int, int] = {}
        self._exhausted = False
        self._ladder: Ladder | None = None
        self.phase = "Searching"

        for trial in self._search.trials:
            if trial.state != "infeasible" and (verdict := self.verdict(trial, False))[0] != trial.state:
                self._settle(trial, verdict)
        if not self._search.trials and plan.domain.baseline is not None:
            writer.add_trial(plan.domain.baseline, None, baseline=True)

    def next_work(self, busy: Collection[Work]) -> Sequence[Work]:
        if self._stopping.must_end():
            return []
        if self._ladder is not None:
            return self._ladder.next_work(busy)
        work = self._carry_on(busy)
        if not work and any(self._disrupts(each.instrument) for each in busy):
            return []  # a batch of new shapes is being timed, and will fill the pool
        while not work and self._step():
            work = self._carry_on(busy)
        if work:
            return work
        if self._starts_left() and busy:
            return []
        self.phase = "Confirming the front"
        if (repeats := self._confirmation.next_work(busy)) or busy or not self._plan.steps:
            return repeats
        self.phase, self._ladder = "Training the ladder", Ladder(self._plan, self._writer)
        return self._ladder.next_work(busy)

    def alone(self, work: Sequence[Work]) -> bool:
        return self._confirmation.is_sitting(work)

    def verdict(self, trial: TrialRecord, running: bool) -> Verdict:
        return self._stages.verdict(trial, running)

    def _settle(self, trial: TrialRecord, verdict: Verdict) -> None:
        self._writer.record(trial, [], lambda _: verdict)

    def _under_way(self, trial: TrialRecord) -> bool:
        """Whether the trial has work left at the rung that it was sent to."""
        target = self._stages.last if trial.baseline else self._promoted.get(trial.id, 0)
        return trial.state in ("queued", "running") and self._stages.next_stage(trial)[0] <= target

    def _carry_on(self, busy: Collection[Work]) -> list[Work]:
        taken = {work.trial.id for work in busy}
        free = (trial for trial in self._search.trials if trial.id not in taken and self._under_way(trial))
        stages = sorted((self._stages.next_stage(trial) for trial in free), key=lambda stage: stage[0] >= 0)
        if not stages:
            return []
        job = one_job(stages[0][1])
        if self._disrupts(job[0].instrument):
            return [work for _, stage in stages for work in stage if work.instrument is job[0].instrument]
        return job

    def _disrupts(self, instrument: BoundObjective) -> bool:
        """Whether a timing makes workers wait or start anew, so that it is better done in batches."""
        unlike = any(each.resources != instrument.resources for each in self._plan.of_cost("expensive"))
        return (
            instrument.metric.cost == "timed" and bool(instrument.resources) and (instrument.alone or unlike)
        )

    def _step(self) -> bool:
        """Let the strategy start or promote trials. False if it has nothing to do now."""
        batched = any(map(self._disrupts, self._plan.instruments.values()))
        for count in range(self._plan.capacity.workers if batched else 1):
            starts_left = self._starts_left()
            step = self._strategy.step(self._history.observed(self._under_way), starts_left)
            if step is None:
                searching = any(map(self._under_way, self._search.trials))
                if starts_left and not searching and not self._exhausted:
                    self._exhausted = True
                    return True  # ask again, now that only promotions are left
                return count > 0
            if isinstance(step, Promote):
                trial = self._search.trials[step.trial - 1]
                self._promoted[trial.id] = self._stages.next_stage(trial)[0]
            else:
                self._writer.add_trial(step.shape, dict(step.values))
        self.phase = "Searching"
        return True

    def _starts_left(self) -> int:
        counted = sum(map(self._stages.counts, self._search.trials))
        left = self._search.trials_wanted - counted
        if left <= 0 or self._exhausted or self._stopping.stop_starting(len(self._search.trials) - counted):
            return 0
        return left

    def progress(self) -> tuple[int, int]:
        if self.phase != "Searching":
            return (self._ladder or self._confirmation).progress()
        tried = (trial for trial in self._search.trials if self._stages.counts(trial))
        done = sum(self._stages.reached_expensive(trial) or not self._under_way(trial) for trial in tried)
        return done, max(done, self._total)

    def finish(self) -> str | None:
        for trial in self._search.trials:
            if trial.state == "queued":
                rung = self._stages.next_stage(trial)[0]
                reason = self._stopping.ended or "unlikely to reach the front"
                after = (
                    f"after {format_count(self._plan.rungs[rung - 1])} tokens" if rung > 0 else "untrained"
                )
                self._settle(trial, ("stopped", f"{after}: {reason}"))
        if self._plan.steps:
            (self._ladder or Ladder(self._plan, self._writer)).predict()
        if self._exhausted and not self._screen.ran_out:
            return "an objective is too slow to screen more shapes with; mark it expensive"
        asked = self._plan.spec.run.trials or self._search.trials_wanted != self._plan.trials
        if self._exhausted and asked and not self._plan.domain.listed:
            return f"the space ran out after {len(self._search.trials)} shapes"
        return self._stopping.ended or self._stopping.reason


class EvaluationScheduler:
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
