"""The backend of a database. What plans or runs a search is imported only when called."""

import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nas.client.enrolment import create_search, require_same, task_for
from nas.client.portable import require_portable
from nas.engine.events import Notify, Progress
from nas.engine.measure.checkpoints import Checkpoints, weights_file
from nas.errors import BadInput, NasError, NotFound
from nas.results import front as answers
from nas.results.front import Answer
from nas.results.query import Query, names_of
from nas.results.types import Check, Trial, Trials
from nas.settings import PathLike
from nas.shape import Shape
from nas.spec import Spec
from nas.store import SearchRecord, Store, queue
from nas.store.database import database_url
from nas.store.records import TrialState

if TYPE_CHECKING:
    from nas.engine.plan.plan import Plan


class Local:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.flags: Sequence[str] = (
            [] if store.database.url == database_url(None) else ["--db", str(store.database)]
        )

    def __str__(self) -> str:
        return str(self.store.database)

    def searches(self, cursor: str | None, limit: int) -> dict[str, Any]:
        found = self.store.page(int(cursor or 0), limit + 1)
        after = str(found[limit - 1].id) if len(found) > limit else None
        return {"searches": list(map(answers.summary, found[:limit])), "next": after}

    def summary(self, name: str) -> dict[str, Any]:
        return answers.summary(self.store.head(name))

    def trials(self, name: str, cursor: str | None, limit: int, states: Sequence[TrialState]) -> Trials:
        with self.store.snapshot(name) as snapshot:
            return Answer([snapshot], Query()).page(int(cursor or 0), limit, states)

    def trial(self, name: str, id: int) -> Trial:
        with self.store.snapshot(name) as snapshot:
            return Answer([snapshot], Query()).trial(id)

    def shape(self, name: str, id: int) -> Shape:
        with self.store.snapshot(name) as snapshot:
            return snapshot.trial(id).shape

    def measurements(self, name: str, id: int) -> list[dict[str, Any]]:
        with self.store.snapshot(name) as snapshot:
            return answers.measurements(snapshot, id)

    def front(self, name: str, query: Query) -> Trials:
        with self.store.snapshots(names_of(name, query.joint)) as snapshots:
            return Answer(snapshots, query).front()

    def pick(self, name: str, query: Query) -> Trial:
        with self.store.snapshots(names_of(name, query.joint)) as snapshots:
            return Answer(snapshots, query).pick()

    def check(self, name: str, where: Sequence[str], against: str | None, tolerance: float) -> Check:
        from nas.results.check import check

        with self.store.snapshots(names_of(name, [] if against is None else [against])) as snapshots:
            return check(snapshots[0], where, None if against is None else snapshots[-1], tolerance)

    def overview(self, name: str) -> dict[str, Any]:
        from nas.results.overview import overview

        with self.store.snapshot(name) as snapshot:
            return overview(snapshot)

    def tokenizer(self, name: str) -> str | None:
        from nas.data.tokenizer import byte_tokenizer_json

        with self.store.snapshot(name) as snapshot:
            return snapshot.tokenizer() if snapshot.search.inputs.get("data") else byte_tokenizer_json()

    def weights(self, name: str, id: int, scratch: Path) -> Path:
        with self.store.snapshot(name) as snapshot:
            search, shape = snapshot.search, snapshot.trial(id).shape
        file = weights_file(shape, search.inputs["training"], search.spec.proxy.tokens, search.spec.seed)
        kept = Checkpoints(search.inputs.get("checkpoints") or str(self.store.files(search).parent))
        try:
            # A measurement that was reused has its weights with the search that took it.
            for uid in sorted(kept.names(), key=lambda each: each != search.uid):
                with suppress(FileNotFoundError, NotADirectoryError):
                    kept.fetch(f"{uid}/{file}", found := scratch / "proxy.safetensors")
                    return found
        except OSError as error:
            raise NasError(f"cannot read the checkpoints in {kept}: {error}") from None
        raise NotFound(
            f"the trained proxy of trial {id} is not in {kept}: only those of the front and the baseline "
            "are kept, and on a cluster only with run.checkpoints. Export without --weights"
        )

    def path(self, given: PathLike) -> str:
        return str(Path(given).expanduser().absolute())

    def forecast(self, spec: Spec, folder: Path, notify: Notify) -> dict[str, Any]:
        from nas.engine.plan.dry_run import estimate_cost
        from nas.engine.search.tasks import plan_search

        return estimate_cost(plan_search(spec, folder, notify))

    def start(self, spec: Spec, folder: Path, fresh: bool, notify: Notify, detach: bool) -> tuple[str, bool]:
        from nas.engine.search.tasks import plan_search

        require_same(self.store, spec, fresh)
        if detach:
            require_portable(spec)
        plan = plan_search(spec, folder, notify)
        search = create_search(self.store, spec, folder, fresh)
        return search.name, self._run(search, task_for(search, spec), notify, detach, plan)

    def run(self, name: str, task: Mapping[str, Any], notify: Notify, detach: bool) -> bool:
        search = self.store.head(name)
        check_extension(search, task)
        return bool(task or not search.done) and self._run(search, task, notify, detach, None)

    def push(self, name: str, task: Mapping[str, Any]) -> None:
        """Leave a task in the queue, unchecked, if there is anything to do."""
        search = self.store.head(name)
        if task or not search.done:
            with self.store.database.writing() as connection:
                queue.push(self.store.database, connection, name, dict(task))

    def cancel(self, name: str) -> None:
        queue.cancel(self.store.database, self.store.head(name).name)

    def delete(self, name: str) -> None:
        self.store.delete(search := self.store.head(name))
        if location := search.inputs.get("checkpoints"):
            try:
                Checkpoints(location).remove(search.uid)
            except OSError as error:
                raise NasError(f"{name!r} is deleted, but not {location}/{search.uid}: {error}") from None

    def _run(
        self, search: SearchRecord, task: Mapping[str, Any], notify: Notify, detach: bool, plan: "Plan | None"
    ) -> bool:
        from nas.engine.search import driver
        from nas.engine.search.runner import run_in_background
        from nas.engine.search.tasks import make_request

        request = make_request(search, task, notify, plan)
        if not task and search.done:
            return False
        if not task and search.held and (detach or (search.job and search.job.pending)):
            self.push(search.name, task)  # which refuses if it is being cancelled
            return True
        if detach:
            require_portable(request.plan.spec)
            self.push(search.name, task)
            run_in_background(self.store, search)
            return True
        notify(Progress("Starting", line=f"Search {search.name!r}, stored in {self}"))
        try:
            driver.run_driver(self.store.location, search.name, request, notify)
        except KeyboardInterrupt as interruption:
            again = (
                "the command again"
                if request.evaluate
                else shlex.join(["nas", "resume", search.name, *self.flags])
            )
            interruption.add_note(f"Every finished trial is kept. To go on, run: {again}")
            raise
        return False


def check_extension(search: SearchRecord, task: Mapping[str, Any]) -> None:
    if (trials := task.get("trials")) is not None and trials < min(search.trials_wanted, search.stats.trials):
        raise BadInput(
            f"--trials is the number in all, and {search.name!r} has {search.stats.trials} already"
        )
