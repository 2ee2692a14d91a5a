"""The vLLM runtime. vLLM is no dependency, so only the last test runs it, if NAS_VLLM_PYTHON is set."""

import gc
import os
import sys

import psutil
import pytest
from shapes import uniform, varying

import nas
from nas.data.cache import cache_dir

REAL = os.environ.get("NAS_VLLM_PYTHON")


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Puts a shell script in the place of vLLM's Python."""

    def write(script):
        path = tmp_path / "python"
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        monkeypatch.setenv("NAS_VLLM_PYTHON", str(path))
        return nas.load_runtime("vllm", context=128)

    return write


@pytest.mark.parametrize(
    ("python", "message"),
    [
        ("", "not installed; run: .* pip install vllm"),
        (sys.executable, "has no vLLM"),
        ("/no/python", "cannot run"),
    ],
)
def test_a_missing_environment_is_explained(python, message, monkeypatch):
    monkeypatch.setenv("NAS_VLLM_PYTHON", python)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(nas.BadInput, match=message.replace(" pip", "pip")):
        nas.load_runtime("vllm").version()


def test_the_engines_own_times_count_and_its_process_and_folder_end_with_it(program):
    private = '[ "$VLLM_NO_USAGE_STATS $VLLM_HOST_IP" = "1 127.0.0.1" ] || exit 1'
    runtime = program(
        f"{private}; echo 0; while read phase; do [ $phase = decode ] && echo 0.02 || echo 3; done"
    )
    model = runtime.prepare(uniform(width=64))
    assert runtime.time(model, model, "decode", 0).ms == pytest.approx(20)
    assert runtime.time(model, model, "prefill", 0).ms == pytest.approx(3000)
    pid = model._process.pid
    del model
    gc.collect()
    assert not psutil.pid_exists(pid) and not list(cache_dir().glob("scratch/*"))


def test_an_engine_that_dies_gives_its_last_words(program):
    with pytest.raises(RuntimeError, match="vLLM ended with status 3: ValueError: no such kernel"):
        program("echo 'ValueError: no such kernel' >&2; exit 3").prepare(uniform(width=64))
    assert not list(cache_dir().glob("scratch/*"))
    runtime = program("echo 0; echo 'CUDA out of memory' >&2")
    with pytest.raises(MemoryError):
        runtime.step(runtime.prepare(uniform(width=64)), "decode")()


def test_objections_and_sizes():
    runtime, shape = nas.load_runtime("vllm"), uniform(width=64)
    assert "stock" in runtime.objection(varying()) and "head size" in runtime.objection(uniform())
    assert runtime.objection(shape) is None and runtime.weight_bytes(shape) == 2 * shape.params.total
    narrow = nas.load_runtime("vllm", device="cuda", quant="fp8", kv_dtype="float8")
    assert narrow.weight_bytes(shape) == 2 * shape.params.total - 2 * (4 * 64 * 64 + 3 * 64 * 64)
    assert narrow.cache_bytes(shape) == runtime.cache_bytes(shape) // 2


@pytest.mark.skipif(not REAL, reason="needs NAS_VLLM_PYTHON")
def test_a_real_engine_tells_decoding_from_prefill():
    runtime = nas.load_runtime("vllm", context=1024, batch=2, device=os.environ.get("NAS_VLLM_DEVICE", "cpu"))
    model = runtime.prepare(uniform(4, 256, 1024, 4))
    decode, prefill = (runtime.time(model, model, phase) for phase in ("decode", "prefill"))
    assert prefill.ms > 3 * decode.ms and decode.ratio == pytest.approx(1, rel=0.2)
