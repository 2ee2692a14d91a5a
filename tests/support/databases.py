"""Empty databases of either kind, and searches that are written into them by hand."""

import os
import shutil
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from shapes import uniform

from nas import Spec
from nas.client.local import create_search
from nas.plugins.metric import Metric, Outcome
from nas.store import Reading, SearchWriter, Store, tables
from nas.store.database import database_url

METRICS = {
    "loss": Metric("loss", "loss", "nats", "min", "expensive", {}, {}, tokens=100, noisy=True, repeats=2),
    "latency": Metric("latency", "latency", "ms", "min", "timed", {}, {}, noisy=True, repeats=2),
    "score": Metric("score", "score", "", "max", "instant", {}, {}),
}


@contextmanager
def new_database(kind, folder):
    if kind == "sqlite":
        yield str(folder / "nas.db")
        return
    if not (server := os.environ.get("NAS_TEST_POSTGRES")):
        pytest.skip("no PostgreSQL server: set NAS_TEST_POSTGRES, or run `.ci/postgres make test`")
    name = f"test_{uuid.uuid4().hex}"
    execute(server, f"CREATE DATABASE {name}")
    try:
        yield sa.make_url(server).set(database=name).render_as_string(hide_password=False)
    finally:
        execute(server, f"DROP DATABASE {name} WITH (FORCE)")


def execute(location, statement):
    engine = sa.create_engine(database_url(location), isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    with engine.connect() as connection:
        result = connection.exec_driver_sql(statement)
        return [tuple(row) for row in result] if result.returns_rows else None


def restore(file, database):
    """The file's rows in this database, in the tables of the file's own format."""
    if "://" not in database:
        shutil.copy(file, database)
        return
    source = sa.create_engine(f"sqlite:///file:{file}?immutable=1&uri=true", poolclass=sa.NullPool)
    target = sa.create_engine(database_url(database), poolclass=sa.NullPool)
    with source.connect() as old, target.begin() as new:
        config = Config(attributes={"connection": new})
        config.set_main_option("script_location", "nas.store:migrations")
        command.upgrade(config, old.scalar(sa.text(f"SELECT version_num FROM {tables.VERSION_TABLE}")))
        new.exec_driver_sql("SET LOCAL timezone = 'UTC'")
        (theirs := sa.MetaData()).reflect(old)
        (ours := sa.MetaData()).reflect(new)
        for table in (table for table in ours.sorted_tables if table.name != tables.VERSION_TABLE):
            for row in old.execute(sa.select(theirs.tables[table.name])).mappings():
                new.execute(table.insert(), {key: cell for key, cell in row.items() if cell is not None})
            if table.autoincrement_column is not None:
                sequence = f"pg_get_serial_sequence('{table.name}', 'id')"
                new.exec_driver_sql(f"SELECT setval({sequence}, max(id)) FROM {table.name}")


def opened(name, objectives=("loss", "latency"), **keys):
    """The journal of a new search in NAS_DB, with the metrics above."""
    store = Store(pooled=True)
    create_search(store, Spec(name=name, objectives=objectives, **keys), Path.cwd(), fresh=False)
    writer = SearchWriter(store, name)
    for metric in METRICS.values():
        writer.define(metric, {})
    writer.update(state="running", inputs={"baseline_objection": None, "data": None})
    return writer


def reading(metric, value, seed=0, reference=None):
    source = "proxy" if metric == "loss" else "measured"
    return Reading(
        metric, METRICS[metric].tokens, seed, Outcome("ok", value, reference=reference, source=source)
    )


def add(writer, state="complete", **values):
    """A trial of a new shape, with these readings of each metric."""
    count = len(writer.search.trials)
    trial = writer.add_trial(uniform(1 + count % 4, 32, 32 + count), {"number": count})
    readings = [
        reading(name, value, seed) for name, series in values.items() for seed, value in enumerate(series)
    ]
    writer.stage(trial, readings)
    writer.commit(trial, (state, None))
    return trial
