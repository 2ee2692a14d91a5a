"""The store, on SQLite and on PostgreSQL."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, replace
from statistics import median

import numpy as np
import optuna
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from databases import add, execute, opened, reading
from searching import brute_force_front, cli, toy_spec
from shapes import uniform

import nas
from nas.errors import Unreachable
from nas.store import SearchWriter, Store, tables
from nas.store.database import database_url
from nas.store.index import StatsCounter


def test_the_migrations_match_the_tables(database):
    with Store().database.writing() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": tables.VERSION_TABLE})
        assert compare_metadata(context, tables.metadata) == []
    config = Config()
    config.set_main_option("script_location", "nas.store:migrations")
    assert ScriptDirectory.from_config(config).get_current_head() == tables.REVISION


def test_a_database_can_be_shared_with_optuna(database, inline):
    url = database_url(database).render_as_string(hide_password=False)
    optuna.create_study(study_name="theirs", storage=url)
    assert len(nas.search(toy_spec(run={"trials": 3}), progress=False).trials()) == 3
    assert optuna.get_all_study_names(url) == ["theirs"]


def test_a_newer_database_is_refused(database):
    opened("toy").close("finished", None)
    execute(database, "UPDATE nas_version SET version_num = '9999'")
    for command in ("list", "search", "serve", "worker"):
        result = cli(command, *["--port", 0] * (command == "serve"))
        assert result.exit_code == 2 and "newer aspect-nas" in result.stderr
    assert execute(database, "SELECT name FROM nas_searches") == [("toy",)]


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_a_password_is_never_shown(database):
    url = database_url(database)
    for wrong in (url.set(password="hunter2"), url.set(password="", query={"password": "hunter2"})):
        result = cli("list", "--db", wrong.render_as_string(hide_password=False))
        assert (
            result.exit_code == 1
            and "authentication failed" in result.stderr
            and "hunter2" not in result.stderr
        )
    assert "ter2" not in cli("list", "--db", "postgresql://nas:hun@ter2@127.0.0.1/nas").stderr
    opened("toy").close("finished", None)
    assert url.password not in repr(nas.load("toy")) + cli("show", "other").stderr


def test_one_driver_at_a_time(database, monkeypatch):
    monkeypatch.setattr("nas.store.write.HEARTBEAT_SECONDS", 60)  # or the lost lease would interrupt pytest
    first = opened("toy")
    for second in (lambda: SearchWriter(Store(), "toy"), lambda: nas.delete("toy")):
        with pytest.raises(nas.NasError, match="is being run by process"):
            second()
    execute(database, "UPDATE nas_searches SET owner = NULL")
    assert nas.load("toy").state == "interrupted"
    SearchWriter(Store(), "toy").close("finished", None)
    for write in (lambda: add(first, loss=[1]), lambda: first.close("failed", None)):
        with pytest.raises(nas.NasError, match="taken over"):
            write()
    assert nas.load("toy").state == "finished" and not nas.load("toy").trials()


@contextmanager
def breaking(engine, event, condition, error):
    def fail(*arguments):
        if condition(*arguments):
            raise error

    sa.event.listen(engine, event, fail)
    yield
    sa.event.remove(engine, event, fail)


def test_a_result_and_its_front_are_one_transaction(database):
    writer = opened("toy")
    add(writer, loss=[2], latency=[2])
    trial = writer.add_trial(uniform(7), {})
    before = nas.load("toy").trials()
    engine = writer.store.database.engine
    with (
        breaking(engine, "before_cursor_execute", lambda *each: "INTO nas_front" in each[2], KeyError()),
        pytest.raises(KeyError),
    ):
        writer.stage(trial, [reading("loss", 1), reading("latency", 1)])
        writer.commit(trial, ("complete", None))
    assert nas.load("toy").trials() == before
    assert execute(database, "SELECT count(*) FROM nas_measurements") == [(2,)]
    writer.close("failed", None)


@pytest.mark.parametrize("committed", [False, True])
def test_a_write_that_loses_its_connection_is_stored_once(database, monkeypatch, committed):
    writer, faults = opened("toy"), [Unreachable("gone")]
    trial, writing = writer.add_trial(uniform(), {}), writer.store.database.writing

    @contextmanager
    def faulty():
        with writing() as connection:
            yield connection
            if faults and not committed:
                raise faults.pop()
        if faults:
            raise faults.pop()

    monkeypatch.setattr("nas.store.write.HEARTBEAT_SECONDS", 60)
    monkeypatch.setattr(writer.store.database, "writing", faulty)
    writer.stage(trial, [reading("loss", 1), reading("latency", 1)])
    writer.commit(trial, ("complete", None))
    writer.close("finished", None)
    assert not faults and execute(database, "SELECT count(*) FROM nas_measurements") == [(2,)]
    assert Store().load("toy").trials == [trial] and nas.load("toy").summary()["front"] == [1]


@pytest.mark.parametrize("seed", range(3))
def test_what_is_kept_in_step_equals_what_is_worked_out_anew(database, monkeypatch, seed):
    """Values from a few, so that they tie; repeats, failures, and a limit that the reference time moves."""
    for module in ("columns", "index"):
        monkeypatch.setattr(f"nas.store.{module}.PAGE", 4)
    rng, writer = random.Random(seed), opened("toy", ["loss", "latency", "score"], limits=["latency <= 5ms"])
    reader = Store()
    for step in range(70):
        trials = writer.search.trials
        if step % 3 == 0:
            shape = replace(uniform(1, 32, 32 + step), d_model=rng.choice([16, 32]))
            trial, names = writer.add_trial(shape, {}), ["loss", "latency", "score"]
        else:
            trial = trials[rng.choice([*writer.search.front, rng.randint(1, len(trials))]) - 1]
            names = [rng.choice(["loss", "latency"])]
        reference = rng.choice([1, 2, 4])
        new = [
            reading(name, rng.randint(1, 4) * reference, step, reference)
            if name == "latency"
            else reading(name, rng.randint(1, 4), step)
            for name in names
        ]
        writer.stage(trial, new)
        writer.commit(trial, (rng.choices(["complete", "infeasible"], [9, 1])[0], None))

        stored = reader.load("toy")
        scale = median(
            each.outcome.reference for t in stored.trials for each in t.readings if each.outcome.reference
        )
        points = {
            t.id: [
                sign
                * np.mean(
                    [r.outcome.value / (r.outcome.reference or 1) for r in t.readings if r.metric == name]
                )
                for name, sign in (("loss", 1), ("latency", 1), ("score", -1))
            ]
            for t in stored.trials
            if t.state == "complete"
        }
        points = {id: point for id, point in points.items() if point[1] * scale <= 5}
        assert stored.front == brute_force_front(points)
        assert stored.stock_front == brute_force_front(
            {id: p for id, p in points.items() if stored.trials[id - 1].shape.stock}
        )
    assert {each.id for each in nas.load("toy").front(where="depth>0")} == stored.front
    kept, anew = asdict(stored.stats), asdict(StatsCounter(stored).stats())
    for key in ("squares", "references"):
        ours = kept.pop(key)
        assert {name: pytest.approx(list(each)) for name, each in anew.pop(key).items()} == ours
    assert kept == anew
    writer.close("finished", None)


def test_trials_whose_first_results_are_equal_each_add_to_the_noise(database):
    writer = opened("toy")
    add(writer, loss=[1, 2], latency=[1])
    add(writer, loss=[1, 5], latency=[1])
    assert writer.search.stats.squares["loss"] == (0.5 + 8, 2)
    writer.close("finished", None)


def test_readers_see_one_moment_and_hold_up_no_writer(database):
    writer = opened("toy")
    add(writer, loss=[2], latency=[2])
    with Store().snapshot("toy") as snapshot:
        add(writer, loss=[1], latency=[1])
        assert snapshot.table.means("loss").tolist() == [2] and len(snapshot.trials()) == 1
    assert [each.id for each in nas.load("toy").front()] == [2]
    writer.close("finished", None)


def test_searches_that_start_together_share_the_tables_and_their_shapes(database):
    def write(name):
        writer = opened(name)
        for _ in range(5):
            add(writer, loss=[1], latency=[1])
        writer.close("finished", None)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, "abcd"))
    assert [len(each.trials()) for each in nas.searches()] == [5] * 4


def test_a_huge_front_is_thinned_and_says_so(database, monkeypatch):
    writer = opened("toy")
    for step in range(12):
        add(writer, loss=[step], latency=[(12 - step) ** 2])
    writer.close("finished", None)
    search = nas.load("toy")
    picked = search.pick()
    monkeypatch.setattr("nas.results.front.MOST_SHOWN", 6)
    front = search.front()
    assert {1, 12, picked.id} <= {each.id for each in front} and len(front) <= 6
    assert front.recommended.id == picked.id and "of 12 members are shown" in front.warnings[0]


def test_deleting_leaves_nothing_of_a_search(database, inline):
    nas.search(toy_spec(run={"trials": 3}), progress=False)
    nas.delete("toy")
    for table in ("searches", "metrics", "trials", "readings", "measurements", "front", "columns", "jobs"):
        assert execute(database, f"SELECT count(*) FROM nas_{table}") == [(0,)]
