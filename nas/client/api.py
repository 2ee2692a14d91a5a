"""Starting and resuming searches."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nas.client.backend import Backend, connect
from nas.client.portable import name_of
from nas.client.progress import Watcher, watching
from nas.client.search import Search
from nas.client.waiting import see_through
from nas.errors import BadInput
from nas.settings import PathLike
from nas.spec import Spec, load_spec, validate

SpecLike = Spec | Mapping[str, Any] | PathLike | None


def search(
    spec: SpecLike = None,
    *,
    name: str | None = None,
    budget: int | str | None = None,
    data: PathLike | None = None,
    trials: int | None = None,
    fresh: bool = False,
    detach: bool = False,
    db: PathLike | None = None,
    server: str | None = None,
    progress: Watcher = True,
) -> Search:
    """Run a search to its end, and return it. `name`, `budget`, `data` and `trials` override the spec.

    The same spec under the same name goes on with that search, or returns it if it is finished.
    `fresh` reuses no measurement of other searches. After Ctrl-C, every finished trial is kept.
    With `detach`, this returns at once, and the search runs in the background.
    """
    backend = connect(db, server)
    stated, folder = _read(spec)
    stated = _overridden(stated, backend, budget, data, trials).changed({"name": name})
    with watching(progress) as notify:
        name, queued = backend.start(stated, folder, fresh, notify, detach)
        if queued and not detach:
            see_through(backend, name, notify)
    return Search(name, backend)


def resume(
    name: str,
    *,
    trials: int | None = None,
    retry: bool = False,
    detach: bool = False,
    db: PathLike | None = None,
    server: str | None = None,
    progress: Watcher = True,
) -> Search:
    """Go on with a search, or extend it to `trials` in all, which also renews its time and compute.

    `retry` takes the measurements that failed again.
    """
    backend, trials = connect(db, server), Spec().changed({"run.trials": trials}).run.trials
    task = {key: value for key, value in {"trials": trials, "retry": retry}.items() if value}
    with watching(progress) as notify:
        queued = backend.run(name, task, notify, detach)
        if queued and not detach:
            see_through(backend, name, notify)
    return Search(name, backend)


def dry_run(
    spec: SpecLike = None,
    *,
    budget: int | str | None = None,
    data: PathLike | None = None,
    trials: int | None = None,
    db: PathLike | None = None,
    server: str | None = None,
    progress: Watcher = True,
) -> dict[str, Any]:
    """Check a spec, and estimate its space, memory and time. Nothing is stored."""
    backend = connect(db, server)
    stated, folder = _read(spec)
    with watching(progress) as notify:
        return backend.forecast(_overridden(stated, backend, budget, data, trials), folder, notify)


def time_shapes(
    spec: SpecLike, to: PathLike, *, profile: str | None = None, shapes: int = 100, progress: Watcher = True
) -> int:
    """Time a sample of the space on this device, for `serving.timings` elsewhere. Returns the count."""
    from nas.engine.time_shapes import time_sample

    if not 1 <= shapes <= 2_000:
        raise BadInput(f"time from 1 to 2,000 shapes, not {shapes}")
    with watching(progress) as notify:
        return time_sample(*_read(spec), profile, shapes, Path(to), notify)


def _read(spec: SpecLike) -> tuple[Spec, Path]:
    """The spec, and the folder that its paths are relative to."""
    if isinstance(spec, Spec):
        return spec, Path.cwd()
    if spec is not None and not isinstance(spec, Mapping):
        return load_spec(Path(spec)), Path(spec).absolute().parent.resolve()
    table = dict(spec or {})
    for key in ("objectives", "track"):
        if isinstance(table.get(key), list | tuple):
            table[key] = [name_of(each) for each in table[key]]
    return validate(Spec, table), Path.cwd()


def _overridden(
    spec: Spec, backend: Backend, budget: int | str | None, data: PathLike | None, trials: int | None
) -> Spec:
    path = None if data is None else backend.path(data)
    return spec.changed({"budget.params": budget, "data.path": path, "run.trials": trials})
