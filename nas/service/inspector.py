"""Planning a submitted spec before it is stored, so that a bad one is refused at once.

Planning runs plug-ins and changes folder, so it has a process of its own, which can be ended.
"""

import itertools
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from nas.engine.events import Progress
from nas.engine.process import ReusableProcess
from nas.errors import BadInput, NoMatch, NotHere, Unreachable
from nas.service.policy import Policy
from nas.service.questions import Question, answer_question
from nas.spec import Spec
from nas.store import SearchRecord, Store
from nas.units import format_count

CHECK_SECONDS, DRY_RUN_SECONDS = 30, 240
# A larger corpus that is not yet tokenised is left to the job.
_QUICK_BYTES = 32 * 2**20
_SAMPLE = 50


class Inspector:
    """Takes one spec or question at a time. With `dry_run`, it returns what `--dry-run` prints."""

    def __init__(self, policy: Policy, store: Store, dry_run: bool) -> None:
        self._policy, self._store, self._dry_run = policy, store, dry_run
        self._seconds = DRY_RUN_SECONDS if dry_run else CHECK_SECONDS
        self._lock = threading.Lock()
        self._child = ReusableProcess(__name__, grace=2)
        # Waiting requests hold threads that queries need, so their number is capped.
        self._slots = threading.BoundedSemaphore(2 if dry_run else 16)

    def __call__(self, spec: Spec | Question, stored: SearchRecord | None = None) -> Any:
        """If the spec has a `stored` search, check that its data and code are unchanged."""
        if not self._slots.acquire(blocking=False):
            raise Unreachable("the service is busy checking other specs; try again")
        try:
            with self._lock:
                answer = self._ask(spec, stored)
        finally:
            self._slots.release()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        self._child.close()

    def _ask(self, spec: Spec | Question, stored: SearchRecord | None) -> object:
        child = self._child.get()
        try:
            child.connection.send((spec, stored, self._policy, self._store.location, self._dry_run))
            return child.receive(self._seconds)
        except TimeoutError:
            self.close()
            return BadInput(
                f"checking this spec took over {self._seconds} s; narrow its knobs or loosen its limits"
            )
        except (EOFError, ConnectionError):
            self.close()
            return BadInput(f"the process that checked this spec {child.ending}")


class _Slow(Exception):
    pass


def serve(connection: Connection) -> None:
    while True:
        request = connection.recv()
        try:
            connection.send(_inspect(*request))
        except (BadInput, NoMatch) as error:
            connection.send(error)
        except Exception as error:
            traceback.print_exc()
            connection.send(
                BadInput(f"this spec cannot be planned ({type(error).__name__}); see the service's log")
            )


def _inspect(
    spec: Spec | Question, stored: SearchRecord | None, policy: Policy, database: str, dry_run: bool
) -> dict[str, Any] | None:
    if isinstance(spec, Question):
        return answer_question(spec)
    from nas.engine.plan.dry_run import estimate_cost
    from nas.engine.search.gap import with_earlier_runs
    from nas.engine.search.tasks import plan_search, require_unchanged

    def stop_if_slow(event: Progress) -> None:
        if event.total > _QUICK_BYTES and not dry_run:
            raise _Slow

    folder = Path(stored.folder) if stored else policy.folders[0]
    if stored is None:
        _check_limits(spec, policy, folder)
    if dry_run:
        plan = plan_search(spec, folder, stop_if_slow, dry_run=True)
        return estimate_cost(with_earlier_runs(plan, Store(database)))
    with suppress(_Slow, NotHere):  # the job's machine may have what this one lacks
        plan = plan_search(spec, folder, stop_if_slow, local=True, stored=stored)
        with_earlier_runs(plan, Store(database))  # which refuses a wrong name
        if stored is not None:
            require_unchanged(plan, stored, any_machine=True)
    return None


def _check_limits(spec: Spec, policy: Policy, folder: Path) -> None:
    """A baseline, a list, or a budget that counts only some parameters can exceed `budget.params`."""
    from nas.data import tokenizer
    from nas.engine.measure.request import within
    from nas.engine.plan.space import make_space
    from nas.plugins.registry import Registry
    from nas.plugins.spaces import draws

    choice = tokenizer.Choice.parse(spec.data.tokenizer, folder)
    vocab = choice.size or tokenizer.vocab_size(tokenizer.load(choice))
    space = make_space(spec, folder, Registry.of(spec.plugins, folder), vocab)
    policy.check_trials(spec.run.trials or space.default_trials)
    with within(folder):
        drawn = draws(space.plugin.open(), space.budget, seed=0, patience=_SAMPLE)
        shapes = [
            space.reference,
            *(draw.shape for draw in itertools.islice(drawn, None if space.listed else _SAMPLE)),
        ]
    if (largest := max(shape.params.total for shape in shapes)) > policy.max_params:
        raise BadInput(
            f"the spec has a shape of {format_count(largest)} parameters, and this service takes at most "
            f"{format_count(policy.max_params)}"
        )
