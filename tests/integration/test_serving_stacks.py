"""Searches, timings and exports in llama.cpp and ONNX Runtime, from the commands."""

import json
import sys
from pathlib import Path

import llama_cpp
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from searching import InlinePool, cli, cli_json, toy_spec
from served import gguf_logits, onnx_logits, open_gguf
from shapes import uniform, varying

import nas
from nas.data.tokenizer import byte_tokenizer_json, train_bpe
from nas.engine.measure.checkpoints import load_proxy
from nas.runtimes import llama_cpp as llama_runtime
from nas.runtimes import onnxruntime as onnx_runtime
from nas.shape import Layer, Shape

QUICK = {name: {"seconds": 0.002} for name in ("latency", "prefill", "throughput")}
SHAPES = [uniform(1, 64, vocab=400), uniform(6, 64, vocab=400), varying(vocab=400)]
LLAMA = {"runtime": "llama.cpp", "quant": "q4_0", "context": 32, "device": "cpu"}
ONNX = {"runtime": "onnxruntime", "quant": "int4", "context": 32, "device": "cpu"}
TEXT = "".join(f"Line {number}: the cat sat on the mat.\n" for number in range(6000))


def spec(serving, objectives=("quality", "latency", "kv_cache"), **changes):
    space = {"kind": "list", "shapes": [shape.to_dict() for shape in SHAPES]}
    return toy_spec(objectives=objectives, space=space, serving=serving, objective=QUICK) | changes


def written(data):
    Path("spec.json").write_text(json.dumps(data))
    return "spec.json"


@pytest.fixture
def uninstall(monkeypatch):
    def run():
        for module in ("gguf", "llama_cpp", "onnx", "onnxruntime"):
            monkeypatch.setitem(sys.modules, module, None)
        llama_runtime._library.cache_clear()
        onnx_runtime.library.cache_clear()

    return run


@pytest.mark.parametrize(("serving", "format"), [(LLAMA, "gguf"), (ONNX, "onnx")])
def test_a_search_measures_the_file_that_it_exports(serving, format, inline, here):
    search = nas.search(spec(serving, track=["prefill", "throughput", "weight_memory"]), progress=False)
    shallow, deep, narrow = ({trial.shape: trial for trial in search.trials()}[shape] for shape in SHAPES)
    assert narrow.state == ("infeasible" if format == "gguf" else "complete")
    for name in ("latency", "prefill", "kv_cache", "weight_memory"):
        assert shallow.metrics[name].value < deep.metrics[name].value
    timing, runtime = deep.metrics["latency"], nas.load_runtime(serving["runtime"])
    assert timing.source == "measured" and timing.low < timing.value < timing.high
    assert (timing.conditions["quant"], timing.conditions["runtime_version"]) == (
        serving["quant"],
        runtime.version(),
    )

    done = cli_json(
        "export", "toy", "--trial", deep.id, "--as", format, "--to", "out", "--tokenizer", "bytes"
    )
    size = sum(path.stat().st_size for path in here.glob("out/model.*"))
    assert deep.metrics["weight_memory"].value == pytest.approx(size, rel=0.02)
    assert done["file"] == f"out/model.{format}" and serving["quant"] in done["notes"][1]


def test_evaluate_times_a_stored_search_in_another_runtime(inline):
    nas.search(spec(LLAMA | {"kv_dtype": "q8_0"}), progress=False)
    front = cli_json("evaluate", "toy", "--objective", "latency@ort", "--serving", "runtime=onnxruntime")
    conditions = nas.load("toy").pick().metrics["latency@ort"].conditions
    assert front["trials"] and (conditions["quant"], conditions["kv_dtype"]) == ("float", "float32")


@pytest.mark.parametrize("serving", [LLAMA, ONNX])
def test_a_laptop_times_for_a_cluster_that_has_no_runtime(serving, inline, uninstall):
    carried = toy_spec(
        objectives=["quality", "latency", "weight_memory"],
        budget={"params": "1M", "tolerance": "10%"},
        serving=serving | {"timings": "laptop.json"},
        objective=QUICK,
    )
    assert cli("time", written(carried), "--shapes", 4, "--to", "laptop.json").exit_code == 0
    uninstall()
    trials = nas.search(carried, progress=False).trials()
    assert len(trials) >= 4 and all(trial.shape.layers[0].d_ff % 32 == 0 for trial in trials)
    assert {trial.metrics["latency"].conditions["quant"] for trial in trials} == {serving["quant"]}
    other = carried | {
        "name": "other",
        "serving": carried["serving"] | {"quant": "q8_0" if serving is LLAMA else "int8"},
    }
    with pytest.raises(nas.BadInput, match=f"was timed with quant = {serving['quant']}"):
        nas.search(other, progress=False)


@pytest.mark.parametrize(
    ("runtime", "command"),
    [
        ("llama.cpp", 'pip install ".[llama-cpp]"'),
        ("onnxruntime", 'pip install ".[onnx]"'),
        ("vllm", "pip install vllm"),
    ],
)
def test_a_missing_runtime_is_refused_before_the_corpus_is_read(
    runtime, command, inline, uninstall, monkeypatch
):
    uninstall()
    monkeypatch.setenv("NAS_VLLM_PYTHON", sys.executable)
    done = cli("search", "--runtime", runtime, "--data", "missing.txt")
    assert done.exit_code == 2 and command in done.stderr and not inline.jobs
    listed = {entry["name"]: entry for entry in cli_json("runtimes")["runtimes"]}
    assert (
        listed["eager"]["installed"]
        and not listed[runtime]["installed"]
        and command in cli("runtimes").output
    )


@pytest.mark.parametrize(
    ("serving", "message"),
    [
        (LLAMA | {"quant": "q4_k"}, "unknown quantisation 'q4_k'; choose from f32, f16, bf16, q8_0, q6_k"),
        (ONNX | {"quant": "q4_0"}, "choose from float, int8, int4"),
        ({"quant": "int8"}, "runtime eager: unknown quantisation 'int8'; it has none"),
        ({"kv_dtype": "q8_0"}, "runtime eager: it has no kv_dtype q8_0"),
        (LLAMA | {"kv_dtype": "float8"}, "choose from float16, bfloat16, float32, q8_0, q4_0"),
        (LLAMA | {"batch": 257}, "at most 256 sequences"),
        (ONNX | {"gpu_layers": 2}, "remove gpu_layers"),
        (ONNX | {"kv_dtype": "float16"}, "its cache has the model's dtype"),
        (ONNX | {"dtype": "bfloat16"}, "it has no dtype bfloat16"),
        (ONNX | {"quant": ""}, "unknown quantisation ''"),
        ({"runtime": "/bin/sh"}, "unknown runtime"),
        ({"runtime": "vllm", "python": "/bin/sh"}, "unknown key"),
        pytest.param(
            LLAMA | {"gpu_layers": 2},
            "this build finds no GPU",
            marks=pytest.mark.skipif(llama_cpp.llama_supports_gpu_offload(), reason="it has a GPU"),
        ),
    ],
)
def test_settings_that_a_runtime_lacks_are_exit_2(serving, message, inline):
    done = cli("search", written(spec(serving)))
    assert done.exit_code == 2 and message in done.stderr and not inline.jobs


@pytest.mark.parametrize("serving", [LLAMA, ONNX])
def test_peak_memory_is_refused(serving, inline):
    with pytest.raises(nas.BadInput, match="cannot measure peak_memory"):
        nas.search(spec(serving, track=["peak_memory"]), progress=False)


def test_a_ladders_costs_are_unquantised_and_savings_use_the_runtimes_cache(inline):
    table = {
        "objectives": ["loss_gap", "kv_cache"],
        "budget": {"params": "1M", "tokens": "1B"},
        "space": {"head_dim": 32},
        "proxy": {"params": "30k", "tokens": 2048, "seeds": 1},
        "ladder": {"params": ["30k", "60k"], "tokens": [2048], "runners_up": 0},
        "run": {"trials": 2},
        "serving": LLAMA | {"kv_dtype": "q8_0", "context": 100},
    }
    search = nas.search(table, progress=False)
    baseline, other = sorted(search.trials(), key=lambda trial: not trial.baseline)
    step, full = baseline.metrics["kv_cache@step1"], baseline.metrics["kv_cache"]
    assert (step.conditions["kv_dtype"], full.conditions["kv_dtype"]) == ("float16", "q8_0")
    assert search.savings(other.id).full_size.costs["kv_cache"].reference_cost == full.value


FAULTY = """
import ctypes, time, nas
from nas.runtimes import llama_cpp

@nas.runtime
class Faulty(llama_cpp.LlamaCpp):
    def prepare(self, shape):
        model = super().prepare(shape)
        if shape.depth == 2:
            ctypes.string_at(0)
        if shape.depth == 3:
            time.sleep(600)
        return model
"""


def test_a_runtime_that_crashes_or_hangs_costs_only_that_measurement(here, monkeypatch):
    monkeypatch.setattr("nas.engine.time_shapes.PASSES", 1)
    (here / "faulty.py").write_text(FAULTY)
    (here / "baseline.json").write_text(json.dumps(uniform(1).to_dict()))
    shapes = [uniform(depth).to_dict() for depth in (1, 2, 3, 4)]
    faulty = spec(LLAMA | {"runtime": "faulty"}, ["latency"], plugins=["faulty.py"], baseline="baseline.json")
    faulty |= {
        "space": {"kind": "list", "shapes": shapes},
        "objective": {"latency": {"seconds": 0, "timeout": 4}},
    }
    lines = []
    assert nas.time_shapes(faulty, "timed.json", progress=lambda event: lines.append(event.line or "")) == 2
    assert "killed by SIGSEGV" in "".join(lines) and "timed out after 4 s" in "".join(lines)


def test_nas_shape_gives_the_runtimes_sizes(here):
    found = cli_json(
        "shape", "smollm2-135m", "--runtime", "llama.cpp", "--quant", "q4_k_m", "--context", 2048
    )
    # llama-quantize gives SmolLM2-135M-Instruct a file of 105,454,112 bytes.
    assert found["weight_bytes"] == pytest.approx(105_454_112, rel=0.001) and found["kv_bytes"] == 45 * 2**20
    assert found["conditions"]["quant"] == "q4_k_m" and "fall back" in found["notes"][0]["text"]
    assert "needs --runtime" in cli("shape", "gpt2", "--quant", "q4_0").stderr


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A search that has trained a dense proxy and one with experts, on a text that is easy to continue."""
    folder = tmp_path_factory.mktemp("trained")
    (folder / "text.txt").write_text(TEXT)
    layers = Layer(32, 64, 2, 1), Layer(32, 16, 2, experts=4, active_experts=2)
    shapes = [
        Shape(vocab=256, d_model=32, layers=(layer,) * 2, tied=layer.experts == 1).to_dict()
        for layer in layers
    ]
    table = {
        "name": "real",
        "objectives": ["loss", "kv_cache", "flops"],
        "space": {"kind": "list", "shapes": shapes},
    }
    table |= {
        "data": {"path": "text.txt"},
        "proxy": {"tokens": 60_000, "seeds": 1},
        "run": {"confirm": "all"},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        InlinePool(patch)
        return nas.search(table, db=folder / "nas.db", progress=False)


@pytest.mark.parametrize("number", [0, 1])
def test_a_trained_proxy_gives_the_same_logits_and_text_in_each_runtime(number, trained, here):
    trial = list(trained.trials())[number].id
    ours = load_proxy(trained._backend.weights("real", trial, here)).model.requires_grad_(False)
    tokens = list(b"Line 42: the cat sat on the mat.")
    wanted = ours(torch.tensor([tokens]))[0].numpy()
    gguf, onnx = (trained.export(name, trial, weights=True, format=name).file for name in ("gguf", "onnx"))
    assert np.ptp(wanted) > 5
    assert np.abs(gguf_logits(gguf, tokens, 10) - wanted).max() < 1e-3
    assert np.abs(onnx_logits(onnx, np.array([tokens]), 10)[0] - wanted).max() < 1e-3

    quantised = trained.export("small.gguf", trial, weights=True, format="gguf", quant="q8_0").file
    for path in (gguf, quantised):
        completion = open_gguf(path)("Line 42: the cat s", max_tokens=14, temperature=0)
        assert completion["choices"][0]["text"] == "at on the mat."


def test_an_export_takes_the_real_models_tokenizer(inline, trained, here):
    (here / "text.txt").write_text(TEXT)
    real = train_bpe(here / "text.txt", 300)
    real.add_special_tokens(["<|start|>", "<|stop|>"])
    (here / "real").mkdir()
    real.save("real/tokenizer.json")
    (here / "real/tokenizer_config.json").write_text('{"bos_token": "<|start|>", "eos_token": "<|stop|>"}')
    search, stop = nas.search(spec(LLAMA, ["params"]), progress=False), real.token_to_id("<|stop|>")
    trial = next(trial.id for trial in search.trials() if trial.shape == SHAPES[0])
    for format in ("hf", "gguf", "onnx"):
        search.export(format, trial, format=format, tokenizer="real")

    assert json.loads((here / "hf/config.json").read_text())["eos_token_id"] == stop
    assert json.loads((here / "onnx/genai_config.json").read_text())["model"]["eos_token_id"] == stop
    model = open_gguf("gguf/model.gguf")
    assert model.token_eos() == stop and model.tokenize(b"the cat sat") == real.encode("the cat sat").ids
    assert load_file("hf/model.safetensors")["lm_head.weight"].shape == (400, 64)

    with pytest.raises(nas.BadInput, match=r"room for 256.* search with model.vocab = 302"):
        trained.export("no", tokenizer="real")
    with pytest.raises(nas.BadInput, match="trained with another vocabulary"):
        trained.export("no", tokenizer="real", weights=True)
    (here / "same.json").write_text(byte_tokenizer_json())
    assert trained.export("yes", tokenizer="same.json", weights=True).tokenizer and not (here / "no").exists()
