"""Creating, reading and deleting searches. Results are written through a Journal."""

import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields, replace
from datetime import UTC
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from nas.data import cache_dir
from nas.errors import BadInput, NasError, unknown
from nas.plugins.metric import Metric, Outcome
from nas.shape import Shape
from nas.spec import Spec
from nas.store import lease
from nas.store import tables as t
from nas.store.database import Database
from nas.store.records import Reading, SearchRecord, TrialRecord

_SEARCH_FIELDS = [field.name for field in fields(SearchRecord) if field.name in t.searches.c]
_SEARCH = sa.select(*(t.searches.c[name] for name in (*_SEARCH_FIELDS, "owner", "lease_until")))
# Learning curves are most of a database, and only `details` reads them.
_OUTCOME_FIELDS = [field.name for field in fields(Outcome) if field.name != "details"]
_READING = [t.measurements.c[name] for name in ("id", "tokens", "seed", *_OUTCOME_FIELDS)]


class Store:
    def __init__(self, location: str | os.PathLike[str] | None = None) -> None:
        self.database = Database(location)

    @property
    def location(self) -> str:
        """What opens this database from another process. It may hold a password."""
        return str(self.database.file or self.database.url.render_as_string(hide_password=False))

    def files(self, search: SearchRecord) -> Path:
        """The search's checkpoints and working folders, which can be thrown away."""
        file = self.database.file
        return (file.with_name(f"{file.name}.files") if file else cache_dir() / "searches") / search.uid

    def create(self, search: SearchRecord, tokenizer: str | None) -> bool:
        """Store a new search with its metrics. False if its name is taken."""
        row = {name: getattr(search, name) for name in _SEARCH_FIELDS if name != "id"}
        with self.database.writing() as connection:
            if connection.scalar(sa.select(t.searches.c.id).filter_by(name=search.name)) is not None:
                return False
            row |= {"spec": search.spec.to_dict(), "tokenizer": tokenizer}
            search.id = connection.execute(t.searches.insert().returning(t.searches.c.id), row).scalar_one()
            for position, metric in enumerate(search.metrics.values()):
                connection.execute(t.metrics.insert(), metric_row(search, metric, position))
        return True

    def names(self) -> list[str]:
        if not self.database.exists():
            return []
        with self.database.reading() as connection:
            return list(connection.scalars(sa.select(t.searches.c.name).order_by(t.searches.c.id)))

    def load(self, name: str) -> SearchRecord:
        """A search with all its trials, as of one moment."""
        if self.database.exists() and name.isprintable():
            with self.database.reading() as connection:
                if (search := read_search(connection, name)) is not None:
                    return search
        if not (names := self.names()):
            raise BadInput(f"there is no search {name!r}, as {self.database} holds none; check --db")
        raise unknown("search", name, names)

    def tokenizer(self, search: SearchRecord) -> str | None:
        with self.database.reading() as connection:
            text: str | None = connection.scalar(sa.select(t.searches.c.tokenizer).filter_by(id=search.id))
        return text

    def details(self, reading: Reading) -> dict[str, Any]:
        with self.database.reading() as connection:
            return dict(connection.scalar(sa.select(t.measurements.c.details).filter_by(id=reading.id)) or {})

    def find(self, metric: Metric, shape: Shape, tokens: int | None, seed: int) -> Reading | None:
        """The latest good measurement with this key, from any search."""
        query = sa.select(*_READING).filter_by(key=metric.key(shape, tokens, seed), state="ok")
        with self.database.reading() as connection:
            row = connection.execute(query.order_by(t.measurements.c.id.desc()).limit(1)).mappings().first()
        return None if row is None else _reading(row, metric.name, reused=True)

    def alike(self, metric: Metric, most: int) -> Iterator[tuple[Shape, Reading]]:
        """The latest good measurements of any shape that are comparable with this metric's."""
        query = sa.select(*_READING, t.shapes.c.body).join_from(t.measurements, t.shapes)
        query = query.where(t.measurements.c.setup == metric.setup, t.measurements.c.state == "ok")
        with self.database.reading() as connection:
            rows = connection.execute(query.order_by(t.measurements.c.id.desc()).limit(most)).mappings().all()
        return ((Shape.from_dict(row["body"]), _reading(row, metric.name, reused=True)) for row in rows)

    def delete(self, name: str) -> None:
        """Remove a search, its files, and the measurements that no other search uses."""
        search = self.load(name)
        ours, others = (
            sa.select(t.readings.c.measurement_id).where(test)
            for test in (t.readings.c.search_id == search.id, t.readings.c.search_id != search.id)
        )
        with self.database.writing() as connection:
            require_free(connection, search)
            unshared = [{"gone": id} for id in connection.scalars(ours.except_(others))]
            connection.execute(t.searches.delete().filter_by(id=search.id))
            if unshared:
                connection.execute(t.measurements.delete().filter_by(id=sa.bindparam("gone")), unshared)
        shutil.rmtree(self.files(search), ignore_errors=True)


def metric_row(search: SearchRecord, metric: Metric, position: int) -> dict[str, Any]:
    return {"search_id": search.id, "name": metric.name, "position": position, "definition": asdict(metric)}


def require_free(connection: sa.Connection, search: SearchRecord) -> None:
    query = sa.select(t.searches.c.owner, t.searches.c.lease_until).filter_by(id=search.id).with_for_update()
    owner, until = connection.execute(query).one()
    if lease.is_held(owner, until):
        raise NasError(
            f"the search {search.name!r} is being run by {lease.describe(owner)}; wait for it, or stop it"
        )


def read_search(connection: sa.Connection, name: str) -> SearchRecord | None:
    row = connection.execute(_SEARCH.where(t.searches.c.name == name)).mappings().first()
    if row is None:
        return None
    search = SearchRecord(**{field: row[field] for field in _SEARCH_FIELDS})
    search = replace(search, spec=Spec.model_validate(row["spec"]))
    search.created = search.created.replace(tzinfo=search.created.tzinfo or UTC)

    definitions = (
        sa.select(t.metrics.c.definition).filter_by(search_id=search.id).order_by(t.metrics.c.position)
    )
    search.metrics = {each["name"]: Metric(**each) for each in connection.scalars(definitions)}
    search.front = set(connection.scalars(sa.select(t.front.c.trial_id).filter_by(search_id=search.id)))
    listed = sa.select(t.trials, t.shapes.c.body).join(t.shapes).where(t.trials.c.search_id == search.id)
    trials = {
        each.id: TrialRecord(
            each.id, Shape.from_dict(each.body), each.knobs, each.baseline, each.state, each.reason
        )
        for each in connection.execute(listed.order_by(t.trials.c.id))
    }
    links = sa.select(*_READING, t.readings.c.trial_id, t.readings.c.metric, t.readings.c.reused)
    links = links.join_from(t.readings, t.measurements).where(t.readings.c.search_id == search.id)
    for link in connection.execute(links.order_by(t.measurements.c.id)).mappings():
        trials[link["trial_id"]].readings.append(_reading(link, link["metric"], link["reused"]))
    search.trials = list(trials.values())

    if not lease.is_held(row["owner"], row["lease_until"]):  # its driver was killed before it could say so
        search.state = "interrupted" if search.state == "running" else search.state
        for trial in search.trials:
            trial.state = "queued" if trial.state == "running" else trial.state
    return search


def _reading(row: Mapping[Any, Any], metric: str, reused: bool) -> Reading:
    outcome = Outcome(**{name: row[name] for name in _OUTCOME_FIELDS})
    return Reading(metric, row["tokens"], row["seed"], outcome, reused, row["id"])
