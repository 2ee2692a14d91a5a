"""Submitting assignments to the pool, and retrying those whose worker is lost. Importing it loads no Ray."""

import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from nas.engine.plan.plan import Plan
from nas.engine.plan.resources import Capacity, Resources, fits, format_resources
from nas.engine.ray.cluster import attached_ray, embedded_ray
from nas.engine.search.dispatcher import Assignment, Dispatcher
from nas.errors import NasError
from nas.plugins.metric import Killed, Outcome

# After so long with nothing running, the user is told what the search is waiting for.
_QUIET_SECONDS = 60


def run_on_pool(dispatcher: Dispatcher, plan: Plan, first: Assignment) -> None:
    """Start or join Ray, and run assignments until the dispatcher has none left."""
    capacity = plan.capacity
    with attached_ray(capacity.address) if capacity.address else embedded_ray(capacity.nodes[0]) as scratch:
        # Ray reads its settings as it is imported, so these come after it is connected.
        from nas.engine.ray.files import FileBundle
        from nas.engine.ray.tune import run_trials

        bundle = FileBundle.pack(plan.context, plan.all_objectives) if capacity.address else None
        run_trials(AssignmentTracker(dispatcher, capacity, first), bundle, scratch)


@dataclass
class _Submitted:
    """What is left of an assignment that Ray has. `last_runnable` is when a node last had its resources."""

    assignment: Assignment
    started: bool = False
    reported: bool = False
    submitted: float = field(default_factory=time.monotonic)
    last_runnable: float = field(default_factory=time.monotonic)


class AssignmentTracker:
    """The `Tracker` of `nas.engine.ray.tune`, which documents the methods. Assignments go out in order."""

    def __init__(self, dispatcher: Dispatcher, capacity: Capacity, first: Assignment) -> None:
        self._dispatcher, self._capacity = dispatcher, capacity
        self._nodes, self._workers = capacity.nodes, capacity.workers
        self._waiting = deque([first])
        self._submitted: dict[str, _Submitted] = {}
        self._kills: Counter[object] = Counter()
        # Tune asks for work all the time, and only a new result can change the dispatcher's answer.
        self._may_have_more = True

    @property
    def finished(self) -> bool:
        return not (self._submitted or self._waiting or self._may_have_more)

    def submit(self, id: str) -> Assignment | None:
        submitted = self._submitted.values()
        if len(submitted) >= self._workers or any(other.assignment.alone for other in submitted):
            return None
        if not self._waiting and self._may_have_more:
            if assignment := self._dispatcher.next_assignment():
                self._waiting.append(assignment)
            self._may_have_more = assignment is not None
        if not self._waiting or self._must_wait(self._waiting[0]):
            return None
        self._submitted[id] = _Submitted(self._waiting.popleft())
        return self._submitted[id].assignment

    def _must_wait(self, assignment: Assignment) -> bool:
        """Ray reserves nothing for a large request, so small ones would overtake it for ever."""
        if assignment.alone:
            return bool(self._submitted)
        pending = [other.assignment.resources for other in self._submitted.values() if not other.started]
        return any(
            asked != assignment.resources and fits(asked, node) and fits(assignment.resources, node)
            for asked in pending
            for node in self._nodes
        )

    def started(self, id: str) -> None:
        self._submitted[id].started = True

    def measured(self, id: str, outcome: Outcome) -> None:
        submitted, self._may_have_more = self._submitted[id], True
        first, submitted.assignment = submitted.assignment.split()
        work, killed = first.work[0], isinstance(outcome, Killed)
        self._kills[work.key] += killed
        if killed and self._kills[work.key] <= self._capacity.retries:
            self._dispatcher.report(f"trial {work.trial.id}  {outcome.error}; trying again")
            self._waiting.appendleft(first)
        else:
            kills = self._kills.pop(work.key)
            if killed and kills > 1:
                outcome = replace(outcome, error=f"{outcome.error}, {kills} times")
            self._dispatcher.complete(work, outcome)
        if not submitted.assignment.work:
            del self._submitted[id]

    def lost(self, id: str, outcome: Outcome) -> None:
        if id in self._submitted:
            self.measured(id, outcome)
        if (rest := self._submitted.pop(id, None)) is not None:
            self._waiting.append(rest.assignment)

    def update_nodes(self, nodes: Sequence[Resources]) -> None:
        if self._capacity.address:
            if len(nodes) != len(self._nodes):
                noun = "node" if len(nodes) == 1 else "nodes"
                self._dispatcher.report(f"the cluster has {len(nodes)} {noun} now")
            self._nodes, self._workers = nodes, self._capacity.workers_on(nodes)
        now, runnable = time.monotonic(), {}
        for pending in self._submitted.values():
            if pending.started:
                continue
            asked = format_resources(pending.assignment.resources)
            if asked not in runnable:
                runnable[asked] = any(fits(pending.assignment.resources, node) for node in self._nodes)
            if runnable[asked]:
                pending.last_runnable = now
            elif now - pending.last_runnable > self._capacity.wait:
                raise NasError(
                    f"no node has had {asked} for {self._capacity.wait:g} s (run.wait); "
                    "finished trials are kept, and `nas resume` goes on when there is one"
                )
            silent = not any(other.started or other.reported for other in self._submitted.values())
            if silent and now - pending.submitted > _QUIET_SECONDS:
                pending.reported = True
                cause = "others use" if runnable[asked] else "no node has"
                self._dispatcher.report(f"waiting for {asked}, which {cause}")
