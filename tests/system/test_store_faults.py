"""A search whose database restarts, locks or fills up, or which two drivers want."""

import os
import random
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest
from auditing import measurements
from clusters import can_mount, with_tmpfs
from databases import execute, opened
from faults import Subject
from searching import cli
from serving import until

import nas
from nas.store import SearchWriter, Store

TESTS = Path(__file__).parents[1]


@pytest.fixture
def rounds(request):
    """Whether to use Ray, and a generator for each round. The long form has five, on Ray."""
    long, seed = request.config.getoption("kills") > 1, request.config.getoption("fault_seed")
    return long, [random.Random(f"{seed} {number}") for number in range(5 if long else 1)]


def survive(database, ray, luck, fault, complaint):
    subject = Subject(database, ray)
    with subject.start() as owner:
        subject.await_results(owner, luck.randint(1, 10))
        with fault():
            until(lambda: complaint in owner.log.read_text() or owner.process.poll() is not None)
        owner.ends_well()
    assert complaint in owner.log.read_text() and "Traceback" not in owner.log.read_text()
    subject.audit()


@pytest.fixture
def own_server():
    """A PostgreSQL server that no other test uses: its URL, and its pg_ctl."""
    if not os.environ.get("NAS_TEST_POSTGRES"):
        pytest.skip("no PostgreSQL server: run `.ci/postgres make test-system`")
    argv = [TESTS.parent / ".ci/postgres", "sh", "-c", 'echo "$NAS_TEST_POSTGRES"; cat']
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        url = holder.stdout.readline().strip()
        data = Path(execute(url, "SHOW data_directory")[0][0])
        program = Path((data / "postmaster.opts").read_text().split()[0]).with_name("pg_ctl")
        owner = {"user": data.owner()} if os.getuid() == 0 else {}

        def control(*arguments):
            argv = [program, "-D", data.name, "-l", "log", *arguments]
            subprocess.run(argv, cwd=data.parent, check=True, stdout=subprocess.DEVNULL, **owner)

        yield url, control


def test_postgresql_crashes_and_comes_back(here, own_server, rounds):
    url, control = own_server

    @contextmanager
    def down():
        control("stop", "-m", "immediate")
        yield
        control("restart")

    for luck in rounds[1]:
        survive(url, rounds[0], luck, down, "trying again")


def test_sqlite_is_locked(here, rounds):
    @contextmanager
    def locked():
        with closing(sqlite3.connect("nas.db", timeout=60)) as connection:
            connection.execute("BEGIN EXCLUSIVE")
            yield

    for luck in rounds[1]:
        survive("nas.db", rounds[0], luck, locked, "database is locked; trying again")


def fill_the_disk(ray, seed):
    """It runs in a process that has a small file system at `disk`."""

    @contextmanager
    def full():
        with suppress(OSError), Path("disk/filler").open("wb", buffering=0) as file:
            while True:
                file.write(bytes(4096))
        yield
        Path("disk/filler").unlink()

    survive("disk/nas.db", ray, random.Random(seed), full, "disk is full; trying again")


@pytest.mark.skipif(not can_mount(), reason="needs to mount a small file system")
def test_the_disk_is_full(here, rounds):
    (here / "disk").mkdir()
    for luck in rounds[1]:
        script = f"import test_store_faults as it; it.fill_the_disk({rounds[0]}, {luck.random()})"
        argv = [*with_tmpfs(here / "disk", "16m"), sys.executable, "-c", script]
        subprocess.run(argv, env=os.environ | {"PYTHONPATH": f"{TESTS}/support:{TESTS}/system"}, check=True)


def test_of_two_drivers_one_runs_and_one_that_lost_its_lease_writes_nothing(database, here):
    subject = Subject(database, ray=False)
    with subject.start() as frozen:
        subject.await_results(frozen, 5)
        (here / "hold").touch()
        with Store().database.writing() as connection:  # so that it is not stopped with a lock in hand
            connection.exec_driver_sql("UPDATE nas_searches SET lease_until = 0")
            (driver := frozen.drivers()[0]).send_signal(signal.SIGSTOP)

        with subject.start() as one, subject.start() as other:
            loser = until(lambda: next((owner for owner in (one, other) if owner.process.poll()), None))
            assert "is being run by process" in loser.log.read_text()
            (here / "hold").unlink()
            (one if loser is other else other).ends_well()

        before = measurements(database), execute(database, "SELECT revision, state FROM nas_searches")
        driver.send_signal(signal.SIGCONT)
        assert frozen.process.wait(60) != 0 and "taken over" in frozen.log.read_text()
    assert (measurements(database), execute(database, "SELECT revision, state FROM nas_searches")) == before
    subject.audit()


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_a_driver_that_vanishes_within_a_write_holds_up_no_other(database, monkeypatch):
    monkeypatch.setattr("nas.store.database.IDLE_SECONDS", 1)
    opened("toy").close("interrupted", None)
    with pytest.raises(nas.NasError), Store().database.writing() as vanished:
        vanished.exec_driver_sql("UPDATE nas_searches SET reason = 'never stored'")
        SearchWriter(Store(), "toy").close("finished", None)
    assert execute(database, "SELECT state, reason FROM nas_searches") == [("finished", None)]


def damage(file):
    content = bytearray(file.read_bytes())
    content[4096:] = random.Random(0).randbytes(len(content) - 4096)
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: file.write_text("my notes, " * 100), "is no database"),
        (damage, "is damaged"),
        (lambda file: os.truncate(file, 10_000), "is damaged"),
        (lambda file: execute(file, "UPDATE nas_version SET version_num = '9999'"), "newer aspect-nas"),
        (lambda file: (file.unlink(), execute(file, "CREATE TABLE orders (id)")), "not an aspect-nas"),
    ],
    ids=["text", "overwritten", "cut short", "newer", "another program's"],
)
def test_a_file_that_cannot_be_used_is_left_as_it_is(here, change, message):
    (writer := opened("toy")).close("interrupted", None)
    writer.store.database.engine.dispose()
    change(file := here / "nas.db")
    before = file.read_bytes()
    for command in (["list"], ["resume", "toy"], ["delete", "toy"], ["serve", "--port", 0]):
        result = cli(*command)
        assert result.exit_code == 2 and message in " ".join(result.stderr.split()), result.stderr
    assert file.read_bytes() == before
