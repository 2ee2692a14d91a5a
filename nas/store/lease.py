"""Who may write to a search: one driver at a time, for as long as it keeps renewing its lease."""

import os
import socket
from typing import Any

import psutil
import sqlalchemy as sa

from nas.errors import Busy, NotFound
from nas.store import tables as t
from nas.store.database import Database

SECONDS = 30.0


def new_owner() -> str:
    return f"{socket.gethostname()} {os.getpid()} {os.urandom(4).hex()}"


def columns(database: Database) -> list[sa.ColumnElement[Any]]:
    """What to select for `is_held`."""
    return [t.searches.c.owner, (t.searches.c.lease_until - database.now).label("lease_left")]


def is_held(row: sa.Row[Any]) -> bool:
    """Whether the lease is in force. That of a dead process on this machine need not be waited out."""
    if row.owner is None or row.lease_left <= 0:
        return False
    host, pid, _ = row.owner.rsplit(" ", 2)
    try:
        return host != socket.gethostname() or psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def lock(database: Database, connection: sa.Connection, name: str) -> sa.Row[Any]:
    """The search's id, state, statistics and lease, locked until the transaction ends."""
    own = (t.searches.c[column] for column in ("id", "uid", "name", "state", "stats", "cancelled"))
    query = sa.select(*own, *columns(database)).filter_by(name=name).with_for_update(key_share=True)
    if (row := connection.execute(query).first()) is None:
        raise NotFound(f"there is no search {name!r}")
    return row


def require_free(row: sa.Row[Any]) -> None:
    if is_held(row):
        host, pid, _ = row.owner.rsplit(" ", 2)
        raise Busy(
            f"the search {row.name!r} is being run by process {pid} on {host}; wait for it, or cancel it"
        )


def taken(database: Database, owner: str) -> dict[str, Any]:
    """The values that take or renew a lease."""
    return {"owner": owner, "lease_until": database.now + SECONDS}


RELEASED = {"owner": None, "lease_until": None, "progress": None, "cancelled": False}
