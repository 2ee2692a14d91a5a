"""Databases that released versions wrote must open whole, and go on."""

import json
import shutil
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from stored.write import contents

import nas
from nas.store import tables
from nas.store.database import database_url

FILES = sorted(Path(__file__).parents[1].glob("stored/*.sqlite"))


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
        command.upgrade(config, file.stem)
        new.exec_driver_sql("SET LOCAL timezone = 'UTC'")
        (theirs := sa.MetaData()).reflect(old)
        (ours := sa.MetaData()).reflect(new)
        for table in (each for each in ours.sorted_tables if each.name != tables.VERSION_TABLE):
            for row in old.execute(sa.select(theirs.tables[table.name])).mappings():
                new.execute(table.insert(), {key: each for key, each in row.items() if each is not None})
            if table.autoincrement_column is not None:
                sequence = f"pg_get_serial_sequence('{table.name}', 'id')"
                new.exec_driver_sql(f"SELECT setval({sequence}, max(id)) FROM {table.name}")


def assert_holds(now, then, place="the database"):
    """Later versions may add keys, and nothing else."""
    if isinstance(then, dict | list):
        assert isinstance(now, type(then)) and (isinstance(then, dict) or len(now) == len(then)), place
        for key in then if isinstance(then, dict) else range(len(then)):
            assert_holds(now[key], then[key], f"{place}, {key}")
    else:
        assert now == (pytest.approx(then) if isinstance(then, float) else then), place


def test_the_present_format_has_a_file():
    assert tables.REVISION in [each.stem for each in FILES]


@pytest.mark.parametrize("file", FILES, ids=lambda each: each.stem)
def test_it_opens_whole_and_goes_on(file, database, inline):
    restore(file, database)
    then = json.loads(file.with_suffix(".json").read_text())
    assert_holds(json.loads(json.dumps(contents(database))), then)
    trained, waiting = then
    assert nas.load(trained).pick(best="loss@target").metrics["loss@target"].source == "predicted"
    assert [each.state for each in nas.resume(waiting, trials=5, progress=False).trials()] == ["complete"] * 5
