"""Repeating every shape of a small space, and comparing two of them."""

import csv
import random
import statistics

import pytest
from scipy import stats
from searching import cli, cli_json, toy_spec
from shapes import uniform

import nas
from nas.cli.tables import interval

DEPTHS = [1, 2, 4, 6]


def sweep_spec(**changes):
    space = {"kind": "ff_trade", "width": 32, "depth": {"choices": DEPTHS}, "multiple": 1}
    tables = {
        "space": space,
        "budget": {"params": "60k", "count": "non_embedding"},
        "objectives": ["quality"],
    }
    return toy_spec(**tables | changes) | {"run": {"confirm": "all"}, "proxy": {"tokens": "1M"}}


def sweep(progress=False, **changes):
    search = nas.search(sweep_spec(**changes), progress=progress)
    return search, {trial.shape.depth: trial for trial in search.trials()}


def test_every_shape_is_trained_in_full_with_every_seed(inline):
    events = []
    search, trials = sweep(events.append)
    assert sorted(trials) == DEPTHS and trials[4].baseline and len(search.front()) == 1
    runs = sorted((each.shape.depth, each.seed, each.fidelity.tokens) for each in inline.measured("quality"))
    assert runs == [(depth, seed, 10**6) for depth in DEPTHS for seed in range(3)]
    assert {each.total for each in events if each.phase == "Searching"} == {4}
    assert not any("early" in each for each in search.front().warnings)

    forecast = nas.dry_run(sweep_spec(track=["slowness"]), progress=False)
    assert forecast["trials"] == 4 and forecast["not_estimated"] == ["slowness"]
    assert sum(each["tokens"] for each in forecast["phases"].values()) == 12 * 10**6


def test_a_later_measurement_is_repeated_too(inline):
    @nas.objective(expensive=True, noisy=True)
    def later(candidate):
        return candidate.seed

    search, _ = sweep()
    search.evaluate(later, progress=False)
    assert [trial.metrics["later"].n for trial in search.trials()] == [3] * 4


def test_noise_that_differs_by_shape_is_not_pooled(inline):
    @nas.objective(expensive=True, noisy=True, pooled=False, metrics={"half": ""})
    def accuracy(candidate):
        value = random.Random(candidate.seed).random() if candidate.shape.depth == 2 else 1.0
        return nas.Measurement(value, metrics={"half": value / 2})

    _, trials = sweep(track=["accuracy.half"])
    values = [random.Random(seed).random() for seed in range(3)]
    shaky, sure = (trials[depth].metrics["accuracy"] for depth in (2, 4))
    assert (shaky.low, shaky.high) == pytest.approx(
        stats.t.interval(0.9, 2, statistics.fmean(values), stats.sem(values))
    )
    assert sure.low == sure.high == 1
    header = cli("trials", "toy").stdout.splitlines()[0].split()
    assert sorted(header[3:-1]) == ["accuracy.half", "quality"]


def test_a_difference_has_the_interval_of_a_pooled_t_test(inline):
    search, trials = sweep(track=["kv_cache"])
    seeds = {
        depth: [each["value"] for each in search.measurements(trial.id) if each["metric"] == "quality"]
        for depth, trial in trials.items()
    }
    noise = statistics.fmean(map(statistics.variance, seeds.values())) ** 0.5
    change = statistics.fmean(seeds[6]) - statistics.fmean(seeds[4])
    found = search.compare().metrics
    assert (found["quality"].low, found["quality"].high) == pytest.approx(
        stats.t.interval(0.9, 8, change, noise * (2 / 3) ** 0.5)
    )
    assert found["quality"] == trials[6].against_baseline["quality"] and found["quality"].verdict == "better"
    assert found["kv_cache"] == nas.Difference(2 * 2 * 32 * 1024 * 4, None, None, 0.5, "worse")

    pair = ("compare", "toy", "--trial", trials[1].id, "--against", trials[2].id)
    rows = cli_json(*pair)["metrics"]
    assert {each["metric"]: each["verdict"] for each in rows} == {"quality": "worse", "kv_cache": "better"}
    assert len(list(csv.DictReader(cli(*pair, "--format", "csv").stdout.splitlines()))) == 2
    assert "-256 KiB" in cli(*pair).stdout
    same = cli("compare", "toy", "--trial", 1)
    assert same.exit_code == 2 and "compared with itself" in same.stderr


def test_unlike_or_single_runs_are_flagged(inline):
    search = nas.search(toy_spec(proxy={"rungs": 3, "seeds": 1}, run={"trials": 24}), progress=False)
    stopped, complete = (
        next(each.id for each in search.trials()[1:] if each.state == state)
        for state in ("stopped", "complete")
    )
    found = search.compare(stopped)
    assert "quality" not in found.metrics and "kv_cache" in found.metrics
    assert found.warnings == ["Left out, as the two were not trained equally long: quality."]
    assert search.compare(complete).warnings == ["Not repeated, so the verdict may be luck: quality."]


@pytest.mark.parametrize("widths", [[48, 56, 64], [64, 56, 48]])
def test_the_baseline_is_the_most_conventional_of_the_listed_widths(here, widths):
    space = {"kind": "aspect", "depth": 4, "width": {"choices": widths}, "head_dim": 8}
    found = nas.dry_run({"objectives": ["flops"], "space": space}, budget="200k", progress=False)
    assert found["baseline"]["d_model"] == 56


def test_one_expert_is_the_dense_shape_to_compare_with(inline):
    space = {"kind": "moe", "schedule": "uniform", "depth": 2, "width": 48, "experts": {"choices": [1, 4]}}
    spec = {"objectives": ["params"], "space": space | {"multiple": 1}, "budget": {"count": "active"}}
    dense, sparse = nas.search(spec, progress=False).trials()
    assert dense.baseline and (dense.shape.depth, dense.shape.d_model) == (2, 48)
    assert [each.shape.layers[0].active_experts for each in (dense, sparse)] == [1, 2]


def test_a_ladders_step_at_full_size_is_not_trained_again(inline):
    shape = uniform(4, 64, 256, 4)
    ladder = {"params": [shape.params.total // 3, shape.params.total], "tokens": "64k"}
    spec = toy_spec(
        objectives=["loss"],
        objective={"loss": {"use": "quality"}},
        space={"kind": "list", "shapes": [shape.to_dict()]},
        budget={"tokens": "1M"},
        ladder=ladder,
    )
    (trial,) = nas.search(spec, progress=False).trials()
    assert inline.measured("loss@step1") and not inline.measured("loss@step2")
    assert "loss@step2" in trial.metrics


def test_an_interval_is_written_like_its_value():
    assert interval(490_000, 510_000, "tokens") == "490k to 510k"
    assert interval(2**19, 2**21, "bytes") == "512 KiB to 2 MiB"
    assert interval(5.0, 5.0, "ms") == interval(None, None, "ms") == ""
