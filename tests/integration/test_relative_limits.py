"""Limits and conditions that are relative to the baseline, or that add metrics."""

import json
from pathlib import Path

import pytest
from searching import PLUGIN, brute_force_front, cli, cli_json, toy_spec

import nas

NAMES = ["quality", "slowness", "kv_cache"]
DEEP = {"budget": {"params": "1M"}, "space": {"kind": "aspect"}}


def search(**changes):
    return nas.search(toy_spec(**DEEP | changes), progress=False)


def value(trial, *names):
    return sum(trial.metrics[name].value for name in names)


@pytest.mark.parametrize("sampler", ["auto", "random", "tpe"])
def test_nothing_is_trained_that_is_slower_than_its_share_of_the_baseline(inline, database, sampler):
    found = search(limits=["slowness <= 0.8 * baseline"], run={"sampler": sampler})
    baseline, *others = found.trials()
    most = 0.8 * value(baseline, "slowness")
    trained = {request.shape for request in inline.measured("quality")}
    assert trained - {baseline.shape} == {one.shape for one in others if value(one, "slowness") <= most}
    assert baseline.state == "complete" and not baseline.eligible
    assert (front := found.front()) and all(value(member, "slowness") <= most for member in front)
    assert all("0.8 * baseline (" in trial.reason for trial in others if trial.state == "infeasible")


def test_a_limit_on_exact_values_is_met_by_every_proposal(inline):
    limits = ["kv_cache + weight_memory <= 0.95 * baseline", "depth < baseline"]
    baseline, *others = search(limits=limits).trials()
    most = 0.95 * value(baseline, "kv_cache", "weight_memory")
    assert len(others) == 7
    for trial in others:
        assert value(trial, "kv_cache", "weight_memory") <= most and trial.shape.depth < baseline.shape.depth


def test_the_stored_front_follows_the_baselines_repeats(inline, database):
    """Each repeat of the baseline moves the threshold, and with it which trials count."""
    found = search(limits=["quality <= baseline"], objective={"quality": {"noise": 0.1}}, run={"trials": 14})
    trials = [trial for trial in found.trials() if trial.state == "complete"]
    points = {
        trial.id: [value(trial, name) for name in NAMES]
        for trial in trials
        if value(trial, "quality") <= value(trials[0], "quality")
    }
    assert trials[0].metrics["quality"].n > 1 and 1 < len(points) < len(trials)
    assert set(found.summary()["front"]) == brute_force_front(points)


def test_a_query_gives_what_its_number_would(inline):
    found = search(track=["weight_memory"], run={"trials": 12})
    baseline = found.trial(1)
    for relative, absolute in {
        "slowness <= 0.8 * baseline": f"slowness <= {0.8 * value(baseline, 'slowness')}",
        "slowness >= baseline + 1ms": f"slowness >= {1 + value(baseline, 'slowness')}",
        "depth <= baseline - 50%": f"depth <= {baseline.shape.depth / 2}",
    }.items():
        expected = [trial.id for trial in found.front(absolute)]
        assert 0 < len(expected) < len(found.front())
        assert [trial["id"] for trial in cli_json("front", "toy", "--where", relative)["trials"]] == expected
    sums = sorted(value(trial, "weight_memory", "kv_cache") for trial in found.front())
    assert len(found.front(f"weight_memory+kv_cache<={sums[2] / 1e6}MB")) == sum(s <= sums[2] for s in sums)


def test_what_only_the_baseline_could_meet_keeps_the_baseline(inline):
    search()
    result = cli("front", "toy", "--where", "slowness<=0.8*baseline and quality<=baseline")
    words = " ".join(result.stderr.split())
    assert result.exit_code == 3 and "Keep the baseline: no shape meets the limits." in words
    assert "nearest miss is trial" in words and "nearest miss is trial 1:" not in words
    assert "Keep the baseline" not in cli("front", "toy", "--where", "slowness<=0.1ms").stderr


@pytest.mark.parametrize(
    ("limit", "words"),
    [
        ("slowness + kv_cache <= 5", "only values of one unit"),
        ("kv_cache <= 0.001 * baseline", r"nearest miss has kv_cache = .*, where 0.001 \* baseline is"),
        ("kv_cache + kv_cach <= 1MB", "kv_cach"),
    ],
)
def test_a_limit_that_cannot_be_met_is_refused_before_anything_is_stored(inline, limit, words):
    with pytest.raises(nas.BadInput, match=words):
        search(limits=[limit])
    assert not inline.jobs and not nas.searches()


SUCCESSOR = {
    "baseline": "smollm2-135m",
    "objectives": ["loss_gap", "latency", "kv_cache"],
    "budget": {"tokens": "600B"},
    "serving": {"hardware": "cpu-core", "runtime": "llama.cpp"},
    "proxy": {"plan": "none"},
}


def test_if_no_shape_can_be_faster_at_no_worse_loss_the_baseline_is_kept(inline):
    with pytest.raises(nas.BadInput, match=r"nearest miss .* Keep the baseline") as refusal:
        nas.search(SUCCESSOR | {"limits": ["latency <= 0.8 * baseline", "loss_gap <= 0%"]}, progress=False)
    assert "30 x 576" not in str(refusal.value)
    found = nas.search(SUCCESSOR | {"name": "fast", "limits": ["latency <= 0.8 * baseline"]}, progress=False)
    assert found.pick().why.startswith("Keep the baseline if")
    assert "Best within the limits: trial" in cli("front", "fast").stdout


def test_a_slightly_larger_budget_still_holds_the_baselines_loss(inline):
    budget = {"budget": {"tokens": "600B", "params": "140M"}, "run": {"trials": 12}}
    chosen = nas.search(SUCCESSOR | budget, progress=False).pick()
    assert value(chosen, "loss_gap") <= 0 and "% chance" in chosen.why


def test_gaps_after_other_lengths_do_not_compare(inline):
    for name, tokens in (("long", "600B"), ("short", "300B")):
        given = {"name": name, "budget": {"tokens": tokens}, "run": {"trials": 3}}
        found = nas.search(SUCCESSOR | given, progress=False)
    assert "tokens was 600" in found.check(against="long").findings[2]["reason"]


def test_a_relative_limit_needs_a_baseline(inline):
    shapes = [nas.load_shape(name).to_dict() for name in ("gpt2", "smollm2-135m")]
    listed = {
        "name": "list",
        "objectives": ["flops", "kv_cache"],
        "space": {"kind": "list", "shapes": shapes},
    }
    with pytest.raises(nas.BadInput, match="baseline"):
        nas.search(listed | {"limits": ["flops <= baseline"]}, progress=False)
    with pytest.raises(nas.BadInput, match="has no baseline"):
        nas.search(listed, progress=False).front("flops <= baseline")


def test_a_search_ends_if_its_baseline_cannot_be_measured(inline):
    spec = toy_spec(**DEEP, limits=["slowness <= 0.8 * baseline"])
    baseline = json.dumps(search(name="exact", objectives=["flops"]).shape(1).id)
    failing = f"def slowness(candidate):\n    assert candidate.shape.id != {baseline}, 'too large'"
    Path("toy.py").write_text(PLUGIN.replace("def slowness(candidate):", failing))
    found = nas.search(spec, progress=False)
    assert not inline.measured("quality") and not found.front()
    assert "cannot be judged" in found.summary()["reason"] and "too large" in found.front().warnings[0]


def test_limits_that_few_shapes_meet_are_not_refused(inline):
    spec = {"objectives": ["flops", "kv_cache"], "budget": {"params": "125M"}, "run": {"trials": 2}}
    limits = ["depth >= 10", "kv_cache <= 60MiB", "d_model == 832"]  # one of the first 1,500 draws does
    assert nas.search(spec | {"limits": limits}, progress=False).pick().shape.d_model == 832
