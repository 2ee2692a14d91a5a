import sqlite3
from contextlib import closing

import optuna
import pytest
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from searching import cli, toy_spec

import nas
from nas.store import Journal, Store, tables


def execute(statement):
    with closing(sqlite3.connect("nas.db")) as database, database:
        return database.execute(statement).fetchall()


@pytest.fixture
def search(inline):
    return nas.search(toy_spec(run={"trials": 3}), progress=False)


def test_the_migrations_match_the_tables(here):
    with Store().database.writing() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": tables.VERSION_TABLE})
        assert compare_metadata(context, tables.metadata) == []
    config = Config()
    config.set_main_option("script_location", "nas.store:migrations")
    assert ScriptDirectory.from_config(config).get_current_head() == tables.REVISION


def test_a_database_can_be_shared_with_optuna(inline):
    optuna.create_study(study_name="theirs", storage="sqlite:///nas.db")
    assert len(nas.search(toy_spec(run={"trials": 3}), progress=False).trials()) == 3
    assert optuna.get_all_study_names("sqlite:///nas.db") == ["theirs"]


def test_a_newer_or_foreign_file_is_left_untouched(search, here):
    execute("UPDATE nas_version SET version_num = '9999'")
    (here / "notes.txt").write_text("not a database, " * 100)
    for name, cause in (("nas.db", "newer aspect-nas"), ("notes.txt", "not a database")):
        before = (here / name).read_bytes()
        for command in (["list"], ["search"]):
            result = cli(*command, "--db", name)
            assert result.exit_code == 2 and cause in result.stderr
        assert (here / name).read_bytes() == before


def test_one_driver_at_a_time(search):
    first = Journal(Store(), "toy")
    for second in (lambda: Journal(Store(), "toy"), lambda: nas.delete("toy")):
        with pytest.raises(nas.NasError, match="is being run by process"):
            second()
    execute("UPDATE nas_searches SET lease_until = 0")
    Journal(Store(), "toy").close("finished", None)
    with pytest.raises(nas.NasError, match="taken over"):
        first.close("failed", None)
    assert search.state == "finished"


def test_a_result_and_its_front_are_one_transaction(search):
    journal, before = Journal(Store(), "toy"), search.trials().to_dict()
    trial = journal.search.trials[0]
    execute("CREATE TRIGGER refuse BEFORE DELETE ON nas_front BEGIN SELECT RAISE(ABORT, 'disk full'); END")
    with pytest.raises(nas.NasError, match="disk full"):
        journal.record(
            journal.search.trials[min(journal.search.front) - 1], [], lambda _: ("failed", trial.shape.id)
        )
    journal.close("finished", None)
    assert search.trials().to_dict() == before


def test_deleting_leaves_nothing_of_a_search(search):
    nas.delete("toy")
    for table in ("searches", "metrics", "trials", "readings", "measurements", "front"):
        assert execute(f"SELECT count(*) FROM nas_{table}") == [(0,)]
