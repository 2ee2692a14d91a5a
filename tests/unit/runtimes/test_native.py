"""llama.cpp and ONNX Runtime: what a step runs, and the sizes that are reported for it."""

import gc
import os
import re
import subprocess
import sys
from dataclasses import replace

import llama_cpp
import numpy as np
import pytest
import torch
from served import perturbed, relative_error
from shapes import random_shape, uniform, varying

import nas
from nas.data.cache import cache_dir
from nas.export import write_model
from nas.runtimes import llama_cpp as llama_runtime
from nas.runtimes.llama_cpp import Context, Model
from nas.shape import Layer, Shape, patterned

ROUTED = Shape(vocab=256, d_model=64, layers=(Layer(64, 96, 2, 1, experts=4, active_experts=2),) * 2)
TAPERED = Shape(vocab=256, d_model=64, layers=(Layer(64, 96, 2, 1), Layer(64, 160, 2)))
SETTINGS = [
    ("llama.cpp", {"quant": "q4_k_m", "kv_dtype": "q8_0"}),
    ("llama.cpp", {"quant": "q4_0", "kv_dtype": "q4_0", "batch": 3}),
    ("llama.cpp", {"quant": "q8_0", "threads": 2}),
    ("llama.cpp", {}),
    ("onnxruntime", {"quant": "int4", "batch": 3}),
    ("onnxruntime", {"quant": "int8", "threads": 2}),
    ("onnxruntime", {"dtype": "float16"}),
    ("onnxruntime", {}),
]


@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_steps_give_each_sequence_a_token_and_leave_no_file(name, settings):
    runtime = nas.load_runtime(name, context=40, **settings)
    for shape in (ROUTED, TAPERED, uniform(width=64, family="gpt2", positions=40)):
        model = runtime.prepare(shape)
        assert not list(cache_dir().glob("scratch/*"))
        for phase in ("decode", "prefill"):
            step = runtime.step(model, phase)
            tokens = np.array([step().ravel() for _ in range(8)])
            # Logits that overflowed would give token 0 every time.
            assert tokens.shape == (8, runtime.serving.batch) and len(np.unique(tokens)) > 2


@pytest.mark.parametrize("name", ["llama.cpp", "onnxruntime"])
def test_decoding_attends_to_the_whole_cache_and_grows_with_depth(name):
    def decode(context, depth):
        runtime = nas.load_runtime(name, context=context)
        return runtime.time(*(runtime.prepare(uniform(count, 64)) for count in (depth, 1)), "decode", 0.005)

    short, long = decode(16, 1), decode(8192, 4)
    assert long.reference > 2 * short.reference and long.ratio > 2


@pytest.mark.parametrize("seed", range(6))
def test_onnx_runtime_takes_every_shape(seed):
    runtime, shape = nas.load_runtime("onnxruntime", quant="int4", context=20), random_shape(seed)
    model = runtime.prepare(shape)
    assert runtime.objection(shape) is None and runtime.time(model, model, "prefill", 0).ms > 0
    ports = model.session.get_inputs()[2:]
    assert runtime.cache_bytes(shape) == sum(4 * 20 * port.shape[1] * port.shape[3] for port in ports)


def test_llama_cpps_batches_and_chunks_give_the_models_logits(tmp_path):
    """Three sequences of 700 tokens take two calls, and the last position is then decoded again."""
    ours, runtime = perturbed(TAPERED), nas.load_runtime("llama.cpp", quant="f32", batch=3, context=700)
    path = write_model(TAPERED, tmp_path, context=700, weights=ours.state_dict(), format="gguf").file
    context, tokens = Context(Model(TAPERED, path, 0), runtime), torch.randint(256, (3, 700))
    assert relative_error(context.logits(tokens.numpy(), 0), ours(tokens)[:, -1]) < 0.01
    tokens[:, -1] = 5
    assert relative_error(context.logits(tokens[:, -1:].numpy(), 699), ours(tokens)[:, -1]) < 0.01


@pytest.mark.parametrize("kv_dtype", ["float32", "float16", "bfloat16", "q8_0", "q4_0"])
def test_llama_cpps_cache_is_full_and_of_the_size_that_it_logs(kv_dtype):
    runtime = nas.load_runtime("llama.cpp", kv_dtype=kv_dtype, batch=3, context=3000)
    model, lines = runtime.prepare(TAPERED), []
    log = llama_cpp.llama_log_callback(lambda level, text, _: lines.append(text.decode()))
    llama_cpp.llama_log_set(log, None)
    try:
        context = Context.filled(model, runtime, 2999)
    finally:
        llama_cpp.llama_log_set(llama_cpp.nas_log, None)
    logged = float(re.findall(r"KV buffer size = +([\d.]+) MiB", "".join(lines))[-1])
    assert runtime.cache_bytes(TAPERED) / 2**20 == pytest.approx(logged, abs=0.006)
    memory = llama_cpp.llama_get_memory(context._handle)
    for sequence in range(3):
        assert llama_cpp.llama_memory_seq_pos_min(memory, sequence) == 0
        assert llama_cpp.llama_memory_seq_pos_max(memory, sequence) == 2998


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")  # noqa: PTH110
@pytest.mark.parametrize("name", ["llama.cpp", "onnxruntime"])
def test_a_dropped_model_frees_its_deleted_file(name):
    def mapped():
        gc.collect()
        with open("/proc/self/maps") as maps:  # noqa: PTH123
            return sum("/scratch/" in line for line in maps)

    before, runtime = mapped(), nas.load_runtime(name, context=16)
    step = runtime.step(runtime.prepare(uniform(vocab=50_000)), "decode")
    step()
    assert mapped() > before
    del step
    assert mapped() == before


def test_a_build_without_the_processors_vector_instructions_is_warned_of(monkeypatch):
    runtime = nas.load_runtime("llama.cpp")
    monkeypatch.setattr("nas.hardware.machine.cpu_flags", lambda: ["sse2", "avx2"])
    monkeypatch.setattr(llama_runtime, "_build", lambda: ["CPU", "AVX2"])
    assert not runtime.warnings and runtime.version().endswith("(CPU AVX2)")
    monkeypatch.setattr(llama_runtime, "_build", lambda: ["CPU", "SSE3"])
    assert re.search("built without AVX2, .* pip install", runtime.warnings[0])


def test_the_build_is_read_from_the_library():
    assert (
        "CPU" in llama_runtime._build() and llama_cpp.__version__ in nas.load_runtime("llama.cpp").version()
    )


def test_notes_say_what_a_width_wastes():
    def notes(name, shape, **settings):
        return " ".join(nas.load_runtime(name, **settings).notes(shape))

    smollm = nas.load_shape("smollm2-135m")
    assert re.search("576 .* 256, so 80% .* 16.2 MiB", notes("llama.cpp", smollm, quant="q4_k_m"))
    assert "(Q8_0)" in notes("llama.cpp", smollm, quant="q4_0")
    assert not notes("llama.cpp", smollm, quant="q8_0") + notes("onnxruntime", smollm, quant="int4")
    assert not notes("llama.cpp", nas.load_shape("llama-3.1-8b"), quant="q4_k_m")
    assert "rounded up to 1,024" in notes("llama.cpp", smollm, context=1000)
    assert re.search(
        "adds 60% .* Rows of 40 ", notes("onnxruntime", uniform(width=40, heads=2), quant="int8")
    )


def test_a_quantised_cache_needs_whole_blocks_in_a_head():
    runtime = nas.load_runtime("llama.cpp", kv_dtype="Q8_0")
    assert "divides by 32" in runtime.objection(uniform()) and runtime.objection(TAPERED) is None


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ("f16", "float16", "float16")),
        ({"quant": "F16"}, ("f16", "float16", "float16")),
        ({"dtype": "float32"}, ("f32", "float32", "float16")),
        ({"quant": "bf16"}, ("bf16", "bfloat16", "float16")),
        ({"quant": "q4_0", "kv_dtype": "q8_0"}, ("q4_0", "float16", "q8_0")),
    ],
)
def test_llama_cpps_defaults(given, expected):
    serving = nas.load_runtime("llama.cpp", **given).serving
    assert (serving.quant, serving.dtype, serving.kv_dtype) == expected


def test_sizes_need_no_library_and_timings_no_pytorch_and_no_telemetry(tmp_path):
    script = """
import os, sys, nas
shape = nas.shape.Sizing(depth=2, width=64, vocab=256).shape()
runtimes = [nas.load_runtime(name, context=16) for name in ("llama.cpp", "onnxruntime")]
for runtime in runtimes:
    runtime.explain(shape)
assert not {"gguf", "llama_cpp", "onnx", "onnxruntime"} & sys.modules.keys()

class Guard:
    def find_spec(self, name, *_):
        assert name != "onnxruntime" or os.environ.get("ORT_DISABLE_TELEMETRY") == "1"

sys.meta_path.insert(0, Guard())
for runtime in runtimes:
    runtime.step(runtime.prepare(shape), "decode")()
assert "torch" not in sys.modules
"""
    environment = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_explain_refuses_what_the_runtime_cannot_run():
    with pytest.raises(nas.BadInput, match=r"llama.cpp cannot run this shape: .* varying widths"):
        nas.load_runtime("llama.cpp").explain(varying())
    windowed = replace(uniform(), layers=(Layer(32, 64, 2, window=8),))
    assert nas.load_runtime("onnxruntime", context=80).explain(windowed).kv_bytes == 80 * 64 * 4


@pytest.mark.parametrize("name", ["llama.cpp", "onnxruntime"])
def test_too_few_learned_positions_are_refused_before_they_are_read(name):
    with pytest.raises(nas.BadInput, match="learned 24 positions, and the context is 25"):
        nas.load_runtime(name, context=25).prepare(uniform(family="gpt2", positions=24))


def test_a_context_in_a_reference_cycle_is_freed_before_its_model(monkeypatch):
    gc.collect()
    freed = []
    for name in ("llama_free", "llama_model_free"):
        free = getattr(llama_cpp, name)
        monkeypatch.setattr(
            llama_cpp, name, lambda handle, free=free, name=name: (freed.append(name), free(handle))
        )
    runtime = nas.load_runtime("llama.cpp", context=16)
    cycle = [runtime.step(runtime.prepare(uniform()), "prefill")]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert freed == ["llama_free", "llama_model_free"]


@pytest.mark.parametrize(
    "layers",
    [
        patterned([nas.Layer(64, 64, 4, 2)] * 4, window=100, global_share=0.25),
        (nas.Layer(64, 64, 4, 2, window=300),) * 2,
        (nas.Layer(64, 64, 4, kv_rank=48, rope_dim=16),) * 2,
    ],
    ids=["local and global", "local", "latent"],
)
def test_llama_cpp_allocates_the_counted_cache_and_steps_with_it_full(layers):
    runtime = nas.load_runtime("llama.cpp", context=1500, batch=2)
    shape, library, log = nas.Shape(vocab=64, d_model=64, layers=layers), llama_runtime._library(), []
    model = runtime.prepare(shape)
    listener = library.llama_log_callback(lambda level, text, _: log.append(text.decode()))
    library.llama_log_set(listener, None)
    try:
        Context(model, runtime)
    finally:
        library.llama_log_set(library.nas_log, None)
    allocated = sum(map(float, re.findall(r"KV buffer size = +([\d.]+) MiB", "".join(log))))
    assert runtime.cache_bytes(shape) / 2**20 == pytest.approx(allocated, abs=0.011)
    for phase in ("decode", "prefill"):
        step = runtime.step(model, phase)
        assert step().shape == step().shape == (2,)
