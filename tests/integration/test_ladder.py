"""Ladders in a search, on an objective whose loss at full size is known."""

import json
from pathlib import Path

import pytest
from databases import execute
from searching import cli, cli_json
from shapes import uniform

import nas

# Depth makes a model's parameters count for more.
LAW = """
import random
import nas

def law(params, tokens, depth):
    return 1.5 + 20 / (params * (1.25 if depth > 10 else 1)) ** 0.3 + 30 / tokens**0.33

@nas.objective(unit="nats", expensive=True, fidelity=True, noisy=True, serving=False)
def known(candidate):
    small = candidate.proxy_shape
    noise = random.Random(f"{small.id} {candidate.tokens} {candidate.seed}").gauss(0, 0.0005)
    return law(small.params.non_embedding, candidate.tokens, candidate.shape.depth) + noise
"""
DEEP, SHALLOW, WORSE, WORST = (
    uniform(16, 256, 1024, 4),
    uniform(4, 512, 2048, 8),
    uniform(9, 320, 1024, 5),
    uniform(10, 320, 512, 5),
)


def spec(**changes):
    Path("law.py").write_text(LAW)
    return {
        "name": "ladder",
        "plugins": ["law.py"],
        "objectives": ["loss", "kv_cache"],
        "objective": {"loss": {"use": "known"}},
        "space": {"kind": "list", "shapes": [each.to_dict() for each in (DEEP, SHALLOW, WORSE, WORST)]},
        "budget": {"tokens": "100M"},
        "proxy": {"params": "200k", "tokens": "1M", "seeds": 2},
        "ladder": {"params": ["200k", "800k", "3.2M"], "tokens": ["1M", "4M", "16M"], "runners_up": 1},
    } | changes


def test_the_loss_at_full_size_is_predicted_for_the_front_and_the_runners_up(inline):
    search = nas.search(spec(), progress=False)
    trials, scope = {each.shape: each for each in search.trials()}, {}
    exec(LAW.partition("@nas")[0], scope)
    assert {each.shape for each in search.front()} == {DEEP, SHALLOW}
    assert "loss@target" not in trials[WORST].metrics
    for shape in (DEEP, SHALLOW, WORSE):
        found, truth = (
            trials[shape].metrics["loss@target"],
            scope["law"](shape.params.non_embedding, 1e8, shape.depth),
        )
        assert found.source == "predicted" and found.conditions["tokens"] == 10**8
        assert found.low < truth < found.high and found.value == pytest.approx(truth, rel=0.01)
        assert trials[shape].metrics["kv_cache@step1"].value < trials[shape].metrics["kv_cache@step3"].value
    assert len(inline.measured("loss@step1")) == 3 * 2 and not search.front().reused  # its own run serves

    assert search.pick(best="loss@target").shape == DEEP
    at_full_size = search.front(objectives="loss@target,kv_cache")
    assert any("not trained on the ladder" in each for each in at_full_size.warnings)
    assert "loss@target" in cli("front", "ladder").stdout
    assert (
        nas.fit(search).predict([{"depth": 8, "width": 100, "params": "1M", "tokens": "4M"}])[0]["loss"] < 2.2
    )


def test_savings_are_read_off_two_ladders(inline):
    ids = {each.shape: each.id for each in nas.search(spec(), progress=False).trials()}
    answer = cli_json("savings", "ladder", "--trial", ids[DEEP], "--against", ids[SHALLOW])
    flops, kv_cache = answer["savings"]
    # It needs 1 / 1.25 of the parameters, but its attention costs more and its cache is twice as large.
    assert flops["metric"] == "flops" and flops["low"] < flops["share"] < flops["high"]
    assert flops["share"] < 0.2 and -1.3 < kv_cache["share"] < -0.4
    assert "Saved" in cli("savings", "ladder", "--trial", ids[DEEP], "--against", ids[SHALLOW]).stdout
    ours, theirs = (nas.load("ladder").trial(ids[shape]).metrics["loss@target"] for shape in (DEEP, SHALLOW))
    assert answer["full_size"]["gap"]["value"] == pytest.approx(100 * (ours.value / theirs.value - 1))
    assert answer["full_size"]["factor"]["value"] < 1
    for arguments, words in (
        ([], "has no baseline"),
        (["--trial", ids[DEEP], "--against", ids[WORST]], "not trained on a ladder"),
        (["--trial", ids[DEEP], "--against", ids[SHALLOW], "--loss", 9], "not both cover 9"),
    ):
        result = cli("savings", "ladder", *arguments)
        assert result.exit_code == 2 and words in " ".join(result.stderr.split())


def test_an_interrupted_ladder_goes_on_and_takes_nothing_twice(inline):
    inline.interrupt_after = 14
    with pytest.raises(KeyboardInterrupt):
        nas.search(spec(), progress=False)
    assert inline.measured("loss@step1")
    search = nas.resume("ladder", progress=False)
    asked = [(each.shape.id, each.fidelity.tokens) for each in inline.measured("loss@step2")]
    assert len(asked) == len(set(asked)) == 9
    before = search.pick().metrics["loss@target"]
    assert nas.resume("ladder", trials=5, progress=False).pick().metrics["loss@target"] == before
    nas.delete("ladder")
    assert execute("nas.db", "SELECT count(*) FROM nas_measurements") == [(0,)]


def test_the_prediction_is_refreshed_as_the_runs_arrive(inline, monkeypatch):
    monkeypatch.setattr("nas.engine.search.derived.PAUSE_FACTOR", 0)
    inline.interrupt_after = 17
    with pytest.raises(KeyboardInterrupt):
        nas.search(spec(), progress=False)
    search = nas.load("ladder")
    assert inline.measured("loss@step2") and not inline.measured("loss@step3")
    early = search.pick(best="loss@target").metrics["loss@target"]
    assert not any("cut short" in warning for warning in search.front().warnings)

    late = nas.resume("ladder", progress=False).pick(best="loss@target").metrics["loss@target"]
    assert late.high - late.low < early.high - early.low
    # Each refresh replaces the values before it.
    assert execute("nas.db", "SELECT count(*) FROM nas_measurements WHERE source = 'predicted'") == [(3,)]


def test_a_ladder_that_runs_out_of_time_says_so_until_it_is_finished(inline, monkeypatch):
    with monkeypatch.context() as patch:
        ended = "nas.engine.search.scheduler.Stopping.must_end"
        patch.setattr(ended, lambda _: len(inline.measured("loss@step1")) > 1)
        notes = " ".join(nas.search(spec(), progress=False).front().warnings)
    assert "cut short" in notes and "No loss is predicted at full size" in notes
    notes = " ".join(nas.resume("ladder", trials=4, progress=False).front().warnings)
    assert "cut short" not in notes and "No loss" not in notes


def test_a_ladder_goes_by_role_and_not_by_name(inline):
    expected = {
        trial.id: trial.metrics.get("loss@target") for trial in nas.search(spec(), progress=False).trials()
    }
    given = spec(name="own", objectives=["known", "kv_cache"], track=["bytes_held"], objective={})
    size = "@nas.objective(unit='bytes', role='size')\ndef bytes_held(c):\n    return c.shape.params.total\n"
    Path("law.py").write_text(LAW.replace('unit="nats"', 'unit="nats", role="quality"') + size)
    search = nas.search(given, db="other.db", progress=False)
    assert {trial.id: trial.metrics.get("known@target") for trial in search.trials()} == expected
    metrics = search.pick(best="known@target").metrics
    assert metrics["bytes_held@step1"].value < metrics["bytes_held@step2"].value

    ids = {trial.shape: trial.id for trial in search.trials()}
    pair = ("--trial", ids[DEEP], "--against", ids[SHALLOW], "--db", "other.db")
    saved = {row["metric"]: row["share"] for row in cli_json("savings", "own", *pair)["savings"]}
    assert saved["flops"] == nas.load("ladder").savings(ids[DEEP], ids[SHALLOW]).costs["flops"].share
    assert "bytes_held" in saved and "bytes_held" in cli("savings", "own", *pair).stdout
    assert "known@target" in cli("front", "own", "--db", "other.db").stdout
    table = cli("trials", "own", "--db", "other.db").stdout
    assert "known@target" in table and "@step" not in table
    assert any(
        "not trained on the ladder" in text for text in search.front(objectives="known@target").warnings
    )


def test_a_ladder_does_without_the_runs_that_fail(inline):
    given = spec()
    failing = (
        "    assert small.params.total < 2e6 and (candidate.tokens < 10**7 or candidate.shape.depth > 10)\n"
    )
    Path("law.py").write_text(LAW.replace("    noise =", failing + "    noise ="))
    search = nas.search(given, progress=False)
    ids = {each.shape: each.id for each in search.trials()}
    assert search.trial(ids[DEEP]).metrics["loss@target"].source == "predicted"
    assert any("loss@step3 failed" in each for each in search.front().warnings)
    # Both are compared at the length that both reached.
    at_4m = (
        each for id in (ids[DEEP], ids[SHALLOW]) for each in search.measurements(id) if each["tokens"] == 4e6
    )
    assert set(search.savings(ids[DEEP], ids[SHALLOW]).overlap) <= {each["value"] for each in at_4m}


def test_the_real_trainer_and_timer_climb_a_ladder(inline):
    small = {
        "space": {"kind": "list", "shapes": [uniform(2, 64, 256, 4, family="gpt2").to_dict()]},
        "budget": {"tokens": "1M"},
        "proxy": {"params": "60k", "tokens": "4k", "seeds": 1},
        "ladder": {"params": ["60k", "100k"], "tokens": ["4k", "16k"]},
        "objective": {"latency": {"seconds": 0.01}},
    }
    metrics = nas.search(small, progress=False).trial(1).metrics
    assert metrics["loss@target"].value < metrics["loss@step2"].value < metrics["loss"].value
    assert metrics["latency@step2"].source == "measured"
    assert metrics["flops@step1"].value < metrics["flops@step2"].value


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"budget": {}}, "set budget.tokens"),
        ({"ladder": {"params": ["1M", "1M"], "tokens": "1M"}}, "ladder.params"),
        ({"ladder": {"params": ["1M", "1B"], "tokens": "1M"}}, "more than the target"),
        ({"ladder": {"params": ["1M", "2M"]}}, "ladder.tokens"),
        ({"ladder": {"params": ["1M", "2M"], "tokens": 5, "runner_up": 1}}, "runners_up"),
        ({"objectives": ["flops"]}, "`loss` must be searched"),
        ({"proxy": {"equal": "flops"}}, "equal tokens"),
        ({"track": ["loss@target"]}, "only in queries"),
        ({"profile": {"step1": {}}}, "choose another"),
    ],
)
def test_a_bad_ladder(here, changes, words):
    Path("spec.json").write_text(json.dumps(spec(**changes)))
    result = cli("search", "spec.json")
    assert result.exit_code == 2 and words in " ".join(result.stderr.split()) and not nas.searches()
