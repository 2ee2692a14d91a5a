"""Opening the database, bringing it up to date, and transactions."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import ArgumentError, DBAPIError

from nas.errors import BadInput, NasError
from nas.store.tables import REVISION, VERSION_TABLE

DEFAULT = "nas.db"
LOCK_WAIT_SECONDS = 60


def database_url(location: str | os.PathLike[str] | None) -> sa.URL:
    """The URL for a path or a URL; by default `NAS_DB`, or else `./nas.db`."""
    text = os.fspath(location) if location is not None else os.environ.get("NAS_DB") or DEFAULT
    try:
        url = sa.make_url(text) if "://" in text else sa.URL.create("sqlite", database=text)
    except (ArgumentError, ValueError):
        raise BadInput(
            "cannot read the database URL; give a file's path, or a URL like sqlite:///nas.db"
        ) from None
    if url.get_backend_name() != "sqlite":
        return url
    if url.database in (None, "", ":memory:"):
        raise BadInput("the database must be a file, since a search runs in a process of its own")
    return url.set(database=str(Path(str(url.database)).expanduser().resolve()))


class Database:
    """Nothing is created until the first write."""

    def __init__(self, location: str | os.PathLike[str] | None) -> None:
        self.url = database_url(location)
        self.file = Path(str(self.url.database)) if self.url.get_backend_name() == "sqlite" else None
        self._current = False
        try:
            # No pool: a search object in a notebook holds no file or connection open.
            self.engine = sa.create_engine(self.url, poolclass=sa.NullPool)
        except (ArgumentError, ImportError) as error:
            raise BadInput(
                f"cannot open {self}: {error}; install its driver, or give a file's path"
            ) from None
        if self.file is not None:
            sa.event.listen(self.engine, "connect", _configure_sqlite)

    def __str__(self) -> str:
        return str(self.file) if self.file is not None else self.url.render_as_string(hide_password=True)

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        """One consistent view, which blocks no writer. Ask `exists` first."""
        with self._transaction("BEGIN") as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        if not self.exists():
            self._upgrade()
        # Taking the lock at once waits for other writers; asking for it midway would fail.
        with self._transaction("BEGIN IMMEDIATE") as connection:
            yield connection

    def exists(self) -> bool:
        """Whether our tables are there. Those of an older version are migrated."""
        if self._current or (self.file is not None and not self.file.exists()):
            return self._current
        try:
            with self.reading() as connection:
                if not sa.inspect(connection).has_table(VERSION_TABLE):
                    return False
                revision = connection.scalar(
                    sa.select(sa.column("version_num")).select_from(sa.table(VERSION_TABLE))
                )
        except NasError as error:
            raise BadInput(f"{error}; name another with --db") from error
        if str(revision) > REVISION:
            raise BadInput(
                f"{self} was written by a newer aspect-nas (format {revision}); upgrade to open it"
            )
        if revision != REVISION:
            self._upgrade()
        self._current = True
        return True

    def _upgrade(self) -> None:
        from alembic import command  # slow to import, and seldom needed
        from alembic.config import Config
        from filelock import FileLock

        if self.file is not None:
            try:
                self.file.parent.mkdir(parents=True, exist_ok=True)
                # Switching to the write-ahead log does not wait for other connections, as all else does.
                with (
                    FileLock(self.file.with_name(f"{self.file.name}.files") / "lock"),
                    self._transaction(None) as connection,
                ):
                    connection.exec_driver_sql("PRAGMA journal_mode=WAL")
            except OSError as error:
                raise BadInput(f"cannot create {self}: {error.strerror}; name another with --db") from None
        config = Config()
        config.set_main_option("script_location", "nas.store:migrations")
        with self._transaction("BEGIN IMMEDIATE") as connection:
            config.attributes["connection"] = connection
            command.upgrade(config, "head")
        self._current = True

    @contextmanager
    def _transaction(self, sqlite_begin: str | None) -> Iterator[sa.Connection]:
        try:
            with self.engine.begin() as connection:
                if self.file is not None and sqlite_begin:
                    connection.exec_driver_sql(sqlite_begin)
                yield connection
        except DBAPIError as error:
            raise NasError(f"cannot use the database {self}: {str(error.orig).splitlines()[0]}") from error


def _configure_sqlite(connection: Any, _: object) -> None:
    connection.isolation_level = None  # transactions begin when we say so
    connection.execute(f"PRAGMA busy_timeout={LOCK_WAIT_SECONDS * 1000}")
    connection.execute("PRAGMA foreign_keys=ON")
