"""Which job goes to the pool next, and what follows when one is lost. Nothing here loads Ray."""

import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from nas.engine.plan.resources import Capacity, Resources, fits, in_words
from nas.engine.search.dispatcher import Assignment, Dispatcher
from nas.errors import NasError
from nas.plugins.outcome import Killed, Outcome

_QUIET_SECONDS = 60


@dataclass
class _Sent:
    """A job that Ray has, with the work that is left of it. `possible` is when a node last could run it."""

    job: Assignment
    started: bool = False
    told: bool = False
    since: float = field(default_factory=time.monotonic)
    possible: float = field(default_factory=time.monotonic)


class AssignmentTracker:
    def __init__(self, dispatcher: Dispatcher, capacity: Capacity, first: Assignment) -> None:
        self._dispatcher, self._capacity = dispatcher, capacity
        self._nodes, self._workers = capacity.nodes, capacity.workers
        self._waiting = deque([first])
        self._sent: dict[str, _Sent] = {}
        self._deaths: Counter[object] = Counter()
        self._news = True

    @property
    def over(self) -> bool:
        return not (self._sent or self._waiting or self._news)

    def send(self, id: str) -> Assignment | None:
        """The job to run under this id, if there is one and room for it. Jobs go in order."""
        if len(self._sent) >= self._workers or any(each.job.alone for each in self._sent.values()):
            return None
        if not self._waiting and self._news:  # Tune asks all the time, and only results change the answer
            job = self._dispatcher.next_job()
            self._news = job is not None
            self._waiting.extend([job] if job else [])
        if not self._waiting or self._must_wait(self._waiting[0]):
            return None
        sent = self._sent[id] = _Sent(self._waiting.popleft())
        return sent.job

    def _must_wait(self, job: Assignment) -> bool:
        """Ray keeps nothing free for a large request, so small ones would overtake it for ever."""
        if job.alone:
            return bool(self._sent)
        unlike = (
            each.job.resources
            for each in self._sent.values()
            if not each.started and each.job.resources != job.resources
        )
        return any(fits(each, node) and fits(job.resources, node) for each in unlike for node in self._nodes)

    def started(self, id: str) -> None:
        self._sent[id].started = True

    def measured(self, id: str, outcome: Outcome) -> None:
        """The job's next measurement has ended."""
        sent, self._news = self._sent[id], True
        first, sent.job = sent.job.split()
        self._deaths[key := first.work[0].key] += isinstance(outcome, Killed)
        if isinstance(outcome, Killed) and self._deaths[key] <= self._capacity.retries:
            self._dispatcher.say(f"trial {first.work[0].trial.id}  {outcome.error}; trying again")
            self._waiting.appendleft(first)
        else:
            tries = self._deaths.pop(key)
            if isinstance(outcome, Killed) and tries > 1:
                outcome = replace(outcome, error=f"{outcome.error}, {tries} times")
            self._dispatcher.finish(first.work[0], outcome)
        if not sent.job.work:
            del self._sent[id]

    def lost(self, id: str, outcome: Outcome) -> None:
        """The job's worker is gone, and this is what became of the measurement that it was taking."""
        if id in self._sent:
            self.measured(id, outcome)
        if (rest := self._sent.pop(id, None)) is not None:
            self._waiting.append(rest.job)

    def see(self, nodes: Sequence[Resources]) -> None:
        """Take note of the nodes that there are now. Raises NasError if one is missed for too long."""
        if self._capacity.address:
            if len(nodes) != len(self._nodes):
                self._dispatcher.say(f"the cluster has {len(nodes)} node{'s' * (len(nodes) != 1)} now")
            self._nodes, self._workers = nodes, self._capacity.workers_on(nodes)
        now, possible = time.monotonic(), {}
        for sent in (each for each in self._sent.values() if not each.started):
            asked = in_words(sent.job.resources)
            if asked not in possible:
                possible[asked] = any(fits(sent.job.resources, node) for node in self._nodes)
            if possible[asked]:
                sent.possible = now
            elif now - sent.possible > self._capacity.wait:
                raise NasError(
                    f"no node has had {asked} for {self._capacity.wait:g} s (run.wait); "
                    "finished trials are kept, and `nas resume` goes on when there is one"
                )
            idle = not any(each.started or each.told for each in self._sent.values())
            if idle and now - sent.since > _QUIET_SECONDS:
                sent.told = True
                self._dispatcher.say(
                    f"waiting for {asked}, which {'others use' if possible[asked] else 'no node has'}"
                )
