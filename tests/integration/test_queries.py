"""Queries, which must give the same answers from either database and from a service."""

import csv
import io
import sys
from contextlib import ExitStack
from pathlib import Path

import optuna
import pytest
from databases import new_database
from searching import InlinePool, brute_force_front, cli, cli_json, run, toy_spec
from serving import service

import nas

NAME = "=[bold]it's; --?#%41"
NAMES = ["quality", "slowness", "kv_cache"]


@pytest.fixture(scope="module", params=["sqlite", "postgresql", "service"])
def place(request, tmp_path_factory):
    """The environment that leads to three searches."""
    folder = tmp_path_factory.mktemp("queries")
    with ExitStack() as stack:
        location = stack.enter_context(new_database(request.param.replace("service", "sqlite"), folder))
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            InlinePool(patch)
            for spec in (
                toy_spec(name=NAME, track=["flops"], run={"trials": 20}),
                toy_spec(name="other", seed=7, proxy={"seeds": 2}),
                toy_spec(name="longer", proxy={"tokens": "128k"}, run={"trials": 2}),
            ):
                nas.search(spec, db=location, progress=False)
            Path("toy.py").unlink()  # queries need no plug-in
        if request.param == "service":
            yield "NAS_SERVER", stack.enter_context(service(folder, "--jobs", 0)).url
        else:
            yield "NAS_DB", location


@pytest.fixture
def search(place, here, monkeypatch):
    monkeypatch.setenv(*place)
    return nas.load(NAME)


def points_of(trials, names=NAMES):
    return {(each.search, each.id): [each.metrics[name].value for name in names] for each in trials}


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
        ["pick", NAME, "--knee", "--best", "quality"],
        ["front", NAME, "--ranks", "0"],
        ["front", NAME, "--with", "nowhere"],
        ["front", "a/b"],
        ["check", NAME, "--tolerance", "200%"],
        ["show", NAME, "--trial", "0"],
        ["show", NAME, "--trial", "21"],
        ["resume", NAME, "--trials", "2"],
    ],
)
def test_bad_queries(search, arguments):
    result = cli(*arguments)
    assert result.exit_code == 2 and result.stderr.startswith("error:") and not result.stdout


def test_the_next_best_fronts(search):
    left, found = points_of(search.trials()), search.front(ranks=3)
    for rank in (1, 2, 3):
        front = brute_force_front(left)
        assert {(NAME, each.id) for each in found if each.rank == rank} == front
        left = {key: point for key, point in left.items() if key not in front}
    assert {each.rank for each in found} >= {1, 2} and "front 2" in cli("front", NAME, "--ranks", 2).stdout


def test_the_best_of_one_objective_subject_to_others(search):
    allowed = [
        each.metrics["quality"].value for each in search.trials() if each.metrics["slowness"].value <= 4
    ]
    picked = cli_json("pick", NAME, "--best", "quality", "--where", "slowness<=4ms")
    assert (
        picked["metrics"]["quality"]["value"]
        == min(allowed)
        > search.pick(best="quality").metrics["quality"].value
    )


def test_the_knee_is_furthest_from_the_worst_corner(search):
    points = points_of(search.front())
    lows, highs = ([end(axis) for axis in zip(*points.values(), strict=True)] for end in (min, max))
    sums = {
        id: sum((value - low) / (high - low) for value, low, high in zip(point, lows, highs, strict=True))
        for (_, id), point in points.items()
    }
    assert cli_json("pick", NAME, "--knee")["id"] == min(sums, key=sums.get)


def test_the_joint_front_holds_each_shape_once(search):
    joint = search.front(joint="other")
    members = [*nas.load("other").front(), *search.front()]
    copies = {each.shape.id: each for each in sorted(members, key=lambda each: each.metrics["quality"].n)}
    assert set(points_of(joint)) == brute_force_front(points_of(copies.values()))
    assert {each.search for each in joint} == {NAME, "other"} and len(copies) < len(members)
    assert search.pick(joint=["other"]) == joint.recommended
    assert "other:" in cli("front", NAME, "--with", "other").stdout


def test_incomparable_searches_are_refused_with_the_reason(search):
    result = cli("front", NAME, "--with", "longer")
    assert result.exit_code == 2 and "quality: tokens was 64000, and is 128000" in result.stderr
    assert "has not measured flops" in cli("front", NAME, "--with", "other", "--where", "flops>0").stderr
    assert len(search.front(objectives="slowness,kv_cache", joint="longer"))


def test_pages_add_up(search, monkeypatch):
    whole = search.trials()
    monkeypatch.setattr("nas.client.search.PAGE", 2)
    assert search.trials() == whole and whole.next is None
    assert [each.name for each in nas.searches()] == [NAME, "other", "longer"]


def test_the_study_has_the_same_front(search):
    assert cli("study", NAME, "--to", "study.db").exit_code == 0
    study = optuna.load_study(study_name=NAME, storage="sqlite:///study.db")
    assert len(study.trials) == 20 and study.metric_names == NAMES
    assert {each.user_attrs["trial"] for each in study.best_trials} == {each.id for each in search.front()}
    assert study.trials[1].params == search.trial(2).knobs
    assert "already holds" in cli("study", NAME, "--to", "study.db").stderr


def test_a_name_stays_text(search):
    assert all(NAME in cli(*command).stdout for command in (["list"], ["show", NAME]))
    row = next(csv.DictReader(io.StringIO(cli("list", "--format", "csv").stdout)))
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
