import csv
import io
import sys
from pathlib import Path

import pytest
from searching import InlinePool, brute_force_front, cli, cli_json, run, toy_spec

import nas

NAME = "=[bold]it's; --"


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("queries"))
        InlinePool(patch)
        nas.search(toy_spec(name=NAME, track=["flops"], run={"trials": 20}), progress=False)
        Path("toy.py").unlink()  # queries need no plug-in
        return Path("nas.db").absolute()


@pytest.fixture
def search(database, monkeypatch):
    monkeypatch.setenv("NAS_DB", str(database))
    return nas.load(NAME)


def test_the_json_forms(search):
    front = cli_json("front", NAME)
    assert front["search"] == NAME and front["next"] is None
    assert front["objectives"][0] == {"name": "quality", "unit": "nats", "goal": "min"}
    trial = front["trials"][0]
    assert nas.Shape.from_dict(trial["shape"]).params.to_dict() == trial["params"]
    assert {"id", "state", "reason", "stock"} <= trial.keys()
    quality, size = trial["metrics"]["quality"], trial["metrics"]["kv_cache"]
    assert (quality["source"], quality["n"], quality["conditions"]["tokens"]) == ("proxy", 3, 64_000)
    assert (size["source"], size["low"], size["unit"]) == ("exact", None, "bytes")
    assert len(cli_json("trials", NAME)["trials"]) == 20
    assert cli_json("pick", NAME)["id"] == front["recommended"]["id"]
    assert cli_json("show", NAME)["counts"]["complete"] == 20
    assert cli_json("list")["searches"][0]["state"] == "finished"
    assert len(cli_json("show", NAME, "--trial", trial["id"])["measurements"]) == 6


def test_where_filters_before_the_front_is_taken(search):
    front = search.front(where=["slowness<=6000us and depth>=4", "kv_cache<2MiB"], objectives="quality,flops")
    allowed = [
        trial
        for trial in search.trials()
        if trial.metrics["slowness"].value <= 6
        and trial.shape.depth >= 4
        and trial.metrics["kv_cache"].value < 2**21
    ]
    points = {trial.id: [trial.metrics[name].value for name in ("quality", "flops")] for trial in allowed}
    assert {trial.id for trial in front} == brute_force_front(points) != set()


@pytest.mark.parametrize("name", ["quality", "slowness", "kv_cache", "flops"])
def test_a_single_weight_picks_that_objectives_best(search, name):
    least = min(trial.metrics[name].value for trial in search.trials())
    assert cli_json("pick", NAME, "--weights", f"{name}=2")["metrics"][name]["value"] == least


@pytest.mark.parametrize("command", ["front", "pick"])
def test_the_nearest_miss_is_named(search, command):
    result, nearest = cli(command, NAME, "--where", "slowness<1ms"), search.pick(weights={"slowness": 1})
    assert result.exit_code == 3 and f"nearest miss is trial {nearest.id}: slowness is" in result.stderr


def test_a_limit_inside_an_interval_is_flagged(search):
    trial = search.front()[0]
    bound = (trial.metrics["quality"].value + trial.metrics["quality"].high) / 2
    assert search.front(where=f"quality<={bound}")[0].borderline == [f"quality <= {bound}"]


def test_the_best_stock_shape_is_always_shown(search):
    front = search.front(where="depth>=5")
    assert front.best_stock.stock and front.best_stock.shape.depth >= 5
    table = cli("front", NAME, "--where", "depth>=5").stdout
    assert "best stock" in table and "custom code" in table and "baseline" in table


@pytest.mark.parametrize(
    "arguments",
    [
        ["front", NAME, "--where", "slownes<3"],
        ["front", NAME, "--where", "slowness<3MiB"],
        ["front", NAME, "--objectives", "quality,depth"],
        ["pick", NAME, "--weights", "quality=-1"],
        ["pick", NAME, "--weights", "quality=nan"],
        ["pick", NAME, "--weights", "quality=0"],
        ["pick", NAME, "--weights", "quality"],
        ["show", NAME, "--trial", "0"],
        ["resume", NAME, "--trials", "2"],
    ],
)
def test_bad_queries(search, arguments):
    result = cli(*arguments)
    assert result.exit_code == 2 and result.stderr.startswith("error:") and not result.stdout


def test_a_name_stays_text(search):
    assert all(NAME in cli(*command).stdout for command in (["list"], ["show", NAME]))
    (row,) = csv.DictReader(io.StringIO(cli("list", "--format", "csv").stdout))
    assert row["name"] == f"'{NAME}"


def test_csv_and_pandas_agree(search):
    rows, frame = (
        list(csv.DictReader(io.StringIO(cli("front", NAME, "--format", "csv").stdout))),
        search.front().to_pandas(),
    )
    assert list(rows[0]) == list(frame.columns)
    assert [float(row["quality"]) for row in rows] == list(frame["quality"])


def test_queries_load_neither_torch_nor_ray(search):
    script = (
        "import sys\nfrom nas.cli import app\n"
        "for each in ('front', 'pick', 'show', 'trials'): app([each, sys.argv[1]], standalone_mode=False)\n"
        "for command in ('--help', 'list', 'objectives', 'spaces'): app([command], standalone_mode=False)\n"
        "sys.exit(str({'torch', 'ray', 'optuna'} & set(sys.modules)))"
    )
    assert run("-c", script, NAME, program=sys.executable).stderr.splitlines()[-1] == "set()"
