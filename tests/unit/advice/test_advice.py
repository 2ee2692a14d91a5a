"""`nas advise`: a front from the prior, the cost model and the exact costs."""

import csv
import json
import re
import sys
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
from searching import brute_force_front, cli, cli_json, run

import nas
from nas.engine.plan.space import make_space
from nas.plugins.registry import Registry
from nas.scaling.estimator import LossEstimator
from nas.scaling.form import Form
from nas.spec import load_spec
from nas.units import format_count


def test_the_front_keeps_the_budget_and_the_limit():
    advice = cli_json("advise", "--budget", "1B", "--where", "kv_cache<=64MiB")
    assert len(advice["front"]) > 2
    for each in advice["front"]:
        shape, metrics = nas.Shape.from_dict(each["shape"]), each["metrics"]
        assert 0.9e9 <= shape.params.total <= 1e9
        assert metrics["kv_cache"]["value"] == shape.kv_bytes(1024, 1, "bfloat16") <= 64 * 2**20
        assert "loss" not in metrics and metrics["loss_change"]["source"] == "predicted"
        assert (
            metrics["loss_change"]["low"] <= metrics["loss_change"]["value"] <= metrics["loss_change"]["high"]
        )
        assert (shape.layers[0].d_ff, shape.layers[0].head_dim) == (4 * shape.d_model, 128)
    for better, smaller in pairwise(each["metrics"] for each in advice["front"]):
        assert better["loss_change"]["value"] < smaller["loss_change"]["value"]
        assert better["kv_cache"]["value"] > smaller["kv_cache"]["value"]
    assert "McLeish" in advice["law"]["credit"]


def test_it_loads_neither_torch_nor_ray(here):
    script = (
        "import sys; from nas.cli import app; app(['advise', '--baseline', 'gpt2'], standalone_mode=False); "
        "print(sorted({'torch', 'ray', 'optuna'} & sys.modules.keys()))"
    )
    lines = run("-c", script, program=sys.executable).stdout.splitlines()
    assert (lines[0][:15], lines[-1], list(here.iterdir())) == ("Predicted front", "[]", [])


@pytest.mark.parametrize(
    "flags",
    [
        ["--budget", "1B", "--where", "kv_cache<=64MiB"],
        ["--budget", "7B", "--vocab", "128256", "--kv-ratio", "4", "--context", "8k", "--where", "depth<=40"],
        ["--budget", "200k", "--vocab", "256", "--tied"],
        ["--baseline", "smollm2-135m", "--budget", "200M"],
        ["--baseline", "mixtral-8x7b"],
    ],
)
def test_the_spec_starts_a_search_around_the_front(here, flags):
    advice = cli_json("advise", *flags, "--to", "spec.toml")
    spec = load_spec(Path("spec.toml"))
    shape = make_space(spec, here, Registry.of([], here), 256).reference
    assert shape.params.total <= advice["conditions"]["budget"] == spec.budget.params
    assert (shape.vocab, shape.tied) == (advice["fixed"]["vocab"], advice["fixed"]["tied"])
    assert list(spec.limits) == advice["conditions"]["where"]
    assert (spec.objectives[0], spec.proxy.plan) == ("loss_gap", "auto")
    assert (spec.baseline, spec.budget.tokens) == tuple(map(advice["conditions"].get, ["baseline", "tokens"]))
    least, most = spec.space.rest["depth"]
    depths = [member["depth"] for member in advice["front"]]
    assert least <= min(depths) and max(depths) <= most
    assert cli("advise", *flags, "--to", "spec.toml").exit_code == 2


def test_the_gaps_are_the_estimators_against_the_baseline():
    flags = ["--baseline", "smollm2-135m", "--tokens", "100B"]
    advice, baseline = cli_json("advise", *flags), nas.load_shape("smollm2-135m")
    assert advice["conditions"]["budget"] == baseline.params.total
    assert advice["fixed"] == {"vocab": 49152, "tied": True, "head_dim": 64}
    assert not cli_json("advise", *flags, "--untied")["fixed"]["tied"]
    assert advice["baseline"]["metrics"]["loss_gap"]["value"] == 0
    others = [member for member in advice["front"] if not member["baseline"]]
    gaps = LossEstimator(baseline, 10**11, 1024).gaps([nas.Shape.from_dict(row["shape"]) for row in others])
    assert len(gaps) > 2 and gaps[0].extra_tokens
    for member, gap in zip(others, gaps, strict=True):
        found = member["metrics"]["loss_gap"]
        assert [found["value"], found["low"], found["high"]] == pytest.approx([gap.value, gap.low, gap.high])
    assert others[0]["metrics"]["loss_gap.extra_tokens"]["value"] == pytest.approx(100 * gaps[0].extra_tokens)
    table = cli("advise", *flags).stdout
    assert len(re.findall(r"30 x 576 +1536 +9 / 3 +135M +baseline", table)) == 1 and "McLeish" in table


def test_a_baseline_outside_the_conditions_is_only_for_comparison():
    flags = ["--baseline", "gpt2", "--kv-ratio", "4", "--where", "depth<=8"]
    advice = nas.advise(baseline="gpt2", kv_ratio=4, where="depth<=8")
    assert all(member.shape.family == "gpt2" and member.shape.depth <= 8 for member in advice.front)
    assert advice.unsettled == ["KV heads"] and advice.reason.startswith("Keep the baseline if its loss")
    assert re.search(r"12 x 768 .* baseline .* for comparison", cli("advise", *flags).stdout)
    assert [
        row["baseline"]
        for row in csv.DictReader(cli("advise", *flags, "--format", "csv").stdout.splitlines())
    ].count("True") == 1


@pytest.mark.parametrize("budget", ["200k", "3M", "1B"])
def test_with_no_baseline_the_gaps_are_against_the_best_shape(budget):
    best, *others = nas.advise(budget, vocab=256, head_dim=8, tokens="100B").front
    assert (best.gap.value, best.gap.low, best.gap.high) == (0, 0, 0) and others
    assert all(0 < member.gap.value == pytest.approx(100 * member.change) for member in others)


def test_the_spec_finds_its_files_from_another_folder(here):
    Path('my "model".json').write_text(json.dumps(nas.load_shape("smollm2-135m").to_dict()))
    nas.Law.default().save("law.json")
    (here / "specs").mkdir()
    cli("advise", "--baseline", 'my "model".json', "--law", "law.json", "--to", "specs/spec.toml")
    spec = load_spec(Path("specs/spec.toml"))
    assert (Path(spec.baseline), Path(spec.prior.law)) == (here / 'my "model".json', here / "law.json")
    assert not spec.prior.published


def test_it_says_when_it_leaves_the_priors_runs():
    assert nas.advise("1B").warnings == []
    assert "is far outside the published runs (48.4M to 2.01B)" in " ".join(nas.advise("70B").warnings)
    assert "100T tokens is far outside" in nas.advise("1B", tokens="100T").warnings[0]
    assert nas.advise("1B", ff_ratio=3).warnings == []
    assert "all had kv_ratio 2" in nas.advise("1B", kv_ratio=8).warnings[0]


@pytest.mark.parametrize("knobs", [{}, {"vocab": 128_256}, {"vocab": 256}, {"tied": True}])
def test_a_note_gives_a_shape_no_second_size(knobs):
    advice = nas.advise("8B", law=nas.Law.default(), **knobs)
    (note,) = (warning for warning in advice.warnings if "far outside the runs (48.4M to 2.01B)" in warning)
    sizes = re.findall(r"[\d.]+B", note.replace("2.01B", ""))
    assert sizes == ([] if knobs else [format_count(advice.front[0].shape.params.total)])


def test_a_law_that_ranks_no_shape_gives_no_advice():
    with pytest.raises(nas.BadInput, match="does not rank both depth and width"):
        nas.advise("1B", law=replace(nas.Law.default(), form=Form(("params", "tokens"))))


def test_the_law_decides_the_front(here):
    data = nas.Law.default().to_dict()
    data["constants"][1 + 2 * data["form"].index("depth")] -= 3  # depth hardly helps
    Path("law.json").write_text(json.dumps(data))
    assert nas.advise("1B", law="law.json").front[0].shape.depth < nas.advise("1B").front[0].shape.depth


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        (["--budget", "lots"], 2, "budget: cannot read"),
        ([], 2, "give a budget"),
        (["--baseline", "gtp2"], 2, "baseline: there is no file"),
        (["--budget", "1B", "--where", "loss_gap<1%"], 2, "limits of the spec"),
        (["--budget", "0"], 2, "budget must be from 1"),
        (["--budget", "1B", "--where", "latency<5ms"], 2, "cannot tell latency without --hardware"),
        (["--baseline", "gpt2", "--where", "recall>0.5"], 2, "cannot tell recall;"),
        (["--baseline", "gpt2", "--where", "token_cost<1"], 2, "needs serving.price"),
        (["--budget", "1B", "--hardware", "h10"], 2, "did you mean 'h100'"),
        (["--budget", "1B", "--hardware", "rk3588", "--runtime", "vllm"], 2, "does not run on rk3588"),
        (["--budget", "1B", "--count", "all"], 2, "choose from active"),
        (["--budget", "1B", "--hardware", "h100", "--where", "latency<1us"], 3, "The nearest is"),
        (["--baseline", "llama-3.1-70b", "--hardware", "h100"], 3, "needs 2 devices"),
        (["--budget", "1B", "--where", "kv_cach<1MiB"], 2, "did you mean 'kv_cache'"),
        (["--budget", "1B", "--kv-dtype", "int3"], 2, "unknown KV dtype"),
        (["--budget", "1B", "--head-dim", "33"], 2, "even"),
        (["--budget", "1B", "--law", "none.json"], 2, "does not exist"),
        (["--budget", "1B", "--where", "kv_cache<1KiB"], 3, "The nearest is"),
        (["--budget", "200k"], 3, "smaller vocabulary"),
    ],
)
def test_what_cannot_be_answered_says_why(here, flags, status, cause):
    result = cli("advise", *flags)
    assert result.exit_code == status
    assert cause in result.stderr


EIGHT_B = {"baseline": "llama-3.1-8b", "tokens": "2T", "hardware": "h100", "context": 8192, "batch": 16}


def costs(row):
    return row.gap.value, row.serving.latency.value, row.kv_cache


def test_with_hardware_the_front_is_over_every_knob_and_three_objectives():
    advice = nas.advise(**EIGHT_B, price=2)
    layers = [row.shape.layers[0] for row in advice.front]
    assert len({row.shape.depth for row in advice.front}) > 5
    assert (
        len({layer.width for layer in layers}) > 2 and len({layer.d_ff / layer.width for layer in layers}) > 5
    )
    assert {layer.heads // layer.kv_heads for layer in layers} - {4} == {8}
    assert {layer.experts > 1 for layer in layers} == {False, True}
    assert len(brute_force_front(dict(enumerate(map(costs, advice.front))))) == len(advice.front)
    model = nas.load_cost_model("h100", context=8192, batch=16, price=2)
    for row in advice.rows:
        assert row.serving == model.predict(row.shape, 2 * 10**12) and row.serving.fits
    assert advice.unsettled == ["KV heads"]


def test_the_recommended_shape_is_the_fastest_that_is_likely_to_beat_the_baseline_on_everything():
    advice = nas.advise(**EIGHT_B)
    better = [
        row
        for row in advice.front
        if all(map(float.__le__, map(float, costs(row)), map(float, costs(advice.baseline))))
    ]
    likely = [row for row in better if row.gap.value / row.gap.sd <= -0.431]  # at odds of 2 to 1
    assert len(better) > len(likely) > 0
    assert advice.recommended == min(likely, key=lambda row: row.serving.latency.value)
    saved = 1 - advice.recommended.serving.latency.value / advice.baseline.serving.latency.value
    assert f"{saved:.0%} less latency" in advice.reason and re.search(r"\(\d\d% chance\)", advice.reason)
    assert advice.to_dict()["recommended"]["shape"] == advice.recommended.shape.to_dict()


def test_it_keeps_a_baseline_that_nothing_beats():
    flags = ["--baseline", "llama-3.1-8b", "--experts", "8", "--kv-ratio", "4", "--tokens", "2T"]
    advice = cli_json("advise", *flags)
    assert advice["recommended"] == advice["baseline"]
    assert "Recommended: the baseline.\nKeep the baseline: " in cli("advise", *flags).stdout


def test_known_models_of_about_the_budget_stand_beside_the_front():
    advice = nas.advise(**EIGHT_B)
    known = {row.name: row for row in advice.known}
    assert {"qwen3-8b", "gemma-2-9b"} <= known.keys() and "llama-3.1-8b" not in known
    assert all(
        row.shape == nas.load_shape(name) and row.shape.params.total < 4e10 for name, row in known.items()
    )


def test_conditions_may_be_relative_to_the_baseline():
    advice = nas.advise(**EIGHT_B, where="latency <= 0.8 * baseline")
    most = 0.8 * advice.baseline.serving.latency.value
    assert 0.9 * most < max(row.serving.latency.value for row in advice.front) <= most


def test_conditions_may_be_on_predictions():
    advice = nas.advise(**EIGHT_B, price=2, where="latency<=16ms and loss_gap<=0.5% and peak_memory<=30GiB")
    assert advice.front and len(advice.front) < len(nas.advise(**EIGHT_B).front)
    for row in advice.front:
        assert (
            row.serving.latency.value <= 16
            and row.gap.value <= 0.5
            and row.serving.memory.value <= 30 * 2**30
        )


def test_hardware_that_is_not_named_holds_the_baseline_and_suits_the_runtime():
    assert nas.advise(baseline="llama-3.1-70b").conditions["devices"] == 2
    advice = nas.advise(baseline="smollm2-135m", runtime="llama.cpp", quant="q4_k_m")
    assert advice.conditions["hardware"] == "cpu-core"
    assert all(row.shape.d_model % 256 == 0 for row in advice.front if not row.baseline)


def test_a_budget_of_active_parameters_offers_larger_mixtures():
    front = nas.advise("1B", hardware="h100", count="active").front
    assert all(row.shape.params.active <= 10**9 for row in front) and front[0].shape.params.total > 2 * 10**9


def test_a_search_of_its_spec_has_the_same_shapes_and_values(here, inline):
    (here / "card.toml").write_text('like = "l4"')
    advice = nas.advise(baseline="smollm2-135m", tokens="100B", hardware="card.toml", batch=4)
    (here / "specs").mkdir()
    (here / "specs/spec.toml").write_text(advice.spec.replace('plan = "auto"', 'plan = "none"'))
    space = make_space(load_spec(here / "specs/spec.toml"), here, Registry(), 256, [nas.load_runtime("vllm")])
    assert all(space.budget.objection(row.shape) is None for row in advice.front)
    chosen = advice.recommended
    layer = chosen.shape.layers[0]
    knobs = {"depth": chosen.shape.depth, "kv_ratio": layer.heads // layer.kv_heads, "experts": layer.experts}
    spec = load_spec(here / "specs/spec.toml").changed(
        {f"space.{name}": value for name, value in knobs.items()}
    )
    (trial,) = (
        trial for trial in nas.search(spec, trials=30, progress=False).trials() if trial.shape == chosen.shape
    )
    found = [trial.metrics[name].value for name in ("loss_gap", "latency", "kv_cache")]
    assert found == pytest.approx(costs(chosen))


def test_a_budget_above_the_baselines_gets_shapes_of_that_size():
    advice = nas.advise("70B", baseline="llama-3.1-8b")
    assert advice.recommended.shape.params.total > 63e9 and advice.recommended.serving.fits
    assert advice.conditions["devices"] == 2 and "devices = 2" in advice.spec
    with pytest.raises(nas.NoMatch, match="No shape fits"):
        nas.advise("70B", baseline="llama-3.1-8b", hardware="h100")
    assert "Tensor x pipeline" in cli("advise", "--budget", "70B", "--price", "2").stdout


def test_nothing_that_the_user_did_not_choose_stands_in_the_way():
    assert nas.advise(baseline="smollm2-135m", kv_dtype="float32").conditions["kv_dtype"] == "float32"
    assert min(row.shape.depth for row in nas.advise(where="depth>=90", baseline="llama-3.1-8b").front) >= 90


def test_it_says_what_it_holds_fixed_and_keeps_the_baselines_window(here):
    shape = nas.load_shape("smollm2-135m")
    windowed = replace(shape, layers=(replace(shape.layers[0], window=128),) * shape.depth)
    Path("windowed.json").write_text(json.dumps(windowed.to_dict()))
    advice = nas.advise(baseline="windowed.json", experts=8)
    assert advice.fixed["experts"] == 8
    assert {layer.window for row in advice.front for layer in row.shape.layers} == {128}


def test_a_price_adds_a_column_and_a_baseline_that_does_not_fit_a_note():
    flags = ["--baseline", "qwen3-8b", "--hardware", "h100", "--batch", 64, "--context", 8192, "--price", 2.5]
    one, two = (cli("advise", *flags, "--devices", devices).stdout for devices in (1, 2))
    assert "With --devices 2 it fits" in one and "The baseline does not fit" not in two
    model = nas.load_cost_model("h100", devices=2, batch=64, context=8192, price=2.5)
    (row,) = (line for line in two.splitlines() if "llama-3.1-8b" in line)
    assert f"{model.cost(nas.load_shape('llama-3.1-8b')).value:.3g} (" in row


def test_its_json_is_a_source_of_the_recommended_shape(here):
    Path("advice.json").write_text(cli("advise", "--budget", "1B", "--format", "json").stdout)
    assert nas.load_shape("advice.json") == nas.advise("1B").recommended.shape
    Path("empty.json").write_text('{"search": "s", "trials": [], "recommended": null}')
    with pytest.raises(nas.BadInput, match="recommends no shape"):
        nas.load_shape("empty.json")


def test_a_shape_that_misses_the_baselines_loss_is_not_called_recommended():
    flags = ["--baseline", "smollm2-135m", "--tokens", "600B", "--where", "depth <= 12"]
    assert "\nBest within the limits: " in cli("advise", *flags).stdout
