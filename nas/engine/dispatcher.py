"""Turning an agenda's work into jobs for the pool, and their outcomes into stored readings."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from nas.engine.agenda import Agenda
from nas.engine.deadlines import Deadlines
from nas.engine.events import Notify, Progress, describe
from nas.engine.plan import Plan
from nas.engine.pruning import Pruner
from nas.engine.request import Instrument, Request
from nas.engine.stages import Work
from nas.engine.stopping import FAILURES_TO_STOP
from nas.errors import NasError
from nas.plugins.outcome import Outcome
from nas.shape import Shape
from nas.store import Journal, Reading


@dataclass(frozen=True)
class Job:
    """Measurements that one worker takes, one after another."""

    work: Sequence[Work]
    requests: Sequence[Request]
    resources: Mapping[str, float]
    alone: bool

    def split(self) -> tuple["Job", "Job"]:
        """Its first measurement, and the rest."""
        return (
            replace(self, work=self.work[:1], requests=self.requests[:1]),
            replace(self, work=self.work[1:], requests=self.requests[1:]),
        )


class Dispatcher:
    def __init__(
        self,
        plan: Plan,
        journal: Journal,
        agenda: Agenda,
        instant: Callable[[Instrument, Shape], Outcome],
        notify: Notify,
        pruner: Pruner,
    ) -> None:
        self._plan, self._journal, self._agenda = plan, journal, agenda
        self._instant, self._notify, self._pruner = instant, notify, pruner
        self._deadlines = Deadlines(plan.spec.run.timeout, journal.search)
        self._busy: dict[object, Work] = {}

    def next_job(self) -> Job | None:
        """The next job that needs a worker. Work that needs none is done on the way."""
        while work := self._agenda.next_work(list(self._busy.values())):
            known = [(each, self._without_worker(each)) for each in work]
            if left := [each for each, reading in known if reading is None]:
                self._busy |= {each.key: each for each in left}
            self._record([(each, reading) for each, reading in known if reading is not None])
            if left:
                return self._job(left)
        return None

    def finish(self, work: Work, outcome: Outcome) -> None:
        del self._busy[work.key]
        self._record([(work, _reading(work, outcome))])
        self._pruner.now_and_then({each.trial.id for each in self._busy.values()})

    def _alike(self, reading: Reading) -> Reading:
        """Ratios to a reference and plain values cannot be averaged."""
        tally = self._journal.search.tally
        referenced = reading.metric in tally.references
        if reading.ok and reading.metric in tally.valued and referenced != bool(reading.outcome.reference):
            error = "returned a reference with some values, and none with others"
            return replace(reading, outcome=Outcome("failed", error=error), reused=False, id=None)
        return reading

    def _job(self, work: Sequence[Work]) -> Job:
        for trial in {each.trial.id: each.trial for each in work if each.trial.state == "queued"}.values():
            self._journal.record(trial, [], partial(self._agenda.verdict, running=True))
        resources: dict[str, float] = {}
        for key, amount in itertools.chain.from_iterable(each.instrument.resources.items() for each in work):
            resources[key] = max(amount, resources.get(key, 0))
        requests = [
            self._plan.request(
                each.instrument,
                each.trial.shape,
                each.tokens,
                each.seed,
                self._deadlines.of(each.instrument.name, each.tokens, each.instrument.needs == "trained"),
            )
            for each in work
        ]
        self.say()
        alone = self._agenda.alone(work) or any(each.instrument.alone for each in work)
        # On a cluster, a timing's resources keep its device free.
        return Job(work, requests, resources, alone and not self._plan.capacity.address)

    def _without_worker(self, work: Work) -> Reading | None:
        instrument, shape = work.instrument, work.trial.shape
        if (timings := self._plan.timings.get(instrument.name)) is not None:
            outcomes, repeat = timings.outcomes.get(shape.id, ()), work.seed - self._plan.spec.seed
            missing = Outcome(
                "infeasible",
                error=f"not among the shapes in {timings.path.name}; `nas evaluate` on that device times it",
            )
            return _reading(work, outcomes[repeat] if repeat < len(outcomes) else missing)
        if not self._journal.search.fresh:
            stored = self._journal.store.find(instrument.metric, shape, work.tokens, work.seed)
            if stored is not None and instrument.required <= stored.outcome.metrics.keys():
                own = any(each.id == stored.id and not each.reused for each in work.trial.readings)
                return replace(stored, reused=not own)
        return (
            _reading(work, self._instant(instrument, shape)) if instrument.metric.cost == "instant" else None
        )

    def _record(self, results: Sequence[tuple[Work, Reading]]) -> None:
        for trial in {work.trial.id: work.trial for work, _ in results}.values():
            readings = [self._alike(reading) for work, reading in results if work.trial is trial]
            running = any(work.trial is trial for work in self._busy.values())
            self._journal.record(trial, readings, partial(self._agenda.verdict, running=running))
            self._deadlines.learn(readings)
            self.say(describe(self._journal.search, trial, readings))
        for name in {reading.metric for _, reading in results if reading.outcome.state == "failed"}:
            self._stop_if_broken(name)

    def say(self, line: str | None = None) -> None:
        """Report the progress, with any news."""
        running = len({(work.trial.id, work.seed) for work in self._busy.values()})
        done, total = self._agenda.progress()
        self._notify(
            Progress(self._agenda.phase, done, total, running, len(self._journal.search.front), line)
        )

    def _stop_if_broken(self, name: str) -> None:
        """Stop when an objective has only ever failed, and always in the same way."""
        if name not in self._plan.instruments or self._journal.search.has_values(name):
            return  # a ladder does without a step
        outcomes = [
            each.outcome
            for trial in self._journal.search.trials
            for each in trial.readings
            if each.metric == name
        ]
        kinds = {(each.state, re.sub(r"\d+", "", each.error or "")) for each in outcomes}
        if len(outcomes) >= FAILURES_TO_STOP and len(kinds) == 1:
            first = outcomes[0]
            raise NasError(
                f"stopped, as the first {len(outcomes)} measurements of {name} all failed "
                f"alike: {first.error}" + (f"\n\n{first.traceback.rstrip()}" if first.traceback else "")
            )


def _reading(work: Work, outcome: Outcome) -> Reading:
    return Reading(work.instrument.name, work.tokens, work.seed, outcome)
