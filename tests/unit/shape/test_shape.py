"""Presets, shape files, sizing and explanations."""

import json
import random

import pytest
from shapes import random_shape, uniform, varying

from nas.errors import BadInput
from nas.shape import PRESETS, Layer, Shape, Sizing, explain, hf_config, load_shape
from nas.shape.explanation import levine_depth
from nas.shape.schedules import SCHEDULES

PUBLISHED = {
    "gpt2": (124_439_808, 85_056_000),
    "gpt2-medium": (354_823_168, 302_311_424),
    "gpt2-large": (774_030_080, 708_390_400),
    "gpt2-xl": (1_557_611_200, 1_475_561_600),
    "smollm2-135m": (134_515_008, 106_203_456),
    "llama-3.1-8b": (8_030_261_248, 6_979_588_096),
    "llama-3.1-70b": (70_553_706_496, 68_452_360_192),
    "llama-3.1-405b": (405_853_388_800, 401_650_696_192),
    "mixtral-8x7b": (46_702_792_704, 46_440_648_704),
}


def test_presets_have_the_published_counts():
    assert {
        name: (PRESETS[name].params.total, PRESETS[name].params.non_embedding) for name in PUBLISHED
    } == PUBLISHED
    assert PRESETS["mixtral-8x7b"].params.active == 12_879_925_248


def test_every_kind_of_source_loads(tmp_path):
    shape = varying()
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(hf_config(shape)))
    (tmp_path / "gpt2").write_text(json.dumps(shape.to_dict(), indent=1), "utf-16", newline="\r\n")
    (tmp_path / "printed.json").write_text(json.dumps(explain(shape).to_dict()))
    for source in ("model", "model/config.json", "./gpt2", "printed.json", tmp_path / "gpt2"):
        assert load_shape(source, base=tmp_path) == shape
    assert load_shape("GPT2", base=tmp_path) == PRESETS["gpt2"]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("gpt2-mediun", "did you mean 'gpt2-medium'"),
        ("x" * 5000, "choose from"),
        ("missing.json", r"missing\.json does not exist"),
        (".", r"config\.json does not exist"),
    ],
    ids=["typo", "long", "file", "folder"],
)
def test_a_missing_source_says_what_to_try(source, reason, tmp_path):
    with pytest.raises(BadInput, match=reason):
        load_shape(source, tmp_path)


LAYER = {"width": 64, "d_ff": 128, "heads": 4}


@pytest.mark.parametrize(
    ("layers", "reason"),
    [
        ([LAYER, LAYER | {"heads": 5}], "layer 2: 5 heads do not divide width 64"),
        ([LAYER | {"kv_heads": 3}], "3 KV heads do not divide 4 heads"),
        ([LAYER | {"head_dim": 7}], "must be even"),
        ([LAYER | {"d_ff": 0}], "d_ff must be a whole number"),
        ([LAYER | {"width": -64}], "width must be a whole number"),
        ([LAYER | {"dff": 1}], "did you mean 'd_ff'"),
        ([LAYER] * 1025, "1,024 layers"),
        ([], "not 0"),
    ],
)
def test_an_invalid_shape_is_refused_with_its_file_and_reason(layers, reason, tmp_path):
    (tmp_path / "bad.json").write_text(json.dumps({"vocab": 256, "d_model": 64, "layers": layers}))
    with pytest.raises(BadInput, match=rf"bad\.json: .*{reason}"):
        load_shape("bad.json", tmp_path)


def test_sizes_give_the_presets():
    assert Sizing(depth=12, width=768, family="gpt2", tied=True).shape() == PRESETS["gpt2"]
    mixtral = Sizing(depth=32, width=4096, d_ff=14336, heads=32, kv_heads=8, experts=8, vocab=32000)
    assert mixtral.shape().params == PRESETS["mixtral-8x7b"].params


@pytest.mark.parametrize("seed", range(40))
def test_a_schedule_keeps_the_size_and_the_proportions(seed):
    rng = random.Random(seed)
    sizing = Sizing(
        depth=rng.randint(8, 40),
        width=rng.choice([2048, 4096]),
        schedule=rng.choice(SCHEDULES[1:]),
        ratio=rng.uniform(0.3, 0.9),
        turn=rng.uniform(0.1, 0.9),
        **rng.choice([{"heads": 8}, {"heads": 16, "kv_heads": 2}, {"head_dim": 32}]),
        **rng.choice([{"family": "gpt2"}, {"experts": 4, "ff_ratio": 1}, {"d_ff": 5120}]),
    )
    shape, plain = sizing.shape(), sizing.uniform()
    assert len(set(shape.widths)) > 1
    assert shape.params.non_embedding == pytest.approx(plain.params.non_embedding, rel=0.01)
    ratios = {(each.d_ff / each.width, each.heads / each.kv_heads) for each in shape.layers + plain.layers}
    assert len(ratios) == 1
    # A stored shape has lost its sizing, and must be compared with the same model all the same.
    assert explain(shape).against_uniform == explain(shape, uniform=plain).against_uniform


@pytest.mark.parametrize(
    ("sizes", "reason"),
    [
        ({"depth": 0}, "depth must be"),
        ({"depth": 10**6}, "at most 1,024 layers"),
        ({"heads": 7}, "7 heads do not divide width 640"),
        ({"heads": 128}, "must be even, not 5"),
        ({"head_dim": 48}, "size 48 do not divide width 640"),
        ({"kv_heads": 0}, "kv_heads must be"),
        ({"active_experts": 2}, "more than experts"),
        ({"d_ff": 1, "ff_ratio": 2}, "not both"),
        ({"ff_ratio": 0}, "does not give a d_ff"),
        ({"ff_ratio": float("nan")}, "does not give a d_ff"),
        ({"schedule": "hourglas"}, "did you mean 'hourglass'"),
        ({"schedule": "hourglass", "heads": 16, "head_dim": 40}, "only one"),
        ({"schedule": "hourglass", "heads": 16, "multiple": 8}, r"layer \d+: .*leave multiple out"),
        ({"schedule": "hourglass", "kv_heads": 2, "multiple": 64}, "groups of 5"),
    ],
)
def test_bad_sizes_are_refused_not_corrected(sizes, reason):
    with pytest.raises(BadInput, match=reason):
        Sizing(**{"depth": 16, "width": 640} | sizes).shape()


def test_memory_follows_batch_context_and_dtypes():
    told = explain(PRESETS["llama-3.1-8b"], context=8192, batch=4, dtype="float32", kv_dtype="float8")
    assert (told.kv_bytes, told.weight_bytes) == (2 * 2**30, 4 * 8_030_261_248)


@pytest.mark.parametrize("seed", range(40))
def test_any_shape_is_explained_and_its_parts_add_up(seed):
    told = json.loads(json.dumps(explain(random_shape(seed)).to_dict()))
    assert sum(told["params_by_part"].values()) == told["params"]["total"]
    complete = [note["topic"] for note in told["notes"] if note["text"] and note["source"]]
    assert len(complete) == len(told["notes"]) and complete[-2:] == ["levine_depth", "nearest"]


def test_levines_fit_gives_the_published_depths():
    assert (levine_depth(85 * 10**6), levine_depth(7 * 10**9)) == (23, 55)


@pytest.mark.parametrize(
    ("shape", "topics"),
    [
        (PRESETS["llama-3.1-8b"], []),
        (uniform(depth=80, width=256, d_ff=1024), ["deep_and_narrow"]),
        (uniform(depth=1, width=512, d_ff=2048), ["wide_and_shallow", "one_layer"]),
        (uniform(width=256, d_ff=128), ["thin_feed_forward"]),
        (Shape(vocab=9, d_model=256, layers=(Layer(256, 64, 4, experts=8, active_experts=4),) * 2), []),
        (varying((512, 128, 512), 256), ["varying_widths"]),
        (PRESETS["gpt2"], ["context"]),
    ],
)
def test_notes_fit_the_shape(shape, topics):
    assert [note.topic for note in explain(shape, context=2048).notes] == [*topics, "levine_depth", "nearest"]


def test_the_nearest_models_leave_out_the_shape_itself():
    assert "gpt2-large" not in explain(PRESETS["gpt2-large"]).notes[-1].text
    assert "are qwen3-0.6b (" in explain(Sizing(depth=24, width=1024).shape()).notes[-1].text  # not GPT-2
    assert (
        "are qwen3-30b-a3b ("
        in explain(Sizing(depth=40, width=2048, ff_ratio=0.5, experts=96).shape()).notes[-1].text
    )
    assert "are llama-3.1-70b (" in explain(Sizing(depth=80, width=8192).shape()).notes[-1].text
