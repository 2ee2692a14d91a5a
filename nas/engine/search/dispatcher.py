"""Turning a scheduler's work into assignments for the pool, and their outcomes into stored readings."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from nas.engine.events import Notify
from nas.engine.fidelity import Fidelity
from nas.engine.measure.proxy_run import ProxyRecord
from nas.engine.measure.request import BoundObjective, Request
from nas.engine.plan.candidate_filter import CandidateFilter
from nas.engine.plan.limit_filter import FAILURES_TO_STOP
from nas.engine.plan.plan import Plan
from nas.engine.search.cleanup import CheckpointCleaner
from nas.engine.search.derived import DerivedMetric, DerivedMetrics
from nas.engine.search.progress import ProgressMeter
from nas.engine.search.sharing import SharedRuns
from nas.errors import NasError
from nas.plugins.metric import Outcome
from nas.shape.summary import summary
from nas.store import Estimator, Reading, SearchRecord, SearchWriter, TrialRecord
from nas.store.records import Verdict
from nas.units import format_count, format_quantity

FIRST_SECONDS, LEAST_SECONDS, FIRST_MARGIN, MARGIN = 24 * 3600, 1800, 5, 20  # see `Deadlines`
_LENGTH_UNITS = {"tokens": "tokens", "flops": "tokens' FLOPs", "time": "tokens' time"}


class Work(NamedTuple):
    """One measurement of a trial."""

    trial: TrialRecord
    objective: BoundObjective
    fidelity: Fidelity
    seed: int

    @property
    def tokens(self) -> int | None:
        """The tokens in its key. Only an expensive measurement has any."""
        return self.fidelity.tokens if self.objective.metric.cost == "expensive" else None

    @property
    def key(self) -> tuple[int, str, int | None, int]:
        return self.trial.id, self.objective.name, self.tokens, self.seed

    @property
    def done(self) -> bool:
        wanted = self.key[1:]
        return any(
            (reading.metric, reading.tokens, reading.seed) == wanted for reading in self.trial.readings
        )

    def reading(self, outcome: Outcome) -> Reading:
        return Reading(self.objective.name, self.tokens, self.seed, outcome)


def first_run(pending: Sequence[Work]) -> list[Work]:
    """The first measurement, with all others that share its training run."""
    first = pending[0]
    if first.objective.needs != "trained":
        return [first]
    return [
        work
        for work in pending
        if work.objective.needs == "trained"
        and (work.trial.id, work.fidelity, work.seed) == (first.trial.id, first.fidelity, first.seed)
    ]


class Scheduler(Protocol):
    """Decides what to measure next, and which metrics are `derived` from the results."""

    derived: Sequence[DerivedMetric]

    @property
    def phase(self) -> str:
        """What progress events call the current work."""

    def next_work(self, busy: Collection[Work]) -> Sequence[Work]:
        """The work for one worker, given that which is under way. If both are empty, the run is over."""

    def runs_alone(self, work: Sequence[Work]) -> bool:
        """Whether nothing else may run meanwhile."""

    def verdict(self, trial: TrialRecord, running: bool) -> Verdict:
        """The state that the trial's readings give it."""

    def progress(self) -> tuple[int, int]:
        """How many of the phase's steps are done, and how many it has."""

    def share(self, done: int, total: int) -> float:
        """How much of all phases is done, given that `progress`."""

    def finish(self) -> str | None:
        """Settle what is left, and say why the search ended early, if it did."""


@dataclass(frozen=True)
class Assignment:
    """Measurements that one worker takes, one after another."""

    work: Sequence[Work]
    requests: Sequence[Request]
    resources: dict[str, float]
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
        candidates: CandidateFilter,
        notify: Notify,
    ) -> None:
        self._plan, self._writer, self._search = plan, writer, writer.search
        self._scheduler, self._candidates, self._notify = scheduler, candidates, notify
        self._cleaner = CheckpointCleaner(writer, plan.context.checkpoints)
        self._derived = DerivedMetrics(writer, scheduler.derived)
        self._deadlines = Deadlines(plan.spec.run.timeout, writer.search)
        self._shared = SharedRuns(writer)
        self._meter = ProgressMeter(plan.spec.run.time and plan.spec.run.time - writer.seconds)
        self._working = False
        self._busy: dict[object, Work] = {}
        # Busy work is either with a worker, or waits for a twin that is.
        self._running: dict[object, Request] = {}
        self._waiting: list[Sequence[Work]] = []

    def next_assignment(self) -> Assignment | None:
        """The next work that needs a worker. Work that needs none is done on the way."""
        while batch := self._done_waiting() or self._scheduler.next_work(list(self._busy.values())):
            results = [
                (work, self._without_worker(work, stored)) for work, stored in self._with_stored(batch)
            ]
            pending = [work for work, reading in results if reading is None]
            self._busy |= {work.key: work for work in pending}
            self._record([(work, reading) for work, reading in results if reading is not None])
            if self._must_wait(pending):
                self._waiting.append(pending)
            elif pending:
                return self._assign(pending)
        return None

    def complete(self, work: Work, outcome: Outcome) -> None:
        del self._busy[work.key], self._running[work.key]
        self._working = True
        self._record([(work, work.reading(outcome))])
        self._cleaner.clean_if_due({other.trial.id for other in self._busy.values()})

    def finish(self) -> str | None:
        """Call it when no work is left. Returns why the search ended early, if it did."""
        reason = self._scheduler.finish()
        self._derived.finish()
        self._cleaner.finish()
        return reason

    def report(self, line: str | None = None) -> None:
        """Send a progress event, with any message."""
        works, first_seed = (self._busy[key] for key in self._running), self._plan.spec.seed
        # One worker takes all the repeats of timings, in a row.
        running = len(
            {(work.trial.id, work.seed) if work.tokens or work.seed == first_seed else None for work in works}
        )
        done, total = self._scheduler.progress()
        share = self._scheduler.share(done, total)
        event = self._meter.advance(self._scheduler.phase, done, total, share, self._working)
        self._notify(replace(event, running=running, front=len(self._search.front), line=line))

    def _request(self, work: Work, deadline: float | None = None) -> Request:
        return self._plan.request(work.objective, work.trial.shape, work.seed, work.fidelity, deadline)

    def _must_wait(self, batch: Sequence[Work]) -> bool:
        """Whether another trial is training this one's proxy right now."""
        return any(
            running.shape != request.shape and self._shared.serves(running, request)
            for request in (self._request(work) for work in batch if work.tokens)
            for running in self._running.values()
        )

    def _done_waiting(self) -> Sequence[Work]:
        """Some work whose twin has ended, if there is any."""
        for index, batch in enumerate(self._waiting):
            if not self._must_wait(batch):
                for work in batch:
                    del self._busy[work.key]
                return self._waiting.pop(index)
        return []

    def _assign(self, batch: Sequence[Work]) -> Assignment:
        requests, resources = [], dict[str, float]()
        for work in batch:
            if work.trial.state == "queued":
                self._writer.commit(work.trial, self._scheduler.verdict(work.trial, running=True))
            for key, amount in work.objective.resources.items():
                resources[key] = max(amount, resources.get(key, 0))
            trains = work.objective.needs == "trained"
            expected = self._plan.run_seconds(work.trial.shape, work.fidelity) if trains else 0
            deadline = self._deadlines.of(work.objective.name, work.tokens, trains, expected)
            requests.append(self._request(work, deadline))
            self._running[work.key] = requests[-1]
        self.report()
        alone = self._scheduler.runs_alone(batch) or any(work.objective.alone for work in batch)
        # On a cluster, a timing's resources already keep its device free.
        return Assignment(batch, requests, resources, alone and not self._plan.capacity.address)

    def _with_stored(self, batch: Sequence[Work]) -> Iterable[tuple[Work, Reading | None]]:
        if self._search.fresh:
            return ((work, None) for work in batch)
        wanted = [(work.objective.metric, work.trial.shape, work.tokens, work.seed) for work in batch]
        return zip(batch, self._writer.store.find(wanted), strict=True)

    def _without_worker(self, work: Work, stored: Reading | None) -> Reading | None:
        """The reading, if it comes from a timings file, the database or a twin, or is instant."""
        objective, shape = work.objective, work.trial.shape
        if (timings := self._plan.timings.get(objective.name)) is not None:
            return work.reading(timings.outcome(shape, work.seed - self._plan.spec.seed))
        if stored is not None and objective.required <= stored.outcome.metrics.keys():
            own = any(reading.id == stored.id and not reading.reused for reading in work.trial.readings)
            return replace(stored, reused=not own)
        if objective.metric.cost == "instant":
            return work.reading(self._candidates.limit_filter.outcome(objective, shape))
        return self._shared.adopt(self._request(work)) if work.tokens else None

    def _record(self, results: Sequence[tuple[Work, Reading]]) -> None:
        by_trial, lines = defaultdict(list), []
        for work, reading in results:
            by_trial[work.trial.id].append((work, reading))
        busy = {work.trial.id for work in self._busy.values()}
        with self._writer.together(len(by_trial)):
            for id, own in by_trial.items():
                trial, readings = self._search.trials[id - 1], [self._checked(reading) for _, reading in own]
                self._writer.stage(trial, readings, min(work.objective.charge for work, _ in own))
                self._writer.commit(trial, self._scheduler.verdict(trial, id in busy))
                self._deadlines.learn(readings)
                lines.append(_describe(self._search, trial, readings))
        # Results that need no worker come before Ray has started, unless the search needs none at all.
        self._working |= not any(objective.resources for objective in self._plan.all_objectives)
        for line in [line for line in lines if line] or lines[:1]:
            self.report(line)
        self._derived.update({reading.metric for _, reading in results})
        for name in {reading.metric for _, reading in results if reading.outcome.state == "failed"}:
            self._stop_if_broken(name)

    def _checked(self, reading: Reading) -> Reading:
        """Ratios to a reference cannot be averaged with plain values, so a metric must give only one kind."""
        stats = self._search.stats
        other_kind = (reading.metric in stats.references) != bool(reading.outcome.reference)
        if reading.ok and reading.metric in stats.valued and other_kind:
            error = "returned a reference with some values, and none with others"
            return replace(reading, outcome=Outcome("failed", error=error), reused=False, id=None)
        return reading

    def _stop_if_broken(self, name: str) -> None:
        """Stop when an objective has only ever failed, and always in the same way."""
        if self._search.metrics[name].kind == "step" or self._search.has_values(name):
            return  # a ladder can do without one of its sizes
        outcomes = [reading.outcome for found in self._search.readings_of(name).values() for reading in found]
        kinds = {(outcome.state, re.sub(r"\d+", "", outcome.error or "")) for outcome in outcomes}
        if len(outcomes) >= FAILURES_TO_STOP and len(kinds) == 1:
            first = outcomes[0]
            details = f"\n\n{first.traceback.rstrip()}" if first.traceback else ""
            raise NasError(
                f"stopped, as the first {len(outcomes)} measurements of {name} all failed "
                f"alike: {first.error}{details}"
            )


class Deadlines:
    """How long a measurement may take before it counts as hung.

    Unless the spec sets `run.timeout`, a metric's first run gets a day, or `FIRST_MARGIN` times what is
    expected. Later ones get `MARGIN` times what the slowest run so far took per token.
    """

    def __init__(self, timeout: float | None, search: SearchRecord) -> None:
        self._timeout = timeout
        self._seconds_per_token: dict[str, float] = {}
        self.learn(reading for trial in search.trials for reading in trial.readings)

    def learn(self, readings: Iterable[Reading]) -> None:
        slowest = self._seconds_per_token
        for reading in readings:
            if reading.ok and reading.tokens and reading.outcome.seconds:  # a shared run took none
                pace = reading.outcome.seconds / reading.tokens
                slowest[reading.metric] = max(pace, slowest.get(reading.metric, 0))

    def of(self, metric: str, tokens: int | None, needs_proxy: bool, expected: float = 0) -> float:
        """A metric that `needs_proxy` may have to train it, though another metric did so last time."""
        if self._timeout is not None:
            return self._timeout
        if not tokens:
            return LEAST_SECONDS
        if metric not in self._seconds_per_token:
            return max(FIRST_SECONDS, round(FIRST_MARGIN * expected))
        pace = max(self._seconds_per_token.values()) if needs_proxy else self._seconds_per_token[metric]
        return max(LEAST_SECONDS, round(MARGIN * pace * tokens))


def _describe(search: SearchRecord, trial: TrialRecord, readings: Sequence[Reading]) -> str | None:
    """A progress line about new readings. Cheap ones get none, unless they failed."""
    ended, bad = trial.state in ("failed", "infeasible"), [reading for reading in readings if not reading.ok]
    expensive = [reading for reading in readings if reading.tokens is not None]
    if not (ended or bad or expensive):
        return None
    start = f"trial {trial.id}  {summary(trial.shape)}"
    if ended:
        return f"{start}  {trial.state}: {trial.reason}"
    if bad:
        return f"{start}  {bad[0].metric} {bad[0].outcome.state}: {bad[0].outcome.error}"
    estimator, first, values = Estimator(search), expensive[0], []
    for reading in expensive:
        value = estimator.value_of(reading, reading.metric)
        values.append(f"{reading.metric} {format_quantity(value, estimator.unit(reading.metric))}")
    line = f"{start}  {', '.join(values)}"
    if search.metrics[first.metric].by_tokens:
        line += f" at {format_count(first.tokens or 0)} {_LENGTH_UNITS[search.spec.proxy.equal]}"
    if first.seed != search.spec.seed:
        line += f", seed {first.seed}"
    if (run := ProxyRecord.of(first.outcome)) and run.shared_from:
        twin = next((other.id for other in search.trials if other.shape.id == run.shared_from), None)
        return f"{line} (same proxy as {f'trial {twin}' if twin else 'a shape of another search'})"
    return f"{line} (reused)" if first.reused else line
