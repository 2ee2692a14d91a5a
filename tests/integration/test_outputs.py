"""Every file that a user asks for is written whole, and only over one of its own kind."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

import optuna
import pytest
from searching import cli

import nas

SPEC = """
name = "s"
objectives = ["flops", "kv_cache"]
serving.context = 8
objective.latency.seconds = 0
"""
RUNS = "depth,width,params,tokens,loss\n" + "".join(
    f"{depth},{width},{params},{tokens},{2 + 400 / params**0.34 + 410 / tokens**0.28}\n"
    for depth, width in [(4, 256), (6, 384), (8, 512), (10, 640), (12, 768), (16, 1024)]
    for params in [12 * depth * width**2]
    for tokens in (5 * 10**8, 4 * 10**9)
)
WRITERS = {
    "report": ["report", "s"],
    "law": ["fit", "runs.csv"],
    "timings": ["time", "spec.toml", "--shapes", 1],
    "spec": ["advise", "--budget", "1B"],
    "study": ["study", "s"],
    "export": ["export", "s", "--config-only"],
}


@pytest.fixture
def project(inline, here):
    Path("spec.toml").write_text(SPEC)
    Path("runs.csv").write_text(RUNS)
    Path("index.html").write_text("<!doctype html><title>Mine</title>")
    Path("notes.json").write_text('{"about": "aspect_nas_timings", "format": "aspect-nas law"}')
    Path("link").symlink_to("nas.db")
    with closing(sqlite3.connect("other.db")) as other:
        other.execute("CREATE TABLE customers (name)")
    nas.search("spec.toml", trials=2, progress=False)
    return here


def contents(folder):
    """Of the database, its rows: SQLite moves pages between its files by itself."""
    with closing(sqlite3.connect(folder / "nas.db")) as database:
        rows = list(database.iterdump())
    files = (path for path in folder.iterdir() if not path.resolve().name.startswith("nas.db"))
    return rows, {path: path.is_file() and path.read_bytes() for path in files}


@pytest.mark.parametrize("kind", WRITERS)
def test_no_input_database_or_other_kind_of_file_is_replaced(project, kind):
    before = contents(project)
    for name in ("nas.db", "link", "other.db", "spec.toml", "runs.csv", "index.html", "notes.json", "."):
        result = cli(*WRITERS[kind], "--to", name)
        assert result.exit_code == 2 and result.stderr.count("\n") <= 3, (name, result.stderr)
        assert contents(project) == before, name


@pytest.mark.parametrize("kind", ["report", "law", "timings"])
def test_a_file_of_the_same_kind_or_an_empty_one_is_replaced(project, kind):
    (file := Path("out")).touch(0o640)
    Path("to-out").symlink_to(file)
    for name in ("out", "to-out"):
        inode = file.stat().st_ino
        assert cli(*WRITERS[kind], "--to", name).exit_code == 0
        assert file.stat().st_size and file.stat().st_ino != inode and file.stat().st_mode & 0o777 == 0o640
    assert Path("to-out").is_symlink()
    other = "law" if kind == "report" else "report"
    assert "exists already and is not" in cli(*WRITERS[other], "--to", "out").stderr


def test_a_databases_log_is_not_replaced_even_while_it_is_empty(project):
    with closing(sqlite3.connect("nas.db")) as reader:
        reader.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        assert Path("nas.db-wal").stat().st_size == 0
        assert "is a database" in cli("report", "s", "--to", "nas.db-wal").stderr


def test_timings_that_the_spec_reads_are_an_input(project):
    assert cli(*WRITERS["timings"], "--to", "phone.json").exit_code == 0
    Path("spec.toml").write_text(SPEC + '[profile.phone]\ntimings = "phone.json"\n')
    assert "is an input" in cli(*WRITERS["timings"], "--to", "phone.json").stderr


def test_a_write_that_fails_leaves_the_old_file(project, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    search = nas.load("s")
    search.report()
    before = contents(project)
    monkeypatch.setattr(os, "fsync", disk_full)
    for name in ("s.html", "new.html"):
        with pytest.raises(nas.BadInput, match="No space left"):
            search.report(name)
    assert contents(project) == before


def test_a_study_that_is_interrupted_is_removed(project, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    optuna.create_study(storage="sqlite:///shared.db", study_name="theirs")
    with monkeypatch.context() as patch:
        patch.setattr(optuna.storages.RDBStorage, "_create_new_trial", interrupt)
        for name in ("new.db", "shared.db"):
            with pytest.raises(KeyboardInterrupt):
                nas.load("s").to_optuna(name)
    assert not Path("new.db").exists() and optuna.get_all_study_names("sqlite:///shared.db") == ["theirs"]
    assert len(nas.load("s").to_optuna("shared.db").trials) == 2


def test_a_device_is_written_to_and_not_replaced(project):
    nas.load("s").report(os.devnull)
    assert Path(os.devnull).is_char_device()
