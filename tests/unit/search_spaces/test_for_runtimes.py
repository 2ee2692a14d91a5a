"""Spaces propose what the runtime can hold, in the multiples that it wants."""

import pytest

import nas
from nas.engine.plan.plan import make_plan
from nas.plugins import draw_shapes

SMOLLM = {"baseline": "smollm2-135m"}
LLAMA = {"runtime": "llama.cpp", "quant": "q4_k_m"}


def drawn(here, count=40, **spec):
    space = make_plan(nas.Spec(**{"objectives": ["params", "kv_cache"]} | spec), here).space
    return [draw.shape for draw in draw_shapes(space.plugin.open(), space.budget, count)]


def sizes(shapes):
    return {size for shape in shapes for layer in shape.layers for size in (layer.width, layer.d_ff)}


@pytest.mark.parametrize("kind", ["width_schedule", "aspect", "moe"])
def test_k_quants_get_multiples_of_256_at_several_widths(kind, here):
    shapes, runtime = (
        drawn(here, **SMOLLM, serving=LLAMA, space={"kind": kind}),
        nas.load_runtime("llama.cpp", quant="q4_k_m"),
    )
    assert len(shapes) >= 20 and len({shape.d_model for shape in shapes}) >= 3
    assert not any(runtime.objection(shape) or list(runtime.notes(shape)) for shape in shapes)


def test_onnx_runtime_keeps_varying_widths_unless_a_searched_profile_cannot(here):
    spec = SMOLLM | {"serving": {"runtime": "onnxruntime", "quant": "int4"}, "profile": {"phone": LLAMA}}
    assert not all(shape.stock for shape in drawn(here, **spec, track=["kv_cache@phone"]))
    assert all(shape.stock for shape in drawn(here, **spec, limits=["kv_cache@phone < 1GB"]))


@pytest.mark.parametrize(
    ("spec", "multiple"),
    [
        ({"budget": {"params": "100k"}}, 4),
        ({"budget": {"params": "3M"}}, 32),
        (SMOLLM | {"space": {"width": {"choices": [576, 960]}}}, 32),
        (SMOLLM | {"space": {"kind": "ff_trade"}}, 32),
        (SMOLLM | {"space": {"multiple": 64}}, 64),
    ],
)
def test_a_small_budget_or_a_stated_size_takes_a_smaller_multiple(spec, multiple, here):
    found = sizes(drawn(here, **spec, serving=LLAMA))
    assert all(size % multiple == 0 for size in found) and any(size % (2 * multiple) for size in found)


def test_per_layer_d_ff_is_proposed_for_llama_cpp_and_not_for_vllm(here):
    spec = SMOLLM | {"space": {"ff_taper": {"choices": [1, 2]}}}
    assert not all(shape.stock for shape in drawn(here, **spec, serving=LLAMA))
    assert all(shape.stock for shape in drawn(here, **spec, serving={"runtime": "vllm"}))


def test_a_space_with_nothing_for_the_runtime_says_why(here):
    with pytest.raises(nas.BadInput, match=r"serving.runtime: .*llama.cpp cannot run it: .* varying widths"):
        drawn(here, **SMOLLM, serving=LLAMA, space={"schedule": "hourglass"})


def test_the_specs_own_multiple_keeps_the_baselines_kv_ratio(here):
    shapes = drawn(here, **SMOLLM, serving=LLAMA, space={"multiple": 64})
    assert {shape.layers[0].attention.kv_ratio for shape in shapes} == {3}
