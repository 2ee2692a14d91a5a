"""Creating, reading and deleting searches. Results are written through a SearchWriter."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from nas.data.cache import cache_dir
from nas.errors import NotFound, unknown
from nas.plugins.metric import Metric
from nas.shape import Shape
from nas.store import lease
from nas.store import tables as t
from nas.store.database import Database, with_retries
from nas.store.read import IDS_AT_ONCE, READING, SEARCH_FIELDS, Snapshot, read_search, to_reading
from nas.store.records import Reading, SearchRecord


class Store:
    def __init__(self, location: str | os.PathLike[str] | None = None, pooled: bool = False) -> None:
        self.database = Database(location, pooled)

    @property
    def location(self) -> str:
        """What opens this database from another process. It may hold a password."""
        return str(self.database.file or self.database.url.render_as_string(hide_password=False))

    def files(self, search: SearchRecord) -> Path:
        """The search's checkpoints and working folders, which can be deleted."""
        file = self.database.file
        return (file.with_name(f"{file.name}.files") if file else cache_dir() / "searches") / search.uid

    def create(self, connection: sa.Connection, search: SearchRecord) -> bool:
        """Store a new search. False if its name is taken."""
        row = {name: getattr(search, name) for name in SEARCH_FIELDS if name != "id"}
        row |= {"spec": search.spec.to_dict(), "stats": asdict(search.stats), "cancelled": False}
        insert = self.database.insert(t.searches).on_conflict_do_nothing().returning(t.searches.c.id)
        search.id = connection.scalar(insert, row) or 0
        return bool(search.id)

    def relocate(self, search: SearchRecord) -> None:
        """Store the paths that `relocated` has found, if they are new. Raises Busy if it is running."""
        if search.folder == self.head(search.name).folder:
            return
        inputs = search.inputs | {"database": self.database.file and str(self.database.file)}
        with self.database.writing() as connection:
            lease.require_free(lease.lock(self.database, connection, search.name))
            values = {"folder": search.folder, "spec": search.spec.to_dict(), "inputs": inputs}
            connection.execute(t.searches.update().filter_by(id=search.id), values)

    def names(self) -> list[str]:
        if not self.database.exists():
            return []
        with self.database.reading() as connection:
            return list(connection.scalars(sa.select(t.searches.c.name).order_by(t.searches.c.id)))

    def page(self, after: int, limit: int) -> list[SearchRecord]:
        """The next searches after this id, without their trials."""
        if not self.database.exists():
            return []
        query = sa.select(t.searches.c.name).where(t.searches.c.id > after).order_by(t.searches.c.id)
        with self.database.reading() as connection:
            names = connection.scalars(query.limit(limit)).all()
            return [search for name in names if (search := read_search(self.database, connection, name))]

    @contextmanager
    def snapshots(self, names: Sequence[str]) -> Iterator[list[Snapshot]]:
        """These searches, as of one moment."""
        missing = next((name for name in names if not name.isprintable()), None)
        if missing is None and self.database.exists():
            with self.database.reading() as connection:
                found = {name: read_search(self.database, connection, name) for name in names}
                missing = next((name for name, search in found.items() if search is None), None)
                if missing is None:
                    yield [Snapshot(connection, search) for search in found.values() if search]
                    return
        name = names[0] if missing is None else missing
        if not (known := self.names()):
            raise NotFound(f"there is no search {name!r}, as {self.database} holds none; check --db")
        raise NotFound(str(unknown("search", name, known)))

    @contextmanager
    def snapshot(self, name: str) -> Iterator[Snapshot]:
        with self.snapshots([name]) as (snapshot,):
            yield snapshot

    def head(self, name: str) -> SearchRecord:
        """A search without its trials."""
        with self.snapshot(name) as snapshot:
            return snapshot.search

    def load(self, name: str) -> SearchRecord:
        """A search with all its trials."""
        with self.snapshot(name) as snapshot:
            snapshot.search.trials = snapshot.trials()
            return snapshot.search

    def find(self, wanted: Sequence[tuple[Metric, Shape, int | None, int]]) -> list[Reading | None]:
        """For each metric, shape, tokens and seed, the latest good measurement from any search."""
        keys = [metric.key(shape, tokens, seed) for metric, shape, tokens, seed in wanted]
        query = sa.select(*READING, t.measurements.c.key).filter_by(state="ok")

        def read() -> list[Any]:
            chunks = (keys[start : start + IDS_AT_ONCE] for start in range(0, len(keys), IDS_AT_ONCE))
            with self.database.reading() as connection:  # with ORDER BY, the database may scan the table
                return [
                    row
                    for chunk in chunks
                    for row in connection.execute(query.where(t.measurements.c.key.in_(chunk)))
                ]

        latest = {row.key: row for row in sorted(with_retries(read), key=lambda row: row.id)}
        return [
            to_reading(latest[key], metric.name, reused=True) if key in latest else None
            for key, (metric, *_) in zip(keys, wanted, strict=True)
        ]

    def comparable(self, metric: Metric, most: int) -> Iterator[tuple[Shape, Reading]]:
        """The latest good measurements of any shape that are comparable with this metric's."""
        query = sa.select(*READING, t.measurements.c.key, t.shapes.c.body).join_from(t.measurements, t.shapes)
        query = query.where(t.measurements.c.setup == metric.setup, t.measurements.c.state == "ok")

        def read() -> Sequence[Any]:
            with self.database.reading() as connection:
                return connection.execute(query.order_by(t.measurements.c.id.desc()).limit(most)).all()

        for row in with_retries(read):
            shape = Shape.from_dict(row.body)
            if row.key == metric.key(shape, row.tokens, row.seed):  # or else it lacks a revision
                yield shape, to_reading(row, metric.name, reused=True)

    def delete(self, search: SearchRecord) -> None:
        """Remove a search, its files, and the measurements that no other search uses."""
        ours = sa.select(t.readings.c.measurement_id).where(t.readings.c.search_id == search.id)
        others = sa.select(t.readings.c.measurement_id).where(t.readings.c.search_id != search.id)
        with self.database.writing() as connection:
            if (row := lease.lock(self.database, connection, search.name)).uid != search.uid:
                return  # it was deleted already, and another search has taken its name
            lease.require_free(row)
            unshared = [{"gone": id} for id in connection.scalars(ours.except_(others))]
            connection.execute(t.searches.delete().filter_by(id=search.id))
            if unshared:
                connection.execute(t.measurements.delete().filter_by(id=sa.bindparam("gone")), unshared)
        shutil.rmtree(self.files(search), ignore_errors=True)
