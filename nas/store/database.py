"""Opening the database, bringing it up to date, and transactions."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import ArgumentError, DBAPIError, InterfaceError, OperationalError

from nas.errors import BadInput, NasError, Unreachable
from nas.store.tables import REVISION, VERSION_TABLE, metadata
from nas.text import expand_home

DEFAULT = "nas.db"
LOCK_WAIT_SECONDS = 10
# PostgreSQL ends a write that is silent for so long, as its machine may be gone with a search's row locked.
IDLE_SECONDS = 30
# How long a running search waits for a database that is restarting, locked or out of space.
RETRY_SECONDS = 600
_MIGRATION_LOCK = 0x6E6173
# Without these, a server that vanishes is waited for for hours.
_LIMITS = {"connect_timeout": 10, "keepalives_idle": 30, "tcp_user_timeout": 60_000}

# Optuna's, with which a file may be shared.
OPTUNA_TABLES = {"studies", "trials", "version_info"}

T = TypeVar("T")

logger = logging.getLogger(__name__)


def database_url(location: str | os.PathLike[str] | None) -> sa.URL:
    """The URL for a path or a URL; by default `NAS_DB`, or else `./nas.db`."""
    text = os.fspath(location) if location is not None else os.environ.get("NAS_DB") or DEFAULT
    if text != text.encode(errors="replace").decode():
        raise BadInput("the database's path is not valid UTF-8; choose another")
    try:
        url = sa.make_url(text) if "://" in text else sa.URL.create("sqlite", database=text)
    except (ArgumentError, ValueError):
        raise BadInput(
            "cannot read the database URL; give a file's path, or a URL like sqlite:///nas.db"
        ) from None
    if url.host and "@" in f"{url.host}{url.database}":  # or messages would show the rest of the password
        raise BadInput("the database URL has two @ signs; write one in a password as %40")
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() != "sqlite":
        raise BadInput(
            "the database must be SQLite or PostgreSQL: give a file's path, or a postgresql:// URL"
        )
    if url.database in (None, "", ":memory:"):
        raise BadInput("the database must be a file, since a search runs in a process of its own")
    return url.set(database=str(expand_home(str(url.database)).resolve()))


class Database:
    """Nothing is created until the first write.

    Unless it is `pooled`, no connection is kept: a search object in a notebook holds nothing open.
    """

    def __init__(self, location: str | os.PathLike[str] | None, pooled: bool = False) -> None:
        self.url = database_url(location)
        self.file = Path(str(self.url.database)) if self.url.get_backend_name() == "sqlite" else None
        self._current = self._intact = False
        options: dict[str, Any] = {"poolclass": sa.NullPool}
        if pooled and not self.read_only:  # its connections would not see the owner's later writes
            options = {"pool_size": 8, "max_overflow": 8, "pool_pre_ping": self.file is None}
        if self.file is None:
            options["connect_args"] = {
                key: value for key, value in _LIMITS.items() if key not in self.url.query
            }
        try:
            self.engine = sa.create_engine(self.url, **options)
        except ImportError:
            raise BadInput(f"cannot open {self}: install psycopg, which the extra [postgres] has") from None
        except (ArgumentError, ValueError) as error:
            raise BadInput(f"cannot open {self}: {error}") from None
        if self.file is not None:
            sa.event.listen(self.engine, "do_connect", self._choose_mode)
            sa.event.listen(self.engine, "connect", _configure_sqlite)

    def __str__(self) -> str:
        plain = self.url.set(drivername="postgresql").difference_update_query(["password", "sslpassword"])
        return str(self.file) if self.file is not None else plain.render_as_string(hide_password=True)

    @property
    def read_only(self) -> bool:
        """Whether it is a SQLite file that this user cannot write to. That takes its folder as well."""
        if self.file is None or not os.path.isfile(self.file):  # noqa: PTH113 (Path's raises without access)
            return False
        return not (os.access(self.file, os.W_OK) and os.access(self.file.parent, os.W_OK))

    def _choose_mode(self, dialect: Any, record: Any, arguments: list[Any], options: dict[str, Any]) -> None:
        """Even a reader creates a write-ahead log, unless there is one or the file is declared immutable."""
        if self.file is not None and self.read_only:
            mode = "mode=ro" if Path(f"{self.file}-wal").exists() else "immutable=1"
            arguments[0], options["uri"] = f"{self.file.as_uri()}?{mode}", True

    @property
    def now(self) -> sa.ColumnElement[float]:
        """Seconds since 1970 on the database's clock, which all machines share."""
        if self.file is not None:
            return sa.literal_column("((julianday('now') - 2440587.5) * 86400)", sa.Double)
        return sa.literal_column("date_part('epoch', clock_timestamp())", sa.Double)

    def insert(self, table: sa.Table) -> sqlite.Insert | postgresql.Insert:
        """An insert that can say what to do on a conflict."""
        return sqlite.insert(table) if self.file is not None else postgresql.insert(table)

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        """One consistent view, which blocks no writer. Ask `exists` first."""
        begin = "BEGIN" if self.file else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"
        with self._transaction(begin) as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        if self.read_only:
            raise BadInput(f"{self} or its folder is read-only, so it only answers queries; work on a copy")
        if not self.exists():
            self._upgrade()
        self._check_integrity()
        # Taking SQLite's lock at once waits for other writers; asking for it midway would fail.
        limit = f"SET LOCAL idle_in_transaction_session_timeout = '{IDLE_SECONDS}s'"
        with self._transaction("BEGIN IMMEDIATE" if self.file else limit) as connection:
            yield connection

    def exists(self) -> bool:
        """Whether our tables are there. Those of an older version are migrated."""
        if self._current or (self.file is not None and not self.file.exists()):
            return self._current
        with self.reading() as connection:
            tables = set(sa.inspect(connection).get_table_names())
            revisions = sa.select(sa.column("version_num", sa.Text)).select_from(sa.table(VERSION_TABLE))
            revision = connection.scalar(revisions) if VERSION_TABLE in tables else None
        if revision is None:
            ours = {VERSION_TABLE, *metadata.tables} & tables
            if ours or (self.file is not None and tables and not tables >= OPTUNA_TABLES):
                raise BadInput(
                    f"{self} is not an aspect-nas database: it has the table {min(ours or tables)!r}, and "
                    "no version of ours; name another with --db"
                )
            return False
        if str(revision) > REVISION:
            raise BadInput(
                f"{self} was written by a newer aspect-nas (format {revision}); upgrade to open it"
            )
        if revision != REVISION:
            self._upgrade()
        self._current = True
        return True

    def _check_integrity(self) -> None:
        """Check a SQLite file's integrity once, before the first write could make damage worse."""
        if self.file is not None and not self._intact and self.file.exists():
            with self.reading() as connection:
                if (finding := connection.exec_driver_sql("PRAGMA quick_check(1)").scalar()) != "ok":
                    raise self._damaged(str(finding).splitlines()[-1])
            self._intact = True

    def _damaged(self, finding: str) -> BadInput:
        return BadInput(
            f"{self} is damaged, or is no database ({finding}), and is left as it is. "
            "Restore a backup, or name another with --db"
        )

    def _upgrade(self) -> None:
        from alembic import command  # slow to import, and seldom needed
        from alembic.config import Config
        from filelock import FileLock

        self._check_integrity()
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
        lock = "BEGIN IMMEDIATE" if self.file else f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"
        with self._transaction(lock) as connection:
            config.attributes["connection"] = connection
            command.upgrade(config, "head")
        self._current = True

    @contextmanager
    def _transaction(self, first: str | None) -> Iterator[sa.Connection]:
        try:
            with self.engine.begin() as connection:
                if first:
                    connection.exec_driver_sql(first)
                yield connection
        except DBAPIError as error:
            code = getattr(error.orig, "sqlite_errorname", "")
            if code.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
                raise self._damaged(str(error.orig)) from error
            if code.startswith("SQLITE_CANTOPEN") and not (self._current or self._intact):
                raise BadInput(f"cannot open {self}: {error.orig}; name another with --db") from error
            kind = Unreachable if isinstance(error, OperationalError | InterfaceError) else NasError
            raise kind(f"cannot use the database {self}: {str(error.orig).splitlines()[0]}") from error
        except sa.exc.TimeoutError:
            raise Unreachable(f"all connections to the database {self} are busy") from None


def with_retries(work: Callable[[], T]) -> T:
    """Retry while the database is unreachable, for up to RETRY_SECONDS."""
    end, told = time.monotonic() + RETRY_SECONDS, False
    while True:
        try:
            return work()
        except Unreachable as error:
            if time.monotonic() > end:
                raise
            if not told:
                logger.warning("%s; trying again for %d minutes", error, RETRY_SECONDS // 60)
            told = True
        time.sleep(1)


def _configure_sqlite(connection: Any, _: object) -> None:
    connection.isolation_level = None  # transactions begin when we say so
    connection.execute(f"PRAGMA busy_timeout={LOCK_WAIT_SECONDS * 1000}")
    connection.execute("PRAGMA foreign_keys=ON")
