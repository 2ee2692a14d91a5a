"""Proxies of full-size candidates, and stand-ins for timing them."""

import json
import random
import re
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from corpora import prose
from nas_objectives._task_training import task_model
from nas_objectives.induction import induction
from nas_search_spaces.moe import MixtureOfExperts
from nas_search_spaces.width_schedule import WidthSchedule
from searching import cli, toy_spec
from shapes import random_shape, uniform

import nas
from nas.engine.fidelity import Fidelity
from nas.engine.measure.stand_in import STACK_BYTES, served_bytes, stand_in
from nas.engine.plan.plan import make_plan
from nas.hardware import machine
from nas.model import Decoder, served_model
from nas.plugins import Budget, Choice, draw_shapes
from nas.runtimes.pytorch import PyTorch
from nas.shape import PRESETS
from nas.shape.shrinking import DEPTH_POWER, Shrinking, needs_min_depth

BILLION = Budget(10**9, model={"family": "llama", "vocab": 128_000}, knobs={"kv_ratio": Choice([1, 2, 4])})
CPU = nas.Serving()


def rises(widths):
    return [(b > a) - (b < a) for a, b in pairwise(widths) if a != b]


def turns(widths):
    signs = rises(widths)
    return [each for at, each in enumerate(signs) if signs[at - 1 : at] != [each]]


@pytest.mark.parametrize("space", [WidthSchedule(), MixtureOfExperts()], ids=["dense", "experts"])
def test_a_proxy_keeps_what_is_being_compared(space):
    rule = Shrinking.to(20_000_000, reference := space.baseline(BILLION), 256, 1024)
    assert rule(reference).params.total == pytest.approx(20e6, rel=0.01)
    drawn = draw_shapes(space, BILLION, 60, seed=0)
    assert len(drawn) == 60
    for _, shape in drawn:
        small = rule(shape)
        assert small.params.non_embedding / shape.params.non_embedding == pytest.approx(rule.factor, rel=0.02)
        assert abs(small.depth - shape.depth * rule.factor**DEPTH_POWER) <= 0.5
        assert small.vocab == 256 and (small.stock or not shape.stock)
        for ours, theirs in ((small.layers[at], shape.layers[at]) for at in (0, -1)):
            assert ours.d_ff / ours.width == pytest.approx(theirs.d_ff / theirs.width, rel=0.3)
            assert ours.heads // ours.kv_heads == theirs.heads // theirs.kv_heads
            assert (ours.experts, ours.active_experts) == (theirs.experts, theirs.active_experts)
        if small.depth >= 6:
            assert turns(small.widths) == turns(shape.widths)


BASE = nas.Layer(512, 1024, 8)
KINDS = {
    "G": BASE,
    "L": replace(BASE, window=256),
    "M": replace(BASE, window=512),
    "R": replace(BASE, d_ff=256, experts=8, active_experts=2),
}


def spelled(letters):
    return nas.Shape(vocab=256, d_model=512, layers=[KINDS[letter] for letter in letters])


def proxy_letters(letters, depth):
    names = {layer.kind: letter for letter, layer in KINDS.items()}
    rule = Shrinking((depth / len(letters)) ** (1 / DEPTH_POWER), 256, 32)
    return "".join(names[layer.kind] for layer in rule(spelled(letters)).layers)


@pytest.mark.parametrize(
    ("target", "proxy"),
    [
        ("LG" * 13, "LGLGLG"),
        ("LG" * 13, "LGLGL"),
        ("LG" * 13, "LG"),
        ("LLLLLG" * 8, "LLLLLG" * 2),
        ("LLLLLG" * 4 + "LL", "LLLLLGLL"),
        ("LLLLLG" * 8, "LLLG"),
        ("LM" * 12, "LMLM"),
        ("GR" * 12, "GRGRGR"),
        ("GGG" + "R" * 58, "GRRRRRR"),
        ("G" * 24 + "L" * 8, "GGGGGGLL"),
        ("G" * 8 + "L" * 16 + "G" * 8, "GGLLLLGG"),
        ("G" * 10 + "L" * 10 + "R" * 10, "GGLLRR"),
        ("R" + "LG" * 12, "RLGLGLG"),
    ],
)
def test_a_proxy_keeps_the_pattern_of_its_layers(target, proxy):
    assert proxy_letters(target, len(proxy)) == proxy


@pytest.mark.parametrize("seed", range(30))
def test_a_repeating_pattern_keeps_its_order_and_shares_at_any_depth(seed):
    rng = random.Random(seed)
    unit = "".join(rng.sample(["L" * rng.randint(1, 5), rng.choice("GR") * rng.randint(1, 2)], 2))
    target = unit * rng.randint(4, 8)
    for depth in range(2, len(target) // 2):
        proxy = proxy_letters(target, depth)
        repeated_as_often = re.sub(r"(.)\1+", r"\1", proxy) == re.sub(r"(.)\1+", r"\1", target)
        assert set(proxy) == set(target) and (proxy in target or repeated_as_often)
        assert abs(proxy.count("L") - depth * target.count("L") / len(target)) < 1


@pytest.mark.parametrize("seed", range(40))
def test_no_proxy_collapses_to_one_layer(seed):
    shape = random_shape(seed)
    for factor in (1e-9, 1e-4, 1e-2, 0.5):
        rule = Shrinking(factor, 11, 8)
        assert min(shape.depth, 2) <= rule(shape).depth <= shape.depth
        earlier = replace(rule, min_depth=1)
        assert (earlier(shape) != rule(shape)) == needs_min_depth(shape, factor)


@pytest.mark.parametrize("preset", [name for name, shape in PRESETS.items() if not shape.hybrid])
def test_a_proxy_does_not_overshoot_its_size(preset):
    least = 300_000 if preset == "gpt-oss-120b" else 100_000  # its 128 experts fit in no less
    for params in range(least, least + 300_000, 50_000):
        rule = Shrinking.to(params, PRESETS[preset], 256, 32)
        assert rule(PRESETS[preset]).params.total <= 1.1 * params


def test_a_proxy_that_is_held_at_two_layers_does_not_show_the_depth():
    rule = Shrinking((1 / 4) ** (1 / DEPTH_POWER), 256, 32)
    shapes = [spelled("G" * depth) for depth in (1, 2, 4, 8)]
    assert [rule(shape).depth for shape in shapes] == [1, 2, 2, 2]
    assert [rule.too_shallow_for(shape) for shape in shapes] == [False, False, True, False]


def test_a_proxy_that_lacks_a_kind_of_layer_is_too_shallow():
    two, three = (Shrinking((depth / 24) ** (1 / DEPTH_POWER), 256, 32) for depth in (2, 3))
    assert two.too_shallow_for(spelled("LGR" * 8)) and not three.too_shallow_for(spelled("LGR" * 8))


@pytest.mark.parametrize(
    ("window", "served", "scaled", "blurred"),
    [
        (4096, 8192, 16, False),
        (4096, 4096, 4096, False),
        (4095, 4096, 31, False),
        (128, 131_072, 2, True),
        (5, 32, 5, False),
        (1, 32, 1, False),
        (4, 16, 8, False),
        (16, 16, 32, False),
    ],
)
def test_a_window_hides_as_much_of_the_proxys_context(window, served, scaled, blurred):
    full = uniform(1)
    local = replace(full, layers=[replace(full.layers[0], window=window)])
    fidelity = Fidelity(1024, 256, (served, 32))
    proxy = fidelity.proxy_shape(local)
    assert (proxy.layers[0].window, fidelity.blurs_windows(local)) == (scaled, blurred)
    model, twin, tokens = Decoder(proxy), Decoder(full), torch.arange(32)[None]
    twin.load_state_dict(model.state_dict())
    assert torch.allclose(model(tokens), twin(tokens), atol=1e-6) == (window >= served)


def test_a_tasks_window_covers_the_same_share_of_its_rows(here):
    local = replace(uniform(1), layers=[replace(uniform().layers[0], window=16)])
    candidate = nas.testing.candidate(induction, local, serving={"context": 64})
    assert task_model(candidate, 10, length=100).shape.layers[0].window == 25


def test_what_the_embeddings_take_from_the_blocks_is_kept():
    narrow, wide = uniform(44, 1024, 4096, 16, 128_000), uniform(4, 2560, 7680, 40, 128_000)
    rule = Shrinking.to(2_000_000, narrow, 256, 1024)
    blocks = [each.params.non_embedding for each in (narrow, wide, rule(narrow), rule(wide))]
    assert (
        blocks[2] / blocks[3] == pytest.approx(blocks[0] / blocks[1], rel=0.01) and blocks[2] > 2 * blocks[3]
    )


@pytest.mark.parametrize("seed", range(40))
def test_any_shape_has_a_proxy_and_a_stand_in_that_run(seed):
    shape = random_shape(seed)
    for small in (
        *(Shrinking(each, 11, 8)(shape) for each in (1e-6, 0.2, 0.9)),
        stand_in(shape, PyTorch(CPU), 1),
    ):
        assert Decoder(small)(torch.zeros(1, 3, dtype=torch.long)).isfinite().all()


@pytest.mark.parametrize(
    ("proxy", "tokenizer", "words"),
    [
        ("1M", "bytes", "more than the target"),
        ("5k", "bytes", "embeddings would be"),
        ("50k", "bpe:2048", "smaller data.tokenizer"),
    ],
)
def test_a_proxy_that_would_mislead_is_refused(here, proxy, tokenizer, words):
    (here / "text.txt").write_text(prose(400_000))
    (here / "spec.toml").write_text(f'proxy.params = "{proxy}"\ndata.tokenizer = "{tokenizer}"')
    result = cli("search", "spec.toml", "--budget", "500k", "--data", "text.txt")
    message = " ".join(result.stderr.split())
    assert result.exit_code == 2 and "proxy.params" in message and words in message and not nas.searches()


def test_only_the_loss_is_the_proxys_and_twins_are_named(inline):
    shapes = [uniform(depth, 256, d_ff, 4, 1000) for depth, d_ff in ((8, 1030), (8, 1031), (3, 680))]
    Path("baseline.json").write_text(json.dumps(shapes[2].to_dict()))
    spec = {
        "baseline": "baseline.json",
        "objectives": ["loss", "kv_cache"],
        "space": {"kind": "list", "shapes": [each.to_dict() for each in shapes]},
        "budget": {"tokens": "1B"},
        "proxy": {"params": "60k", "tokens": "8k", "seeds": 1},
    }
    search = nas.search(spec, progress=False)
    trials = {each.shape: each for each in search.trials()}
    first, twin, shallow = (trials[each] for each in shapes)
    assert first.proxy_shape == twin.proxy_shape != shallow.proxy_shape
    assert first.metrics["loss"].value == twin.metrics["loss"].value != shallow.metrics["loss"].value
    assert first.metrics["kv_cache"].value == shapes[0].kv_bytes(1024, dtype="float32")
    notes = " ".join(search.front().warnings)
    assert "cannot tell them apart: {} and {}.".format(*sorted([first.id, twin.id])) in notes
    assert "The real run has about 118 tokens per parameter" in notes
    assert f"or the ladder's smallest size. (trial {shallow.id})" in notes
    search.export("proxy", first.id, weights=True)
    assert nas.load_shape("proxy/config.json").params.total == first.proxy_shape.params.total


def test_another_proxy_size_reuses_no_loss(inline):
    nas.search(toy_spec(proxy={"params": "50k"}, run={"trials": 2}), progress=False)
    before = len(inline.measured("quality"))
    nas.search(toy_spec(name="other", proxy={"params": "40k"}, run={"trials": 2}), progress=False)
    assert len(inline.measured("quality")) == 2 * before > 0


def test_a_7b_search_fits_a_24_gb_machine(here, monkeypatch):
    monkeypatch.setattr(machine, "cpu", lambda: machine.Device("small", 24 * 10**9))
    monkeypatch.setattr(machine, "cores", lambda: 16)
    spec = {"budget": {"params": "7B"}, "model": {"vocab": 128_256}, "objectives": ["latency", "kv_cache"]}
    plan = make_plan(nas.Spec(**spec), here)
    allowed = plan.objectives["latency"].allowance
    assert plan.capacity.workers * plan.capacity.tensor_memory < 20 * 10**9
    drawn = draw_shapes(WidthSchedule(), plan.space.budget, 30, seed=0)
    assert len(drawn) == 30
    for _, shape in drawn:
        part = stand_in(shape, PyTorch(CPU), allowed)
        assert STACK_BYTES / 2.2 < served_bytes(part, PyTorch(CPU)) < allowed and set(part.layers) <= set(
            shape.layers
        )


@pytest.mark.parametrize("objective", ["latency", "throughput"])
def test_a_stand_in_is_scaled_up_and_marked(inline, monkeypatch, objective):
    """With a clock that counts FLOPs, the prediction must be the whole model's time exactly."""

    def by_flops(model, reference, serving, *_):
        ours, theirs = (each.shape.flops_per_token(serving.context) for each in (model, reference))
        return nas.model.Timing(ours, [ours] * 5, theirs, 5)

    monkeypatch.setattr("nas.model.time_against", by_flops)
    shapes = [uniform(12).to_dict(), uniform(9, 48).to_dict()]
    spec = {"objectives": [objective], "space": {"kind": "list", "shapes": shapes}}
    whole = nas.search(spec, progress=False).trials()
    parts = nas.search(spec | {"serving": {"memory": "1MiB"}}, progress=False).trials()
    for ours, theirs in zip(parts, whole, strict=True):
        assert (ours.metrics[objective].source, theirs.metrics[objective].source) == ("predicted", "measured")
        assert ours.metrics[objective].value == pytest.approx(theirs.metrics[objective].value)
    assert any("too large to time" in each for each in parts.warnings) and not parts.reused


def test_large_random_weights_are_tiled_and_keep_their_scale():
    shape = replace(uniform(1, 512, 1024, 4), vocab=1000)
    tiled, drawn = served_model(shape, CPU).state_dict(), Decoder(shape).state_dict()
    for name, weight in tiled.items():
        assert weight[-100:].std().item() == pytest.approx(drawn[name].std().item(), rel=0.05)
    assert torch.equal(tiled["embedding.weight"][0], tiled["embedding.weight"][256])
