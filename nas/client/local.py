"""The backend of a database. The planner and the driver are slow to import, so queries do not."""

import itertools
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection

from nas.client.backend import Evaluation, Resumption, require_portable
from nas.engine.events import Notify, Progress
from nas.engine.measure.checkpoints import Checkpoints, weights_file
from nas.errors import BadInput, NasError, NotFound, Taken, command_line, working_folder_is_gone
from nas.hashing import digest
from nas.metric_names import MetricName
from nas.plugins.metric import changed_keys
from nas.results import schemas
from nas.results.check import check
from nas.results.front import Answer
from nas.results.overview import Overview, measurements, overview, summary
from nas.results.query import Query
from nas.results.regression import Tolerances
from nas.results.types import Check, Trial, Trials
from nas.settings import PathLike
from nas.shape import Shape
from nas.spec import Spec
from nas.store import SearchRecord, Store, queue
from nas.store.database import database_url
from nas.store.records import TrialState
from nas.store.relocation import has_files, relocated
from nas.text import expand_home

if TYPE_CHECKING:
    from nas.engine.plan.plan import Plan

# These say where and how patiently a search runs, and change no result.
_FREE_KEYS = [
    *(("run", key) for key in ("ray", "node", "wait", "workers", "checkpoints", "retries", "timeout")),
    ("run", "hardware"),
    ("run", "gpus"),
    ("serving", "node"),
]


class Local:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.flags: Sequence[str] = _flags(store)

    def __str__(self) -> str:
        return str(self.store.database)

    def searches(self, cursor: str | None, limit: int) -> schemas.Searches:
        found = self.store.page(int(cursor or 0), limit + 1)
        after = str(found[limit - 1].id) if len(found) > limit else None
        return {"searches": list(map(summary, found[:limit])), "next": after}

    def summary(self, name: str) -> schemas.Search:
        return summary(self.store.head(name))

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
            return measurements(snapshot, id)

    def front(self, name: str, query: Query) -> Trials:
        with self.store.snapshots([name, *query.joint]) as snapshots:
            return Answer(snapshots, query).front()

    def pick(self, name: str, query: Query) -> Trial:
        with self.store.snapshots([name, *query.joint]) as snapshots:
            return Answer(snapshots, query).pick()

    def check(
        self,
        name: str,
        where: Sequence[str],
        against: str | None,
        tolerances: Tolerances,
        across_changes: bool,
    ) -> Check:
        with self.store.snapshots([name] if against is None else [name, against]) as snapshots:
            return check(
                snapshots[0], where, None if against is None else snapshots[-1], tolerances, across_changes
            )

    def overview(self, name: str) -> Overview:
        with self.store.snapshot(name) as snapshot:
            return overview(snapshot)

    def tokenizer(self, name: str) -> schemas.Tokenizer:
        from nas.data.tokenizer import byte_tokenizer_json

        with self.store.snapshot(name) as snapshot:
            inputs = snapshot.search.inputs
            text = snapshot.tokenizer() if inputs.get("data") else byte_tokenizer_json()
        return schemas.Tokenizer(tokenizer=text, special_tokens=inputs.get("special_tokens", {}))

    def base_config(self, name: str, id: int) -> schemas.BaseConfig:
        with self.store.snapshot(name) as snapshot:
            return schemas.BaseConfig(config=snapshot.search.config_for(snapshot.trial(id).shape))

    def weights(self, name: str, id: int, scratch: Path) -> Path:
        with self.store.snapshot(name) as snapshot:
            shape = snapshot.trial(id).shape
        search = self.locate(name)
        own = search.proxy_metric.conditions_for(shape) if search.proxy_metric else {}
        tokens = search.spec.as_planned(search.inputs).proxy.tokens
        file = weights_file(shape, search.inputs["training"] | own, tokens, search.spec.seed)
        kept = Checkpoints(search.inputs.get("checkpoints") or str(self.store.files(search).parent))
        try:
            # A measurement that was reused has its weights with the search that took it.
            for uid in sorted(kept.names(), key=lambda uid: uid != search.uid):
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
        return str(expand_home(given).absolute())

    def dry_run(self, spec: Spec, folder: Path, notify: Notify) -> dict[str, Any]:
        from nas.engine.plan.dry_run import estimate_cost
        from nas.engine.search.gap import with_earlier_runs
        from nas.engine.search.tasks import plan_search

        return estimate_cost(with_earlier_runs(plan_search(spec, folder, notify, dry_run=True), self.store))

    def start(self, spec: Spec, folder: Path, fresh: bool, notify: Notify, detach: bool) -> tuple[str, bool]:
        from nas.engine.search.gap import with_earlier_runs
        from nas.engine.search.tasks import plan_search

        stored = require_same(self.store, spec, fresh, folder)
        if detach:
            require_portable(spec)
        if stored is not None:
            spec = _read_as_stored(spec, stored)
        plan = plan_search(spec, folder, notify, stored=stored)
        with_earlier_runs(plan, self.store)  # so that a wrong name is refused before anything is stored
        search = create_search(self.store, spec, folder, fresh)
        return search.name, self._run(search, task_for(search, spec), notify, detach, plan)

    def evaluate(self, name: str, request: Evaluation, notify: Notify) -> bool:
        return self._run(self.locate(name), {"evaluate": dict(request)}, notify, False, None)

    def resume(self, name: str, request: Resumption, notify: Notify, detach: bool) -> bool:
        search, task = self.locate(name), request.model_dump(exclude_defaults=True)
        check_extension(search, task)
        return bool(task or not search.done) and self._run(search, task, notify, detach, None)

    def locate(self, name: str, here: Path | None = None) -> SearchRecord:
        """A search, with the paths that its files have now. `here` is where to look if they are gone."""
        search = self.store.head(name)
        return relocated(search, self.store.database.file, here or _working_folder(search))

    def push(self, name: str, task: Mapping[str, Any]) -> None:
        """Leave a task in the queue, unchecked, if there is anything to do."""
        search = self.store.head(name)
        if task or not search.done:
            with self.store.database.writing() as connection:
                queue.push(self.store.database, connection, name, dict(task))

    def cancel(self, name: str) -> None:
        queue.cancel(self.store.database, self.store.head(name).name)

    def delete(self, name: str) -> None:
        self.store.delete(search := self.locate(name))
        if location := search.inputs.get("checkpoints"):
            try:
                Checkpoints(location).remove(search.uid)
            except OSError as error:
                raise NasError(f"{name!r} is deleted, but not {location}/{search.uid}: {error}") from None

    def _run(
        self, search: SearchRecord, task: Mapping[str, Any], notify: Notify, detach: bool, plan: "Plan | None"
    ) -> bool:
        """Run the task here, or leave it to a job runner and return True."""
        from nas.engine.search import driver
        from nas.engine.search.runner import run_in_background
        from nas.engine.search.tasks import make_request

        if plan is None:
            self._name_the_folder(search, notify)
        search.trials = self.store.load(search.name).trials  # to look for wrong values
        request = make_request(search, task, notify, plan)
        if not task and search.done:
            return False
        self.store.relocate(search)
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
            resume = command_line("resume", search.name, *self.flags)
            again = "the command again" if request.evaluate else resume
            interruption.add_note(f"Every finished trial is kept. To go on, run: {again}")
            raise
        return False

    def _name_the_folder(self, search: SearchRecord, notify: Notify) -> None:
        """Say whose files are used, if the search has moved or the working folder has files like them."""
        here = str(_working_folder(search))
        moved = search.folder != self.store.head(search.name).folder
        if moved or (search.folder != here and has_files(replace(search, folder=here))):
            notify(Progress("Starting", line=f"The files of {search.name!r} are those in {search.folder}"))


def _working_folder(search: SearchRecord) -> Path:
    """A folder that was deleted holds no files to look for, so the search's own takes its place."""
    return Path(search.folder) if working_folder_is_gone() else Path.cwd()


def _flags(store: Store) -> list[str]:
    """The flags with which a command finds this database."""
    with suppress(FileNotFoundError):  # the default is in the working folder, which may be deleted
        if store.database.url == database_url(None):
            return []
    return ["--db", str(store.database)]


def check_extension(search: SearchRecord, task: Mapping[str, Any]) -> None:
    if (trials := task.get("trials")) is not None and trials < min(search.trials_wanted, search.stats.trials):
        raise BadInput(
            f"--trials is the number in all, and {search.name!r} has {search.stats.trials} already"
        )


def require_same(store: Store, spec: Spec, fresh: bool, folder: Path) -> SearchRecord | None:
    """The search with the spec's name, if any. Raises Taken if it has another spec."""
    try:
        search = None if spec.name is None else store.head(spec.name)
    except NotFound:
        return None
    if search is None or _failed_at_start(search):
        return None
    search = relocated(search, store.database.file, folder)
    if changes := _spec_changes(spec, search):
        longer = len(changes) == 1 and spec.run.trials not in (None, search.spec.run.trials)
        hint = command_line("resume", search.name, "--trials", str(spec.run.trials), *_flags(store))
        raise Taken(
            f"name: {search.name!r} is taken by another spec ({'; '.join(changes[:3])}). "
            + (f"To extend it, run: {hint}" if longer else "Choose another name with --name")
        )
    if fresh and not search.fresh:
        raise Taken(f"--fresh starts a new search, and {search.name!r} exists; choose another with --name")
    return search


def create_search(
    store: Store, spec: Spec, folder: Path, fresh: bool, queued: bool = False, key: str | None = None
) -> SearchRecord:
    """The spec's search. A new one is stored, and with `queued` gets a job.

    A repeated `key` gives the same search. Without a key, so does a nameless spec whose job is pending.
    """
    with suppress(NotFound):
        if spec.name is not None and _failed_at_start(failed := store.head(spec.name)):
            store.delete(failed)
    taken, database = set(store.names()), store.database
    numbered = (f"search-{number}" for number in itertools.count(len(taken) + 1))
    job_key = None
    if queued and not spec.name:
        job_key = f"given {key}" if key else digest([spec.to_dict(), fresh])

    def create(connection: Connection) -> str:
        for name in [spec.name] if spec.name else numbered:
            named = spec.changed({"name": name})
            record = SearchRecord(name, uuid.uuid4().hex, named, str(folder), fresh, datetime.now(UTC))
            if store.create(connection, record):
                if queued:
                    queue.push(database, connection, name, {}, job_key)
                break
        return name

    with database.writing() as connection:
        earlier = job_key and queue.submitted_under(database, connection, job_key, permanent=key is not None)
        name = earlier or create(connection)
    return require_same(store, spec.changed({"name": name}), fresh, folder) or store.head(name)


def task_for(search: SearchRecord, spec: Spec) -> dict[str, Any]:
    """The task that continues a search under this spec. If the spec may fix failures, they are retried."""
    named = _read_as_stored(spec, search).changed({"name": search.name})
    old = (search.spec.objective, search.spec.run.timeout, search.spec.run.retries)
    new = (spec.objective, spec.run.timeout, spec.run.retries)
    return {} if named == search.spec else {"spec": named.to_dict(), "retry": old != new}


def _read_as_stored(spec: Spec, search: SearchRecord) -> Spec:
    """A search that was stored before specs had a `proxy.plan` is manual, and its spec is still its own."""
    same = (spec.proxy.plan, search.spec.proxy.plan) == ("default", "manual")
    return spec.changed({"proxy.plan": "manual"}) if same else spec


def _failed_at_start(search: SearchRecord) -> bool:
    """Such a search gives up its name."""
    return search.state == "failed" and not search.stats.trials and not search.active


def _spec_changes(spec: Spec, search: SearchRecord) -> list[str]:
    """The differences that make it another search.

    An objective that has failed may change its timeout, and all of its table if it never gave a value.
    """
    allowed: list[tuple[str, ...]] = list(_FREE_KEYS)
    allowed += [("profile", name, "node") for name in spec.profile.keys() & search.spec.profile.keys()]
    valued = {MetricName.parse(name).objective for name in search.stats.valued}
    for name in {MetricName.parse(name).objective for name in search.stats.failures}:
        allowed.append(("objective", name, "timeout") if name in valued else ("objective", name))
    return [
        str(change)
        for change in changed_keys(search.spec.to_dict(), _read_as_stored(spec, search).to_dict())
        if not any(change.path[: len(path)] == path for path in allowed)
    ]
