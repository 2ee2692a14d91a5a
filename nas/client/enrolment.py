"""Giving a spec its search: a new one, or the one that already has its name."""

import itertools
import shlex
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sqlalchemy import Connection

from nas.engine.search.changes import spec_changes
from nas.errors import NotFound, Taken
from nas.hashing import digest
from nas.spec import Spec
from nas.store import SearchRecord, Store, queue


def require_same(store: Store, spec: Spec, fresh: bool) -> SearchRecord | None:
    """The search of the spec's name, if any. One that failed before its first trial holds no name."""
    try:
        search = None if spec.name is None else store.head(spec.name)
    except NotFound:
        return None
    if search is None or _void(search):
        return None
    if changes := spec_changes(spec, search):
        longer = len(changes) == 1 and spec.run.trials not in (None, search.spec.run.trials)
        hint = f"nas resume {shlex.quote(search.name)} --trials {spec.run.trials}"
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
    """The spec's search, stored now if it is new; then with a job, if it is to be `queued`.

    A repeated `key` gives the same search. Without one, so does a nameless spec whose job is not over.
    """
    with suppress(NotFound):
        if spec.name is not None and _void(failed := store.head(spec.name)):
            store.delete(failed)
    taken, database = set(store.names()), store.database
    numbered = (f"search-{number}" for number in itertools.count(len(taken) + 1))
    own_key = None if spec.name or not queued else f"given {key}" if key else digest([spec.to_dict(), fresh])

    def create(connection: Connection) -> str:
        for name in [spec.name] if spec.name else numbered:
            named = spec.changed({"name": name})
            if store.create(
                connection, SearchRecord(name, uuid.uuid4().hex, named, str(folder), fresh, datetime.now(UTC))
            ):
                if queued:
                    queue.push(database, connection, name, {}, own_key)
                break
        return name

    with database.writing() as connection:
        earlier = own_key and queue.submitted_under(database, connection, own_key, permanent=key is not None)
        name = earlier or create(connection)
    return require_same(store, spec.changed({"name": name}), fresh) or store.head(name)


def task_for(search: SearchRecord, spec: Spec) -> dict[str, Any]:
    """A spec may differ from the stored one in its pool, or mend failures, which are then tried again."""
    named = spec.changed({"name": search.name})
    old, new = ((each.objective, each.run.timeout, each.run.retries) for each in (search.spec, named))
    return {} if named == search.spec else {"spec": named.to_dict(), "retry": old != new}


def _void(search: SearchRecord) -> bool:
    return search.state == "failed" and not search.stats.trials and not search.active
