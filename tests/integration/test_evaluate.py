"""Measuring stored shapes later, or on another device."""

import json
import shutil

import pytest
import torch
from corpora import prose
from searching import cli, cli_json
from shapes import uniform
from transformers import AutoModelForCausalLM, AutoTokenizer

import nas
from nas.engine.measure import candidate
from nas.hardware import machine

QUICK = {"latency": {"seconds": 0}}


@pytest.fixture
def trained(inline, here):
    """Three shapes, of which the one with next to no attention or feed-forward is off the front."""
    (here / "text.txt").write_text(prose(40_000, 0))
    useless = nas.Shape(vocab=256, d_model=2, layers=(nas.Layer(2, 1, 1, head_dim=64),))
    shapes = [shape.to_dict() for shape in (uniform(1, width=48), uniform(1, width=8), useless)]
    spec = {
        "objectives": ["loss", "kv_cache"],
        "space": {"kind": "list", "shapes": shapes},
        "objective": QUICK,
    }
    search = nas.search(
        spec | {"proxy": {"tokens": "16k", "seeds": 2}}, name="s", data="text.txt", progress=False
    )
    candidate._train_once.cache_clear()
    return search


def test_the_front_is_measured_with_no_retraining(trained, here, monkeypatch):
    (here / "more.py").write_text(
        "import nas\n@nas.objective(needs='trained')\ndef again(c): return c.training['loss']\n"
    )
    members = {trial.id for trial in trained.front()}
    assert len(members) == 2 == len(list(here.glob("nas.db.files/*/*/")))
    with monkeypatch.context() as patch:
        patch.setattr("nas.training.train", None)
        front = cli_json(
            "evaluate", "s", "--objective", "again", "--objective", "flops", "--plugin", "more.py"
        )
    assert {trial["id"] for trial in front["trials"]} == members and "want of again" in front["warnings"][0]
    assert all("flops" in trial.metrics for trial in trained.trials()) and trained.state == "finished"

    assert cli("evaluate", "s", "--objective", "again", "--plugin", "more.py", "--all").exit_code == 0
    for trial in trained.trials():  # the one that was retrained comes out the same
        first = next(each["value"] for each in trained.measurements(trial.id) if each["metric"] == "loss")
        assert trial.metrics["again"].value == first
    (here / "more.py").unlink()
    assert len(cli_json("front", "s", "--objectives", "again")["trials"]) == 1


def test_the_exported_proxy_is_the_trained_one(trained, here):
    assert cli("export", "s", "--to", "out", "--weights").exit_code == 0
    model, tokenizer = AutoModelForCausalLM.from_pretrained("out"), AutoTokenizer.from_pretrained("out")
    tokens = torch.tensor(tokenizer(prose(40_000, 0)[:3200])["input_ids"][:3200]).view(-1, 32)
    assert model(tokens, labels=tokens).loss.item() == pytest.approx(
        trained.pick().metrics["loss"].value, abs=0.2
    )
    assert "kv_cache" in (here / "out/README.md").read_text()

    shutil.rmtree(here / "nas.db.files")
    assert cli("export", "s", "--to", "other", "--weights").exit_code == 2
    assert cli("export", "s", "--to", "other", "--trial", 3).exit_code == 0
    assert nas.load_shape(here / "other") == trained.shape(3)


def test_a_changed_or_repeated_corpus_is_noticed(trained, here):
    assert not any("repeated" in warning for warning in trained.front().warnings)
    (here / "text.txt").write_text(prose(12_000, 1))
    with pytest.raises(nas.BadInput, match="the corpus has changed"):
        nas.resume("s", trials=20, progress=False)
    again = nas.search(trained.spec, name="short", trials=1, progress=False)
    assert any("corpus was repeated" in warning for warning in again.front().warnings)


def test_a_diverging_shape_is_recorded_and_the_search_goes_on(inline):
    spec = {
        "objectives": ["loss"],
        "budget": {"params": "30k"},
        "proxy": {"tokens": "16k", "lr_scale": 1e6},
        "run": {"trials": 4, "sampler": "random"},
    }
    search = nas.search(spec, progress=False)
    assert [(trial.state, "diverged" in trial.reason) for trial in search.trials()] == [
        ("infeasible", True)
    ] * 4
    assert search.state == "finished" and cli("front", search.name).exit_code == 3


def on(monkeypatch, name):
    monkeypatch.setattr(machine, "cpu", lambda: machine.Device(name, 2**34))


def test_another_device_gets_a_profile_of_its_own(inline, monkeypatch):
    on(monkeypatch, "server")
    spec = {"objectives": ["latency", "kv_cache"], "objective": QUICK, "serving": {"device": "cpu"}}
    search = nas.search(spec, name="s", trials=2, progress=False)
    on(monkeypatch, "laptop")
    refused = cli("evaluate", "s", "--objective", "latency")
    assert refused.exit_code == 2 and "hardware was server, and is laptop" in refused.stderr
    assert cli("resume", "s", "--trials", 3).exit_code == 2

    assert cli("evaluate", "s", "--objective", "latency@laptop", "--serving", "batch=4").exit_code == 0
    metrics = search.pick(where="latency@laptop < 10s").metrics
    assert [
        (metrics[name].conditions["hardware"], metrics[name].conditions["batch"])
        for name in ("latency", "latency@laptop")
    ] == [("server", 1), ("laptop", 4)]
    assert cli("evaluate", "s", "--objective", "latency", "--replace").exit_code == 0
    assert {trial.metrics["latency"].conditions["hardware"] for trial in search.trials()} == {"laptop"}


def test_timings_are_carried_from_the_device_to_the_search(inline, here, monkeypatch):
    spec = {
        "objectives": ["latency@phone", "kv_cache"],
        "objective": QUICK,
        "profile": {"phone": {"device": "cpu", "context": 64, "timings": "phone.json"}},
    }
    (here / "spec.json").write_text(json.dumps(spec))
    on(monkeypatch, "phone")
    assert cli("time", "spec.json", "--profile", "phone", "--shapes", 5, "--to", "phone.json").exit_code == 0
    assert not (here / "nas.db").exists()
    timed = {
        nas.Shape.from_dict(each["shape"]): each["readings"]["latency"]
        for each in json.loads((here / "phone.json").read_text())["shapes"]
    }

    on(monkeypatch, "server")
    search = nas.search("spec.json", progress=False)
    assert not inline.jobs and {trial.shape for trial in search.trials()} == set(timed)
    front = search.front()
    assert len(front) > 0
    for trial in front:
        estimate = trial.metrics["latency@phone"]
        ratio = sum(each["value"] / each["reference"] for each in timed[trial.shape]) / 2
        assert estimate.conditions["hardware"] == "phone" and trial.confirmed
        assert estimate.value == pytest.approx(ratio * estimate.conditions["reference_value"])

    for changes, cause in [
        ({"serving": {"batch": 8}}, "timed with batch = 1"),
        ({"budget": {"params": "1M"}}, "no shape that was timed"),
    ]:
        with pytest.raises(nas.BadInput, match=cause):
            nas.search(spec | changes, progress=False)


def test_equal_flops_give_a_cheaper_shape_more_tokens(inline):
    shapes = [uniform(depth, width=16) for depth in (1, 4)]
    spec = {
        "objectives": ["loss"],
        "space": {"kind": "list", "shapes": [shape.to_dict() for shape in shapes]},
    }
    search = nas.search(spec | {"proxy": {"tokens": "12k", "seeds": 1, "equal": "flops"}}, progress=False)
    tokens = {search.shape(id): search.measurements(id)[0]["details"]["tokens"] for id in (1, 2)}
    shallow, deep = (tokens[shape] * shape.flops_per_token(32) for shape in shapes)
    assert tokens[shapes[0]] > 2 * tokens[shapes[1]] and shallow == pytest.approx(deep, rel=0.1)
