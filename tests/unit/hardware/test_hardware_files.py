"""Users' hardware files, and `nas calibrate`, which writes one."""

import json
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from searching import SIMULATED_RUNTIME, cli, cli_json

import nas
from nas import Layer, Shape
from nas.spec.files import to_toml
from nas.spec.hardware import load_hardware

SHEET = 'memory = "96GB"\nmemory_bandwidth = "4TB/s"\nflops = "148T"\n'
# Its clock moves by a formula of its own, which is not the cost model's.
SIMULATED = f"""{SIMULATED_RUNTIME}
def seconds(shape, context, phase):
    if phase == "prefill":
        return context * (shape.flops_per_token(context // 2) - 2 * shape.vocab * shape.d_model) / 3e11
    weights, cache = shape.weight_bytes_read(1, "float32"), shape.kv_bytes(context, 1, "float32")
    return weights / 5e10 + cache / 2e10 + 2e-4 * shape.depth
"""


def loaded(text, name="card.toml"):
    Path(name).write_text(text)
    return load_hardware(name, Path())


def test_toml_and_json_give_the_same_device(here):
    card = loaded(SHEET)
    assert (card.name, card.memory, card.memory_bandwidth, card.flops) == ("card", 96e9, 4e12, 148e12)
    assert loaded(json.dumps(tomllib.loads(SHEET)), "card.json") == card
    assert loaded('memory = 96e9\nmemory_bandwidth = "4,000 GB/s"\nflops = "148 TFLOPS"') == card
    assert loaded(SHEET.replace("148T", "0.148 PFLOP/s")) == card
    assert cli_json("hardware", "card.toml")["hardware"][0]["status"] == "data sheet"


def test_like_gives_what_is_left_out_and_a_known_name_gives_nothing(here):
    card = loaded('like = "H100"\nmemory = "94GB"')
    assert (card.memory, card.flops, card.fp8) == (94e9, 989e12, True)
    assert nas.list_hardware([loaded(SHEET, "h100.toml") and "h100.toml"])[0]["timed"] == []


def test_half_the_bandwidth_doubles_a_large_models_time(here):
    times = []
    for rate in ("1TB/s", "500GB/s"):
        loaded(SHEET.replace("4TB/s", rate))
        times.append(nas.load_cost_model("card.toml").latency(nas.load_shape("llama-3.1-70b")).value)
    assert times[1] / times[0] == pytest.approx(2, rel=0.03)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('memory = "96GB"', "give memory_bandwidth and flops, or like"),
        (SHEET.replace('"96GB"', "96"), 'memory: no device has 96; write it with its unit, like "96GB"'),
        (SHEET.replace('"148T"', "148"), "flops: no device has 148"),
        (SHEET.replace("4TB/s", "4Tb/s"), "could mean bits"),
        (SHEET.replace("memory_bandwidth", "bandwith"), "unknown key"),
        (SHEET.replace('"96GB"', "96GB"), 'write memory = "96GB"'),
        (SHEET + 'like = "h10"', "did you mean 'h100'"),
        (SHEET + "[calibration]\nerror = 0.1", "calibration.device"),
        ("", "is empty"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(here, text, cause):
    with pytest.raises(nas.BadInput, match=r"card\.toml") as error:
        loaded(text)
    assert cause in str(error.value)


KEYS = st.text("abc_", min_size=1, max_size=3)
VALUES = (
    st.booleans()
    | st.integers(-(2**60), 2**60)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text()
)
LEAVES = (
    VALUES | st.lists(VALUES, max_size=3) | st.fixed_dictionaries({"choices": st.lists(VALUES, max_size=3)})
)


@given(
    st.dictionaries(
        KEYS, st.recursive(LEAVES, lambda inner: st.dictionaries(KEYS, inner), max_leaves=6), max_size=4
    )
)
def test_written_toml_reads_back(table):
    assert tomllib.loads(to_toml(table)) == table


@pytest.fixture
def simulated(here):
    (here / "simulated.py").write_text(SIMULATED)
    return ["calibrate", "--runtime", "simulated", "--plugin", "simulated.py"]


@pytest.mark.parametrize("name", ["device.toml", "device.json"])
def test_a_calibration_predicts_other_shapes(simulated, name):
    found = cli_json(*simulated, "--to", name)
    assert sum(row["phase"] == "decode" for row in found["timings"]) >= 12
    truth = {}
    exec(SIMULATED.replace("@nas.runtime", ""), truth)
    model = nas.load_cost_model(name, plugins=["simulated.py"])
    for depth, width, d_ff, kv_heads in [(5, 1024, 6144, 16), (18, 768, 2048, 4), (55, 384, 1536, 1)]:
        shape = Shape(vocab=49152, d_model=width, layers=(Layer(width, d_ff, width // 64, kv_heads),) * depth)
        assert model.latency(shape).value == pytest.approx(
            1000 * truth["seconds"](shape, 1024, "decode"), rel=0.05
        )
        assert model.prefill(shape).value == pytest.approx(
            1000 * truth["seconds"](shape, 1024, "prefill"), rel=0.25
        )
    assert nas.list_hardware([name])[0]["timed"] == ["simulated"]


def test_intervals_widen_away_from_what_was_timed(simulated):
    cli(*simulated, "--to", "device.toml")
    small = nas.load_shape("smollm2-135m")

    def margin(shape=small, **serving):
        figure = nas.load_cost_model("device.toml", plugins=["simulated.py"], **serving).latency(shape)
        return figure.high / figure.value

    others = [
        margin(batch=16),
        margin(threads=4),
        margin(runtime="llama.cpp"),
        margin(nas.load_shape("llama-3.1-8b")),
    ]
    assert min(others) > 1.2 * margin()


def test_a_calibration_replaces_only_an_earlier_one(simulated, here):
    assert [cli(*simulated, "--to", "device.toml").exit_code for _ in range(2)] == [0, 0]
    (here / "card.toml").write_text(SHEET)
    assert "left as it is" in cli(*simulated, "--to", "card.toml").stderr
    assert (here / "card.toml").read_text() == SHEET


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--runtime", "eager", "--to", "device.txt"], "must end in .toml or .json"),
        (["--runtime", "eager", "--to", "none/device.toml"], "in no folder"),
        (["--runtime", "sglang", "--to", "device.toml"], "only predicted"),
        (
            ["--runtime", "eager", "--to", "device.toml", "--baseline", "llama-3.1-405b"],
            "choose a smaller baseline",
        ),
    ],
)
def test_what_cannot_be_calibrated_is_refused_before_any_timing(here, flags, cause):
    result = cli("calibrate", *flags)
    assert result.exit_code == 2 and cause in result.stderr and not list(here.iterdir())


def test_llama_cpp_is_calibrated_for_real(here, monkeypatch):
    pytest.importorskip("llama_cpp")
    monkeypatch.setattr("nas.timer._BLOCK_ROUNDS", 2)
    tiny = Shape(vocab=512, d_model=128, tied=True, layers=(Layer(128, 384, 4, 2),) * 8)
    (here / "tiny.json").write_text(json.dumps(tiny.to_dict()))
    found = nas.calibrate(
        "llama.cpp", "cpu.toml", baseline="tiny.json", quant="q4_0", context=64, progress=False
    )
    assert (
        all(row["ms"] > 0 for row in found["timings"])
        and "llama-cpp-python" in found["calibration"]["version"]
    )
    served = cli_json("shape", "tiny.json", "--hardware", "cpu.toml", "--context", "64")["serving"]
    assert (served["conditions"]["quant"], served["conditions"]["calibrated"]) == ("q4_0", "models")
    model = nas.load_cost_model("cpu.toml", context=64)
    assert model.latency(replace(tiny, layers=tiny.layers * 4)).value > model.latency(tiny).value


def test_timings_that_other_load_disturbed_are_taken_again(simulated, here):
    quiet = cli_json(*simulated, "--to", "quiet.toml")
    busy = SIMULATED.replace("return type(", "self.count += 1\n        return type(").replace(
        "now = 0.0", "now, count = 0.0, 0"
    )
    slowed = "self.now += (1 + model.shape.depth / 30 * (3 < self.count < 11)) * "
    (here / "simulated.py").write_text(busy.replace("self.now += ", slowed))
    found = cli_json(*simulated, "--to", "busy.toml")
    assert found["calibration"]["drift"] > 0.2 > 0.001 > quiet["calibration"]["drift"]
    assert [row["ms"] for row in found["timings"][:13]] == pytest.approx(
        [row["ms"] for row in quiet["timings"][:13]]
    )
