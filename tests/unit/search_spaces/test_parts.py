"""The knobs for windows, latent attention and experts, and what spaces keep of a baseline."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nas import BadInput, Layer
from nas.engine.plan.space import make_space
from nas.plugins.registry import Registry
from nas.plugins.spaces import draw_shapes
from nas.shape import PRESETS, from_hf_config, global_share, hf_config, patterned
from nas.shape.shrinking import Shrinking
from nas.spec import Spec

KINDS = ["aspect", "width_schedule", "ff_trade", "moe"]
TYPED = [name for name, shape in PRESETS.items() if shape.model_type and not shape.hybrid]


def searched(count=12, keeps_parts=True, **keys):
    space = make_space(Spec(**keys), Path(), Registry(), 256, keeps_parts=keeps_parts)
    return [draw.shape for draw in draw_shapes(space.plugin.open(), space.budget, count)]


def spelled(layers):
    return "".join("L" if layer.window else "G" for layer in layers)


@pytest.mark.parametrize(
    ("depth", "share", "pattern"),
    [
        (8, 1 / 6, "LLLLLGLL"),
        (5, 0.5, "LGLGL"),
        (3, 0.1, "LLG"),
        (3, 0, "LLL"),
        (3, 1, "GGG"),
        (8, 0.75, "LGGGLGGG"),
    ],
)
def test_patterns(depth, share, pattern):
    assert spelled(patterned([Layer(8, 8, 2)] * depth, 4, share)) == pattern


@settings(derandomize=True, database=None)
@given(st.integers(1, 60), st.floats(0, 0.5))
def test_a_patterns_share_gives_it_back(depth, share):
    layers = patterned([Layer(8, 8, 2)] * depth, 4, share)
    assert patterned(layers, 4, global_share(layers)) == layers


@pytest.mark.parametrize("name", TYPED)
def test_the_default_space_stays_in_the_baselines_class_and_keeps_its_parts(name):
    baseline, shapes = PRESETS[name], searched(baseline=name)
    assert len({shape.depth for shape in shapes}) > 3
    theirs = baseline.layers[-1]
    for shape in shapes:
        assert shape.stock_type == baseline.model_type and from_hf_config(hf_config(shape)) == shape
        assert {layer.kind for layer in shape.layers} == {layer.kind for layer in baseline.layers}
        ours = shape.layers[-1]
        for size in ("head_dim", "kv_rank", "q_rank", "rope_dim", "v_dim"):
            assert getattr(ours, size) == getattr(theirs, size)
        assert 0.8 <= (ours.heads / ours.width) / (theirs.heads / theirs.width) <= 1.25
        assert spelled(shape.layers)[:5] == spelled(baseline.layers)[:5] or shape.depth < 6


@pytest.mark.parametrize("name", TYPED)
def test_the_baselines_own_sizes_are_in_the_spaces(name):
    baseline = PRESETS[name]
    for knobs in (
        {"kind": "ff_trade"},
        {"width": baseline.d_model},
        {"d_ff": baseline.layers[-1].d_ff, "multiple": 32},
    ):
        shapes = searched(2, baseline=name, space=knobs)
        assert [shape.stock_type for shape in shapes] == [baseline.model_type] * 2


def test_a_qwen_whose_layers_differ_is_a_stock_baseline(here):
    layers = patterned(PRESETS["qwen3-0.6b"].layers, 128)
    shape = replace(PRESETS["qwen3-0.6b"], layers=layers).as_type("qwen3")
    Path("config.json").write_text(json.dumps(hf_config(shape)))
    assert make_space(Spec(baseline="config.json"), here, Registry(), 256).baseline == shape
    assert {shape.stock_type for shape in searched(baseline="config.json")} == {"qwen3"}


def test_stock_only_leaves_out_the_parts_that_make_a_baseline_custom(here):
    baseline = replace(PRESETS["smollm2-135m"], layers=patterned(PRESETS["smollm2-135m"].layers, 128))
    Path("shape.json").write_text(json.dumps(baseline.to_dict()))
    assert {shape.stock_type for shape in searched(baseline="shape.json", space={"stock_only": True})} == {
        "llama"
    }


@pytest.mark.parametrize("kind", KINDS)
def test_every_space_has_windows_and_latent_attention(kind):
    knobs = {"window": [64, 1024], "global_share": {"choices": [0, "1/2"]}, "kv_rank": {"choices": [0, 48]}}
    shapes = searched(60, budget={"params": "20M"}, space={"kind": kind, **knobs})
    windows = {layer.window for shape in shapes for layer in shape.layers} - {None}
    assert len(windows) > 5 and all(64 <= window <= 1024 and window % 16 == 0 for window in windows)
    assert {spelled(shape.layers)[:4] for shape in shapes if shape.depth > 3} == {"LLLL", "LGLG"}
    assert {shape.layers[0].kv_rank for shape in shapes} == {None, 48}
    assert all(0.97 * 20e6 <= shape.params.total <= 20e6 for shape in shapes)


@pytest.mark.parametrize("count", ["total", "active"])
def test_shared_experts_and_dense_layers(count):
    knobs = {
        "schedule": "uniform",
        "shared_experts": [0, 2],
        "dense_layers": [0, 2],
        "experts": {"choices": [1, 8]},
    }
    found = set()
    for shape in searched(150, budget={"params": "20M", "count": count}, space={"kind": "moe", **knobs}):
        last, dense = shape.layers[-1], [layer for layer in shape.layers if layer.experts == 1]
        assert shape.layers[: len(dense)] == tuple(dense) and {
            layer.active_d_ff for layer in shape.layers
        } == {last.active_d_ff}
        assert 0.97 * 20e6 <= getattr(shape.params, count) <= 20e6
        found.add((last.shared_d_ff / last.d_ff, len(dense)) if last.experts > 1 else "dense")
    assert found == {"dense", *((shared, dense) for shared in range(3) for dense in range(3))}


def test_a_knob_that_the_class_cannot_hold_gives_plain_shapes():
    hourglass = searched(baseline="gemma-3-270m", space={"schedule": "hourglass"})
    assert {(shape.model_type, shape.stock) for shape in hourglass} == {(None, False)}
    latent = searched(baseline="qwen3-0.6b", space={"kind": "aspect", "kv_rank": 128})
    assert {(shape.model_type, shape.stock_type) for shape in latent} == {(None, "deepseek_v3")}
    local = searched(baseline="qwen3-0.6b", space={"kind": "aspect", "window": 128, "stock_only": True})
    assert {shape.stock_type for shape in local} == {"qwen3"}


def test_which_spaces_keep_a_baselines_experts():
    def experts(baseline, **keys):
        return {shape.layers[-1].experts for shape in searched(30, baseline=baseline, **keys)}

    assert experts("qwen3-30b-a3b") == {128}
    assert experts("qwen3-30b-a3b", space={"kind": "moe"}) == {64, 128, 256}
    assert experts("qwen3-30b-a3b", space={"kind": "aspect"}) == {1}
    assert experts("qwen3-30b-a3b", keeps_parts=False) == {1}
    assert (
        experts("gpt-oss-20b", space={"kind": "aspect"})
        == experts("gpt-oss-20b", space={"kind": "ff_trade"})
        == {32}
    )


@pytest.mark.parametrize("name", ["deepseek-v2-lite", "gemma-3-1b", "pythia-160m", "olmo-2-7b"])
def test_a_proxy_is_plain_and_keeps_the_parts(name):
    shape = PRESETS[name]
    proxy = Shrinking.to(2_000_000, shape, 256, 32)(shape)
    assert (proxy.model_type, proxy.family) == (None, "llama")
    assert {layer.kind for layer in proxy.layers} == {layer.kind for layer in shape.layers}
    ours, theirs = proxy.layers[-1], shape.layers[-1]
    assert ours.attention.compression == pytest.approx(theirs.attention.compression, rel=0.5)
    assert ours.shared_d_ff / ours.d_ff == theirs.shared_d_ff / theirs.d_ff


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"space": {"global_share": 0.5}}, "space.global_share does nothing without space.window"),
        ({"space": {"window": 8, "global_share": 6}}, "space.global_share must be from 0 to 1"),
        ({"space": {"window": -8}}, "space.window: must be 0, for none, or more"),
        ({"space": {"window": [0, 64]}}, "space.window: a range starts above zero; .*choices"),
        ({"space": {"kv_rank": 10**9}}, "space.kv_rank: .* out of range"),
        ({"space": {"kv_rank": 8, "kv_ratio": 2}}, "space.kv_ratio does nothing with latent"),
        ({"space": {"window": 8, "depth": 4, "stock_only": True}}, "no shape that a stock class holds"),
        ({"space": {"q_rank": 8}}, "space.q_rank does nothing without space.kv_rank"),
        ({"space": {"kv_rank": 8}, "model": {"family": "gpt2"}}, "latent attention needs"),
        ({"space": {"heads": 4, "attention_ratio": 2}}, "both set"),
        ({"space": {"shared_experts": 1}}, "space.shared_experts"),
        ({"baseline": "qwen3-next-80b"}, "baseline: it is a hybrid .* not searched"),
    ],
)
def test_bad_knobs_are_named(keys, message):
    with pytest.raises(BadInput, match=message):
        searched(**keys)
