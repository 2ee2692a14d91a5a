"""The durable queue of jobs. A runner claims one by taking its search's lease."""

from collections.abc import Collection
from typing import Any, NamedTuple

import sqlalchemy as sa

from nas.errors import Busy, NasError
from nas.store import lease
from nas.store import tables as t
from nas.store.database import Database

# A job whose process dies this often in a row, with nothing new stored, is given up.
ATTEMPTS = 5


class Claim(NamedTuple):
    name: str
    owner: str


def push(
    database: Database, connection: sa.Connection, name: str, task: dict[str, Any], key: str | None = None
) -> None:
    """Queue a job, unless the same one is waiting or running."""
    search = lease.lock(database, connection, name)
    job = connection.execute(sa.select(t.jobs).filter_by(search_id=search.id)).first()
    if search.cancelled and lease.is_held(search):
        raise Busy(f"the search {name!r} is being cancelled; try again when it has stopped")
    if job is not None and job.pending and not search.cancelled:
        if task == job.task or (not task and "evaluate" not in job.task):
            return
        raise Busy(f"the search {name!r} has another job waiting or running; wait for it, or cancel it")
    if not task and lease.is_held(search):
        return
    lease.require_free(search)
    values = {
        "task": task,
        "pending": True,
        "submitted": database.now,
        "attempts": 0,
        "measurements": 0,
        "error": None,
        "exit_status": None,
    }
    insert = database.insert(t.jobs).values(search_id=search.id, key=key, **values)
    connection.execute(insert.on_conflict_do_update(index_elements=["search_id"], set_=values))
    connection.execute(t.searches.update().filter_by(id=search.id).values(lease.RELEASED))


def submitted_under(database: Database, connection: sa.Connection, key: str, permanent: bool) -> str | None:
    """The search that a request with this key made. Unless `permanent`, a key ends with its job."""
    if database.file is None:  # so that two requests with one key take turns
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(sa.func.hashtext(key))))
    if not permanent:
        connection.execute(t.jobs.update().filter_by(key=key, pending=False).values(key=None))
    name: str | None = connection.scalar(sa.select(t.searches.c.name).join(t.jobs).where(t.jobs.c.key == key))
    return name


def claim(database: Database, running: Collection[str] = (), only: str | None = None) -> Claim | None:
    """The oldest job that nobody is running, now under a lease of this process."""
    if not database.exists():
        return None
    waiting = sa.select(t.searches.c.name, *lease.columns(database)).join(t.jobs).where(t.jobs.c.pending)
    with database.reading() as connection:
        rows = connection.execute(waiting.order_by(t.jobs.c.submitted, t.jobs.c.search_id)).all()
    for row in rows:
        if row.name not in running and only in (None, row.name) and not lease.is_held(row):
            with database.writing() as connection:
                if found := _claim(database, connection, row.name):
                    return found
    return None


def _claim(database: Database, connection: sa.Connection, name: str) -> Claim | None:
    search = lease.lock(database, connection, name)
    job = connection.execute(sa.select(t.jobs).filter_by(search_id=search.id)).first()
    if job is None or not job.pending or lease.is_held(search):
        return None
    stored = search.stats["measurements"]
    attempts = job.attempts + 1 if stored == job.measurements else 1
    if search.cancelled:
        _cancel_idle(connection, search)
    elif attempts > ATTEMPTS:
        error = NasError(f"its process died {ATTEMPTS} times with nothing new stored; see the runner's log")
        end(connection, search.id, error)
        state = {} if "evaluate" in job.task else {"state": "failed", "reason": str(error)}
        connection.execute(t.searches.update().filter_by(id=search.id).values(lease.RELEASED | state))
    else:
        owner = lease.new_owner()
        connection.execute(t.searches.update().filter_by(id=search.id).values(lease.taken(database, owner)))
        connection.execute(
            t.jobs.update().filter_by(search_id=search.id), {"attempts": attempts, "measurements": stored}
        )
        return Claim(name, owner)
    return None


def release(database: Database, held: Claim, interrupted: bool) -> None:
    """After a job's process has ended. Any runner may then claim a pending job at once.

    A process that its runner `interrupted` does not count as a failed attempt.
    """
    with database.writing() as connection:
        ours = t.searches.update().filter_by(name=held.name, owner=held.owner)
        connection.execute(ours.values(owner=None, lease_until=None))
        if interrupted:
            search = sa.select(t.searches.c.id).filter_by(name=held.name).scalar_subquery()
            connection.execute(t.jobs.update().filter_by(search_id=search).values(attempts=0))


def end(connection: sa.Connection, search_id: int, error: NasError | None) -> None:
    outcome = {"error": str(error).replace("\0", ""), "exit_status": error.exit_status} if error else {}
    connection.execute(
        t.jobs.update().filter_by(search_id=search_id, pending=True), {"pending": False} | outcome
    )


def mark_done(connection: sa.Connection, search_id: int) -> None:
    """After a foreground run finishes a search: end its job, unless that is pending with a further task."""
    job = connection.execute(sa.select(t.jobs).filter_by(search_id=search_id)).first()
    if job is not None and not (job.pending and job.task):
        done = {"pending": False, "error": None, "exit_status": None}
        connection.execute(t.jobs.update().filter_by(search_id=search_id), done)


def cancel(database: Database, name: str) -> None:
    """End a waiting job, or ask a driver to stop. A search that is not active stays as it is."""
    with database.writing() as connection:
        search = lease.lock(database, connection, name)
        if lease.is_held(search):
            connection.execute(t.searches.update().filter_by(id=search.id).values(cancelled=True))
        else:
            _cancel_idle(connection, search)


def cancellation(name: str) -> NasError:
    return NasError(f"the search {name!r} was cancelled; finished trials are kept, and `nas resume` goes on")


def _cancel_idle(connection: sa.Connection, search: sa.Row[Any]) -> None:
    end(connection, search.id, cancellation(search.name))
    state = {"state": "cancelled"} if search.state in ("queued", "running", "interrupted") else {}
    connection.execute(t.searches.update().filter_by(id=search.id).values(lease.RELEASED | state))
