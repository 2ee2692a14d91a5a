"""Starting and resuming searches. The engine is imported only here and when called, to keep queries quick."""

import itertools
import shlex
import uuid
from collections.abc import Mapping
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nas.client.handle import PathLike, Search
from nas.client.progress import Watcher, watching
from nas.engine.events import Notify, Progress
from nas.errors import BadInput
from nas.plugins import Objective
from nas.plugins.registry import define
from nas.spec import Spec, load_spec, validate
from nas.store import SearchRecord, Store
from nas.store.database import database_url

if TYPE_CHECKING:
    from nas.engine.plan import Plan

SpecLike = Spec | Mapping[str, Any] | PathLike | None


def search(
    spec: SpecLike = None,
    *,
    name: str | None = None,
    budget: int | str | None = None,
    data: PathLike | None = None,
    trials: int | None = None,
    fresh: bool = False,
    db: PathLike | None = None,
    progress: Watcher = True,
) -> Search:
    """Run a search to its end, and return it. `name`, `budget`, `data` and `trials` override the spec.

    The same spec under the same name goes on with that search, or returns it if it is finished.
    `fresh` reuses no measurement of other searches. After Ctrl-C, every finished trial is kept.
    """
    stated, folder = _read(spec, name, budget, data, trials)
    store = Store(db)
    if stated.name in store.names():
        _require_same(stated, store.load(str(stated.name)))
    with watching(progress) as notify:
        plan = _plan(stated, folder, notify)
        record = _create(store, plan, fresh)
        _require_unchanged(plan, record)
        if fresh and not record.fresh:
            raise BadInput(
                f"--fresh starts a new search, and {record.name!r} exists; choose another with --name"
            )
        mended = record.spec != stated.changed({"name": record.name})
        if record.state != "finished" or mended:
            _drive(store, record, plan, None, mended, notify)
    return Search(record.name, store)


def resume(
    name: str,
    *,
    trials: int | None = None,
    retry: bool = False,
    db: PathLike | None = None,
    progress: Watcher = True,
) -> Search:
    """Go on with a search, or extend it to `trials` in all, which also renews its time and compute.

    `retry` takes the measurements that failed again.
    """
    store = Store(db)
    record = store.load(name)
    if trials is not None:
        record.spec.changed({"run.trials": trials})
        if trials < min(record.trials_wanted, len(record.trials)):
            raise BadInput(f"--trials is the number in all, and {name!r} has {len(record.trials)} already")
    if record.state != "finished" or trials is not None or retry:
        with watching(progress) as notify:
            plan = _plan(record.spec, Path(record.folder), notify)
            _require_unchanged(plan, record)
            _drive(store, record, plan, trials, retry, notify)
    return Search(name, store)


def dry_run(
    spec: SpecLike = None,
    *,
    budget: int | str | None = None,
    data: PathLike | None = None,
    trials: int | None = None,
    progress: Watcher = True,
) -> dict[str, Any]:
    """Check a spec, and estimate its space, memory and time. Nothing is stored."""
    from nas.engine.forecast import forecast

    with watching(progress) as notify:
        return forecast(_plan(*_read(spec, None, budget, data, trials), notify))


def time_shapes(
    spec: SpecLike, to: PathLike, *, profile: str | None = None, shapes: int = 100, progress: Watcher = True
) -> int:
    """Time a sample of the space on this device, for `serving.timings` elsewhere. Returns the count."""
    from nas.engine.survey import survey

    if not 1 <= shapes <= 2_000:
        raise BadInput(f"time from 1 to 2,000 shapes, not {shapes}")
    with watching(progress) as notify:
        return survey(*_read(spec), profile, shapes, Path(to), notify)


def _read(
    spec: SpecLike,
    name: str | None = None,
    budget: int | str | None = None,
    data: PathLike | None = None,
    trials: int | None = None,
) -> tuple[Spec, Path]:
    """The spec with its overrides, and the folder that its paths are relative to."""
    folder = Path.cwd()
    if spec is None or isinstance(spec, Mapping):
        table = dict(spec or {})
        for key in ("objectives", "track"):
            if isinstance(table.get(key), list | tuple):
                table[key] = [name_of(each) for each in table[key]]
        stated = validate(Spec, table)
    elif isinstance(spec, Spec):
        stated = spec
    else:
        stated, folder = load_spec(Path(spec)), Path(spec).absolute().parent.resolve()
    path = None if data is None else Path(data).expanduser().absolute()
    return stated.changed(
        {"name": name, "budget.params": budget, "data.path": path, "run.trials": trials}
    ), folder


def name_of(objective: str | Objective) -> str:
    if not isinstance(objective, Objective):
        return objective
    define("objective", objective.name, objective)
    return objective.name


def _plan(spec: Spec, folder: Path, notify: Notify) -> "Plan":
    from nas.engine.plan import make_plan
    from nas.engine.sandbox import Sandbox
    from nas.engine.screen import Screen

    plan = make_plan(spec, folder, notify)
    if plan.limits or plan.timings:
        with closing(Sandbox()) as sandbox:
            Screen(plan, sandbox).require_any()
    return plan


def _create(store: Store, plan: "Plan", fresh: bool) -> SearchRecord:
    """The search of the spec's name, stored now if it is new."""
    from nas.engine.machine import environment

    corpus, taken = plan.setting.corpus, set(store.names())
    numbered = (
        name for number in itertools.count(len(taken) + 1) if (name := f"search-{number}") not in taken
    )
    for name in [plan.spec.name] if plan.spec.name else numbered:
        record = SearchRecord(
            name=name,
            uid=uuid.uuid4().hex,
            spec=plan.spec.changed({"name": name}),
            folder=str(plan.setting.folder),
            inputs=plan.inputs,
            environment=environment(),
            trials_wanted=plan.trials,
            fresh=fresh,
            notes=list(corpus.notes) if corpus else [],
            created=datetime.now(UTC),
            metrics={name: each.metric for name, each in plan.instruments.items()},
        )
        if store.create(record, corpus.tokenizer_json() if corpus else None):
            return record
    record = store.load(name)
    _require_same(plan.spec, record)
    return record


def _require_same(spec: Spec, record: SearchRecord) -> None:
    from nas.engine.changes import spec_changes

    if changes := spec_changes(spec, record):
        longer = len(changes) == 1 and spec.run.trials not in (None, record.spec.run.trials)
        hint = f"nas resume {shlex.quote(record.name)} --trials {spec.run.trials}"
        raise BadInput(
            f"name: {record.name!r} is taken by another spec ({'; '.join(changes[:3])}). "
            + (f"To extend it, run: {hint}" if longer else "Choose another name with --name")
        )


def _require_unchanged(plan: "Plan", record: SearchRecord) -> None:
    from nas.engine.changes import plan_changes

    if changes := plan_changes(plan, record):
        raise BadInput(
            f"{record.name!r} cannot go on, as new results would not compare with its own: "
            f"{'; '.join(changes[:3])}. "
            "Undo the change, or start a search under another name, which reuses whatever still holds"
        )


def _drive(
    store: Store, record: SearchRecord, plan: "Plan", trials: int | None, retry: bool, notify: Notify
) -> None:
    from nas.engine.launch import Order, launch

    notify(Progress("Starting", line=f"Search {record.name!r}, stored in {store.database}"))
    try:
        launch(Order(store.location, record.name, plan, trials, retry), notify)
    except KeyboardInterrupt as interruption:
        elsewhere = [] if store.database.url == database_url(None) else ["--db", str(store.database)]
        command = shlex.join(["nas", "resume", record.name, *elsewhere])
        interruption.add_note(f"Every finished trial is kept. To go on, run: {command}")
        raise
