"""Turning an agenda's work into jobs for the pool, and their outcomes into stored readings."""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from nas.engine.events import Notify, Progress, describe
from nas.engine.measure.request import BoundObjective, Request
from nas.engine.plan.plan import Plan
from nas.engine.search.cleanup import CheckpointCleaner
from nas.engine.search.scheduler import Scheduler
from nas.engine.search.stages import Work
from nas.engine.search.stopping import FAILURES_TO_STOP
from nas.errors import NasError
from nas.plugins.outcome import Outcome
from nas.shape import Shape
from nas.store import Reading, SearchRecord, SearchWriter


@dataclass(frozen=True)
class Assignment:
    """Measurements that one worker takes, one after another."""

    work: Sequence[Work]
    requests: Sequence[Request]
    resources: Mapping[str, float]
    alone: bool

    def split(self) -> tuple["Assignment", "Assignment"]:
        """Its first measurement, and the rest."""
        return (
            replace(self, work=self.work[:1], requests=self.requests[:1]),
            replace(self, work=self.work[1:], requests=self.requests[1:]),
        )


class Dispatcher:
    def __init__(
        self,
        plan: Plan,
        writer: SearchWriter,
        scheduler: Scheduler,
        instant: Callable[[BoundObjective, Shape], Outcome],
        notify: Notify,
        cleaner: CheckpointCleaner,
    ) -> None:
        self._plan, self._writer, self._scheduler = plan, writer, scheduler
        self._instant, self._notify, self._cleaner = instant, notify, cleaner
        self._deadlines = Deadlines(plan.spec.run.timeout, writer.search)
        self._busy: dict[object, Work] = {}

    def next_job(self) -> Assignment | None:
        """The next job that needs a worker. Work that needs none is done on the way."""
        while work := self._scheduler.next_work(list(self._busy.values())):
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
        self._cleaner.now_and_then({each.trial.id for each in self._busy.values()})

    def _alike(self, reading: Reading) -> Reading:
        """Ratios to a reference and plain values cannot be averaged."""
        stats = self._writer.search.stats
        referenced = reading.metric in stats.references
        if reading.ok and reading.metric in stats.valued and referenced != bool(reading.outcome.reference):
            error = "returned a reference with some values, and none with others"
            return replace(reading, outcome=Outcome("failed", error=error), reused=False, id=None)
        return reading

    def _job(self, work: Sequence[Work]) -> Assignment:
        for trial in {each.trial.id: each.trial for each in work if each.trial.state == "queued"}.values():
            self._writer.record(trial, [], partial(self._scheduler.verdict, running=True))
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
        alone = self._scheduler.alone(work) or any(each.instrument.alone for each in work)
        # On a cluster, a timing's resources keep its device free.
        return Assignment(work, requests, resources, alone and not self._plan.capacity.address)

    def _without_worker(self, work: Work) -> Reading | None:
        instrument, shape = work.instrument, work.trial.shape
        if (timings := self._plan.timings.get(instrument.name)) is not None:
            outcomes, repeat = timings.outcomes.get(shape.id, ()), work.seed - self._plan.spec.seed
            missing = Outcome(
                "infeasible",
                error=f"not among the shapes in {timings.path.name}; `nas evaluate` on that device times it",
            )
            return _reading(work, outcomes[repeat] if repeat < len(outcomes) else missing)
        if not self._writer.search.fresh:
            stored = self._writer.store.find(instrument.metric, shape, work.tokens, work.seed)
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
            self._writer.record(trial, readings, partial(self._scheduler.verdict, running=running))
            self._deadlines.learn(readings)
            self.say(describe(self._writer.search, trial, readings))
        for name in {reading.metric for _, reading in results if reading.outcome.state == "failed"}:
            self._stop_if_broken(name)

    def say(self, line: str | None = None) -> None:
        """Report the progress, with any news."""
        running = len({(work.trial.id, work.seed) for work in self._busy.values()})
        done, total = self._scheduler.progress()
        self._notify(
            Progress(self._scheduler.phase, done, total, running, len(self._writer.search.front), line)
        )

    def _stop_if_broken(self, name: str) -> None:
        """Stop when an objective has only ever failed, and always in the same way."""
        if name not in self._plan.instruments or self._writer.search.has_values(name):
            return  # a ladder does without a step
        outcomes = [
            each.outcome
            for trial in self._writer.search.trials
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


FIRST_SECONDS, LEAST_SECONDS, MARGIN = 24 * 3600, 1800, 20


class Deadlines:
    """Unless the spec states a time: a day, and once a metric has a run, many times its slowest pace."""

    def __init__(self, stated: float | None, search: SearchRecord) -> None:
        self._stated = stated
        self._paces: dict[str, float] = {}
        self.learn(reading for trial in search.trials for reading in trial.readings)

    def learn(self, readings: Iterable[Reading]) -> None:
        for each in readings:
            if each.ok and each.tokens:
                pace = each.outcome.seconds / each.tokens
                self._paces[each.metric] = max(pace, self._paces.get(each.metric, 0))

    def of(self, metric: str, tokens: int | None, trains: bool) -> float:
        """A metric that `trains` may have to train the proxy that another one paid for last time."""
        if self._stated is not None:
            return self._stated
        if not tokens:
            return LEAST_SECONDS
        if metric not in self._paces:
            return FIRST_SECONDS
        pace = max(self._paces.values()) if trains else self._paces[metric]
        return max(LEAST_SECONDS, round(MARGIN * pace * tokens))
