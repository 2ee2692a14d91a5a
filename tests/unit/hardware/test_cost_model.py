"""The cost model: its arithmetic, what it must know about shapes, and its intervals."""

import sys
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from searching import cli, cli_json, run

import nas
from nas import Layer, Shape
from nas.hardware.constants import Fitted
from nas.hardware.devices import known_hardware
from nas.hardware.operations import CONSTANTS, Pass, Precision
from nas.hardware.parallel import Split, usual_stages

EIGHT_B, SEVENTY_B, MIXTRAL = map(nas.load_shape, ["llama-3.1-8b", "llama-3.1-70b", "mixtral-8x7b"])
GIB = 2**30


@st.composite
def shapes(draw):
    layers = []
    for _ in range(draw(st.integers(1, 3))):
        kv_heads, ratio, experts = (draw(st.sampled_from(each)) for each in ([1, 2, 8], [1, 4], [1, 1, 8]))
        sizes = 256 * draw(st.integers(1, 16)), 256 * draw(st.integers(1, 32)), kv_heads * ratio, kv_heads, 64
        layers += [Layer(*sizes, experts, min(experts, 2), draw(st.sampled_from([None, 128])))] * draw(
            st.integers(1, 9)
        )
    return Shape(vocab=draw(st.sampled_from([256, 100_000])), d_model=layers[0].width, layers=tuple(layers))


def uniform(depth, width, d_ff):
    return Shape(vocab=32_000, d_model=width, layers=(Layer(width, d_ff, width // 128, 2),) * depth)


def latency(shape, hardware="h100", **serving):
    return nas.load_cost_model(hardware, **serving).latency(shape)


def margin(figure):
    return figure.high / figure.value - 1


@given(shapes(), st.integers(1, 64), st.integers(1, 5000))
@settings(max_examples=40)
def test_a_decoding_pass_has_the_shapes_own_flops_and_bytes(shape, batch, context):
    split = Split(shape, batch, 1, 1)
    operations = Pass(split, context, Precision(activation=0)).operations(split.stages[0])
    flops, size = (
        sum(count * getattr(each, name) for count, each in operations) for name in ("flops", "bytes")
    )
    assert flops == pytest.approx(batch * shape.flops_per_token(context))
    assert size == pytest.approx(
        shape.weight_bytes_read(batch) - 2 * shape.params.norms + shape.kv_bytes(context, batch)
    )


@given(shapes(), st.integers(1, 700), st.sampled_from([64, 8192]))
@settings(max_examples=25)
def test_a_prefill_has_the_flops_of_each_of_its_tokens(shape, context, chunk):
    split, head = Split(shape, 2, 1, 1), 2 * shape.vocab * shape.d_model
    operations = Pass(split, context, Precision(), chunk).operations(split.stages[0])
    expected = 2 * (head + sum(shape.flops_per_token(at) - head for at in range(1, context + 1)))
    assert sum(count * each.flops for count, each in operations) == pytest.approx(expected, rel=0.002)


@given(
    shapes(),
    st.sampled_from(sorted(name for name, device in known_hardware().items() if device.is_gpu)),
    st.integers(1, 64),
    st.sampled_from([1, 2, 3, 16]),
)
@settings(max_examples=60)
def test_figures_agree_with_each_other_and_with_physics(shape, hardware, batch, devices):
    model = nas.load_cost_model(hardware, runtime="compiled", batch=batch, devices=devices, price=3)
    found, device = model.predict(shape), model.hardware
    for figure in found.figures.values():
        assert 0 < figure.low < figure.value < figure.high
        assert not figure.parts or sum(figure.parts.values()) == pytest.approx(figure.value)
    seconds, size = found.latency.value / 1000, shape.weight_bytes_read(1) + shape.kv_bytes(1024, batch)
    assert (
        seconds
        > max(size / device.memory_bandwidth, batch * shape.flops_per_token(1024) / device.flops) / devices
    )
    assert found.throughput.value == pytest.approx(batch / seconds)
    assert found.cost.value == pytest.approx(3 * devices * seconds / 3600 / batch * 1e6)
    assert found.fits == (found.memory.value <= devices * device.memory) == (model.objection(shape) is None)
    longer = nas.load_cost_model(hardware, runtime="compiled", batch=batch, devices=devices, context=4096)
    assert (
        longer.latency(shape).value >= found.latency.value
        and longer.prefill(shape).value > found.prefill.value
    )


def test_small_matrices_make_a_deep_shape_slower_than_a_wide_one_of_equal_bytes():
    wide, deep = uniform(8, 4096, 8192), uniform(128, 1024, 1920)
    assert deep.weight_bytes_read() < wide.weight_bytes_read()
    times = [latency(shape, context=16).parts for shape in (wide, deep)]
    assert times[1]["feed_forward"] > 1.5 * times[0]["feed_forward"]  # the runtime's overheads come on top
    assert times[1]["runtime"] > times[0]["runtime"]


def test_quantisation_shortens_only_the_part_that_it_shrinks():
    plain, fp8, int4 = (
        latency(EIGHT_B, quant=quant, batch=8, context=8192) for quant in (None, "fp8", "int4")
    )
    assert plain.parts["feed_forward"] > 1.5 * fp8.parts["feed_forward"] > 2 * int4.parts["feed_forward"]
    assert [int4.parts[part] for part in ("cache", "unembedding")] == pytest.approx(
        [plain.parts[part] for part in ("cache", "unembedding")]
    )
    narrow = latency(EIGHT_B, kv_dtype="float8", batch=8, context=8192)
    assert 0.5 < narrow.parts["cache"] / plain.parts["cache"] < 0.65
    assert margin(int4) > margin(plain)


def test_only_a_device_with_fp8_arithmetic_prefills_faster_in_it():
    def gain(hardware):
        plain, fp8 = (
            nas.load_cost_model(hardware, quant=quant, context=4096).prefill(EIGHT_B)
            for quant in (None, "fp8")
        )
        return plain.value / fp8.value

    assert gain("a100-80gb") < 1.1 and gain("h100") > 1.15


def test_llama_cpp_is_slower_where_its_types_are_wider():
    small = nas.load_shape("smollm2-135m")  # its rows do not hold K-quants' blocks
    plain, fallen = (
        latency(small, "apple-m4", quant=quant).parts["feed_forward"] for quant in ("q4_0", "q4_k_m")
    )
    assert fallen > 1.05 * plain


def test_a_larger_batch_reads_more_of_the_experts():
    one, many = (latency(MIXTRAL, "h200", batch=batch).parts["experts"] for batch in (1, 32))
    assert 3 < many / one < 4.2  # 2 of 8, and then all


def test_tensor_parallelism_gains_less_than_its_devices_and_a_pipeline_gains_nothing_for_one_sequence():
    one, four, piped = (
        latency(SEVENTY_B, "b200", **how) for how in ({}, {"devices": 4}, {"devices": 4, "pipeline": 4})
    )
    assert one.value / 4 < four.value < one.value / 1.5 and four.parts["communication"] > 0
    assert piped.value == pytest.approx(one.value, rel=0.02)
    batched = [latency(SEVENTY_B, "b200", batch=batch, devices=4, pipeline=4).value for batch in (1, 4)]
    assert batched[1] < 1.3 * batched[0]  # four sequences keep four stages busy


def test_devices_shard_what_divides_and_pipeline_the_rest():
    assert [usual_stages(SEVENTY_B, devices) for devices in (1, 3, 4, 6, 16)] == [1, 3, 1, 3, 2]
    assert usual_stages(nas.load_shape("smollm2-135m"), 2) == 2  # it has 9 heads
    assert (
        nas.load_cost_model("l4", runtime="llama.cpp", devices=2).predict(EIGHT_B).conditions["tensor"] == 1
    )


def test_one_kv_head_is_repeated_on_every_device():
    shape = replace(EIGHT_B, layers=(replace(EIGHT_B.layers[0], kv_heads=1),) * 32)
    assert nas.load_cost_model("h100", devices=4).memory(shape).parts["cache"] == 4 * shape.kv_bytes(1024)


@pytest.mark.parametrize(
    ("shape", "batch", "needed"), [(EIGHT_B, 8, 1), (MIXTRAL, 16, 2), (SEVENTY_B, 16, 3)]
)
def test_the_devices_needed_and_the_largest_batch_are_the_limits_of_what_fits(shape, batch, needed):
    def predicted(batch, devices):
        return nas.load_cost_model("h100", context=8192, batch=batch, devices=devices).predict(shape)

    assert predicted(batch, 1).devices_needed == needed and predicted(batch, needed).fits
    assert needed == 1 or not predicted(batch, needed - 1).fits
    largest = predicted(batch, needed).largest_batch
    assert predicted(largest, needed).fits and not predicted(largest + 1, needed).fits


def test_intervals_follow_what_is_known(here):
    (here / "twin.toml").write_text('like = "h100"')
    timed, kernels, sheet, twin = (
        margin(latency(EIGHT_B, name)) for name in ("h100", "h200", "l4", "twin.toml")
    )
    assert timed < 0.7 * kernels and kernels < twin and timed < 0.7 * sheet
    assert latency(EIGHT_B, "twin.toml").value == pytest.approx(latency(EIGHT_B).value)
    assert margin(latency(EIGHT_B, runtime="llama.cpp")) > 2 * timed
    assert margin(latency(nas.load_shape("smollm2-135m"))) > 1.5 * timed  # mostly overheads


def test_training_takes_six_flops_a_parameter_and_token_at_a_usual_share_of_the_peak():
    found = nas.load_cost_model("a100-80gb", context=4096).predict(EIGHT_B, 10**12)
    ideal = 3 * EIGHT_B.flops_per_token(2048) * 1e12 / 312e12 / 3600
    assert 0.35 < ideal / found.training.value < 0.55
    on_a_board = nas.load_cost_model("rk3588").predict(EIGHT_B)
    assert on_a_board.training_conditions == {"hardware": "h100", "tokens": 20 * EIGHT_B.params.total}


def test_every_device_has_every_constant_in_its_usual_runtime():
    for hardware in known_hardware().values():
        assert Fitted.shipped().basis(hardware, hardware.runtime).constants.keys() == CONSTANTS.keys()
        assert latency(EIGHT_B, hardware.name).value > 0


def test_nas_hardware_says_which_devices_are_calibrated():
    listed = {entry["name"]: entry for entry in cli_json("hardware")["hardware"]}
    calibrated = {
        "a100-40gb",
        "a100-80gb",
        "h100",
        "h200",
        "gh200",
        "b200",
        "l40s",
        "mi300x",
        "rk3588",
        "rk3576",
    }
    assert {name for name in listed if listed[name]["status"] == "calibrated"} == calibrated
    assert {"l4", "rtx-4090", "apple-m4", "jetson-orin-nano"} <= listed.keys()
    assert listed["h100"]["margin"] < listed["h200"]["margin"] < listed["l4"]["margin"]
    assert "data sheet" in cli("hardware", "L4").stdout and "Argonne" in cli("hardware").stdout


def test_nas_shape_gives_every_figure():
    flags = ["--hardware", "h100", "--context", "8192", "--batch", "16"]
    fitting, large = (
        found["serving"]
        for found in cli_json("shape", "llama-3.1-8b", "mixtral-8x7b", *flags, "--price", "2.5")
    )
    for name in ("latency", "prefill", "throughput", "memory", "cost", "training"):
        assert fitting[name].keys() == {"value", "low", "high", "unit", "source"}
    assert 31 * GIB < fitting["memory"]["value"] < 35 * GIB  # 15 GiB of weights, and 16 of cache
    assert (fitting["fits"], large["fits"], large["devices_needed"]) == (True, False, 2)
    assert "cost" not in cli_json("shape", "gpt2", "--hardware", "h100")["serving"]
    assert "serving" not in cli_json("shape", "gpt2")
    assert "no, needs 2 devices" in cli("shape", "mixtral-8x7b", *flags).stdout
    assert "largest_batch" in cli("shape", "gpt2", *flags, "--format", "csv").stdout


def test_nas_shape_loads_no_torch(here):
    script = (
        "import sys; from nas.cli import app; "
        "app(['shape', 'gpt2', '--hardware', 'l4', '--runtime', 'eager'], "
        "standalone_mode=False); print(sorted({'torch', 'ray', 'optuna'} & sys.modules.keys()))"
    )
    assert run("-c", script, program=sys.executable).stdout.splitlines()[-1] == "[]"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--hardware", "a100"], "did you mean"),
        (["--hardware", "rk3588", "--devices", "4"], "only GPUs share a model"),
        (["--price", "2"], "--price needs --hardware"),
        (["--hardware", "h100", "--price", "$2"], "price: cannot read"),
        (["--hardware", "h100", "--price", "0"], "price: should be greater than 0"),
        (["--hardware", "h100", "--devices", "0"], "devices: should be greater than 0"),
        (["--hardware", "h100", "--devices", "4", "--pipeline", "3"], "cannot form 3 equal"),
        (["--hardware", "h100", "--tokens", "0"], "tokens must be from 1"),
        (["--hardware", "h100", "--quant", "q4_0"], "choose from fp8, int8, int4"),
        (["--hardware", "mi300x", "--runtime", "tensorrt-llm"], "does not run on mi300x"),
    ],
)
def test_bad_flags_are_named(flags, cause):
    result = cli("shape", "gpt2", *flags)
    assert result.exit_code == 2 and cause in result.stderr


def test_float32_has_no_tensor_cores():
    half, full = (
        nas.load_cost_model("h100", runtime="compiled", dtype=dtype).prefill(EIGHT_B)
        for dtype in ("bfloat16", "float32")
    )
    assert full.value > 5 * half.value and margin(full) > margin(half)


def test_the_new_parts_cost_what_they_read():
    def parts(layer, figure="latency", **serving):
        model = nas.load_cost_model("h100", batch=64, context=16384, **serving)
        return getattr(model, figure)(nas.Shape(vocab=1000, d_model=2048, layers=(layer,) * 8)).parts

    full, latent = nas.Layer(2048, 4096, 16), nas.Layer(2048, 4096, 16, kv_rank=448)
    assert parts(replace(full, window=2048))["cache"] == pytest.approx(parts(full)["cache"] / 8, rel=0.1)
    assert parts(latent)["cache"] == pytest.approx(parts(full)["cache"] / 8, rel=0.4)
    # KV heads are dealt to the devices, and a latent is copied to each.
    for layer, copies in ((full, 1), (latent, 4)):
        assert parts(layer, "memory", devices=4)["cache"] == copies * parts(layer, "memory")["cache"]
    routed = replace(full, d_ff=1024, experts=16, active_experts=2)
    shared = parts(replace(routed, shared_d_ff=4096))
    assert shared["feed_forward"] == pytest.approx(parts(full)["feed_forward"])
    assert shared["experts"] == pytest.approx(parts(routed)["experts"])


@pytest.mark.parametrize("name", ["qwen3-next-80b", "nemotron-3-nano-30b", "lfm2.5-350m"])
def test_a_hybrids_memory_has_its_state_and_its_step_reads_its_weights(name):
    shape, model = nas.load_shape(name), nas.load_cost_model("b200", batch=8, context=4096)
    assert model.memory(shape).parts["cache"] == pytest.approx(shape.kv_bytes(4096, 8) + shape.state_bytes(8))
    reading = 1000 * shape.weight_bytes_read(8) / model.hardware.memory_bandwidth
    assert reading < model.latency(shape).value < 3 * reading + 5
