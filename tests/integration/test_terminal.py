"""Commands in awkward places: a deleted folder, a narrow encoding, no reader, and names like flags."""

import csv
import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest
from databases import restore
from searching import NAS, cli, cli_json, run, toy_spec

import nas
from nas.plugins.knobs import as_knob, conform

STORED = Path(__file__).parents[1] / "stored/0001.sqlite"
SMALL = {"objectives": ["flops", "kv_cache"], "space": {"kind": "aspect", "depth": 2, "d_ff": [16, 300]}}


@pytest.fixture
def stored(here):
    """The name of a finished search in ./nas.db."""
    restore(STORED, str(here / "nas.db"))
    return nas.searches()[0].name


@pytest.fixture
def gone(here, stored, monkeypatch):
    (here / "gone").mkdir()
    monkeypatch.chdir(here / "gone")
    (here / "gone").rmdir()


def test_absolute_paths_need_no_working_folder(here, stored, gone, inline):
    (here / "spec.json").write_text(json.dumps(SMALL))
    database = ["--db", here / "nas.db"]
    for command in (
        ["shape", "gpt2"],
        ["advise", "--budget", "1B"],
        ["spaces"],
        ["objectives"],
        ["list", *database],
        ["front", stored, *database],
        ["report", stored, "--to", here / "report.html", *database],
        ["search", here / "spec.json", "--name", "new", "--trials", 1, *database],
        ["resume", "new", "--trials", 2, *database],
    ):
        result = cli(*command)
        assert result.exit_code == 0, (command, result.stderr)


def test_pytorch_loads_in_a_deleted_folder(here, stored, gone):
    result = run("export", stored, "--config-only", "--to", here / "model", "--db", here / "nas.db")
    assert result.returncode == 0 and (here / "model/config.json").exists(), result.stdout


def test_relative_paths_blame_the_deleted_folder(here, stored, gone):
    database = ["--db", here / "nas.db"]
    for command in (
        ["list"],
        ["worker"],
        ["search", *database],
        ["search", "spec.toml", *database],
        ["shape", "config.json"],
        ["fit", "runs.csv"],
        ["objectives", "--plugin", "mine.py"],
        ["report", stored, *database],
    ):
        result = cli(*command)
        assert result.exit_code == 2 and "working folder no longer exists" in result.stderr, command
    with pytest.raises(nas.BadInput, match="working folder"):
        nas.load(stored)
    with pytest.raises(nas.BadInput, match="json does not exist"):
        nas.load_shape(here / "absent.json")


def test_an_ascii_terminal_gets_aligned_tables(stored):
    result = run("front", stored, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert result.returncode == 0 and result.stdout.isascii() and "+/- and brackets give 90%" in result.stdout
    rows = [line for line in result.stdout.splitlines() if "|" in line]
    assert "+/-" in "".join(rows) and len({row.rindex("|") for row in rows}) == 1


def test_csv_keeps_what_the_terminal_cannot_print(here):
    (here / "é日.json").write_text(json.dumps(nas.load_shape("gpt2").to_dict()))
    result = run("shape", "é日.json", "--format", "csv", env=os.environ | {"PYTHONIOENCODING": "cp437"})
    assert next(csv.DictReader(result.stdout.splitlines()))["name"] == "é日.json"
    assert result.returncode == 0 and "UTF-8" in result.stderr


def test_a_reader_that_leaves_is_no_error():
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing) as pipe:
        result = subprocess.run([NAS, "shape", "gpt2"], stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("rest", "status", "message"),
    [
        ("shape gpt2 >&-", 0, ""),
        ("shape absent 2>&-", 2, ""),
        ("--help >/dev/full", 1, "error: cannot write to standard output: No space left on device\n"),
    ],
)
def test_a_closed_or_full_stream(rest, status, message):
    result = run("-c", f"{shlex.quote(NAS)} {rest}", program="sh")
    assert (result.returncode, result.stdout, result.stderr) == (status, "", message)


@pytest.mark.parametrize("name", ["-x", "--db"])
def test_suggested_commands_work_for_a_name_like_a_flag(inline, name):
    Path("spec.json").write_text(json.dumps(toy_spec(space={"kind": "aspect", "depth": [2, 6]})))
    start = ["search", "spec.json", "--name", name, "--db", "my runs.db", "--trials"]

    def follow(text):
        result = cli(*shlex.split(text.rpartition(": nas ")[2]))
        assert result.exit_code == 0, result.stderr
        return result.stdout

    to_pick, to_export = cli(*start, 2).stdout.split("To hand")
    assert f"of {name!r}" in follow(to_pick) and "Wrote model" in follow(to_export)
    follow(cli(*start, 3).stderr)
    assert len(nas.load(name, db="my runs.db").trials()) == 3


@pytest.mark.parametrize(
    "path", ["x" * 5_000, "~no-such-user/file", "a\n" * 500], ids=["long", "home", "lines"]
)
def test_an_impossible_path_gets_a_short_message(here, path):
    for command in (["list", "--db"], ["search"], ["spaces", "--plugin"], ["search", "--data"], ["fit"]):
        result = cli(*command, path)
        assert result.exit_code == 2 and len(result.stderr) < 400 and result.stderr.count("\n") < 6, command


@pytest.mark.parametrize("flag", ["--budget", "--trials"])
def test_a_flag_is_blamed_ahead_of_the_key_that_it_sets(here, flag):
    assert cli("search", flag, 0).stderr.startswith(f"error: {flag}: ")


def test_a_name_with_one_dash_needs_no_marker(inline):
    nas.search(SMALL, name="-x", trials=2, progress=False)
    assert cli_json("show", "-x")["name"] == "-x"
    assert cli_json("shape", "-x:1")["id"] == nas.load("-x").shape(1).id
    assert "No such option: --formt" in cli("show", "x", "--formt", "json").stderr


def test_flags_read_numbers_as_a_spec_does():
    sizes = ["--ff-ratio", "8/3", "--vocab", "32k", "--context", "8k", "--batch", "1k", "--head-dim", "64"]
    advice = cli_json("advise", "--budget", "1B", *sizes)
    shape = cli_json("shape", "--depth", 2, "--width", "1,536", *sizes)
    assert advice["fixed"]["ff_ratio"] == 8 / 3 and shape["shape"]["layers"][0]["d_ff"] == 4096
    assert advice["fixed"]["vocab"] == shape["shape"]["vocab"] == 32_000
    for conditions in (advice["conditions"], shape["conditions"]):
        assert (conditions["context"], conditions["batch"]) == (8_000, 1_000)
    knob = conform(as_knob("8/3"), nas.Range(1.0, 6.0))
    assert knob == nas.Choice([8 / 3])
