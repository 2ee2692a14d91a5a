"""What a worker does around a measurement on a GPU, with the GPU declared and its calls noted."""

import os
from dataclasses import replace
from multiprocessing import Pipe
from pathlib import Path

import pytest
import torch
from shapes import uniform
from torch._dynamo.exc import BackendCompilerFailed

import nas
from nas.doctor import checks
from nas.engine.measure import gpu, preflight, run
from nas.engine.measure.sandbox import Sandbox
from nas.engine.plan.plan import make_plan
from nas.errors import is_out_of_memory
from nas.hardware import gpus, machine
from nas.model import cuda
from nas.plugins.metric import OUT_OF_MEMORY, Outcome
from nas.runtimes.pytorch import PyTorch

PLUGINS = """
import os
import nas

@nas.objective(expensive=True)
def task(candidate):
    if error := candidate.options.get("error"):
        raise RuntimeError(error)
    return int(os.environ.get("TORCHINDUCTOR_COMPILE_THREADS", 0))

@nas.objective(needs="model", runtime_method="time")
def against(candidate):
    return candidate.reference.shape.depth

@nas.objective(needs="model", runtime_method="time")
def alone(candidate):
    return candidate.model.shape.depth
"""
STICKY = "CUDA error: an illegal memory access was encountered"


@pytest.fixture(autouse=True)
def declared(here, monkeypatch):
    Path("mine.py").write_text(PLUGINS)
    monkeypatch.setattr(machine, "gpus", lambda: (machine.Device("NVIDIA H100 80GB HBM3", 85 * 10**9),))
    monkeypatch.setattr(torch.cuda, "_lazy_call", lambda _: None)
    gpu.references.clear()
    yield
    gpu.references.clear()


def request(name, shape=None, **spec):
    stated = nas.Spec(plugins=["mine.py"], **spec)
    plan = make_plan(stated, Path.cwd(), only=[name], reference=uniform())
    return plan.request(plan.objectives[name], shape or uniform(), 0)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        torch.AcceleratorError("CUDA error: out of memory\nSearch for `cudaErrorMemoryAllocation'"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        BackendCompilerFailed(print, torch.OutOfMemoryError("CUDA out of memory."), None),
        BackendCompilerFailed(print, RuntimeError("Triton Error [CUDA]: out of memory"), None),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        MemoryError(),
    ],
)
def test_every_form_of_running_out_of_memory_is_infeasible(error):
    assert run._failure(error) == OUT_OF_MEMORY


@pytest.mark.parametrize(
    "error", [RuntimeError(STICKY), ValueError("CUDA out of memory"), RuntimeError("out of memories")]
)
def test_other_errors_are_failures(error):
    assert not is_out_of_memory(error) and run._failure(error).error.endswith(str(error))


def test_a_compilers_error_names_its_cause():
    error = BackendCompilerFailed(print, RuntimeError("Failed to find C compiler"), None)
    assert run._failure(error).error.endswith("raised: RuntimeError: Failed to find C compiler")


@pytest.mark.parametrize("first", ["cuDNN error: CUDNN_STATUS_EXECUTION_FAILED", None])
def test_a_sticky_error_keeps_its_message_and_spoils_a_result(monkeypatch, first):
    def again():
        raise torch.AcceleratorError(STICKY)

    monkeypatch.setattr(run, "release_memory", again)
    ours, theirs = Pipe()
    requests = iter([request("task", objective={"task": {"error": first or ""}})])
    monkeypatch.setattr(theirs, "recv", lambda: next(requests), raising=False)
    with pytest.raises(StopIteration):
        run.serve(theirs)
    assert ours.recv() is None
    assert (outcome := ours.recv()).state == "failed" and outcome.error.endswith(first or STICKY)


@pytest.mark.parametrize(
    ("outcome", "restarts"),
    [(OUT_OF_MEMORY, True), (Outcome("failed", error="x"), True), (Outcome("infeasible", error="x"), False)],
)
def test_a_sandbox_starts_anew_after_an_error_on_a_gpu(monkeypatch, outcome, restarts):
    closed = []
    monkeypatch.setattr(Sandbox, "_send", lambda *_: outcome)
    monkeypatch.setattr(Sandbox, "close", lambda _: closed.append(1))
    Sandbox().measure(request("task"))
    assert bool(closed) == restarts


@pytest.mark.parametrize(("stated", "cores", "threads"), [(None, 1, 1), (None, 3, 3), ("5", 3, 5)])
def test_a_sandbox_compiles_on_its_own_cores(stated, cores, threads):
    env = {key: value for key, value in os.environ.items() if "TORCHINDUCTOR" not in key}
    sandbox = Sandbox(env | ({"TORCHINDUCTOR_COMPILE_THREADS": stated} if stated else {}), cores)
    try:
        assert sandbox.measure(request("task")).value == threads
    finally:
        sandbox.close()


@pytest.mark.parametrize(("name", "share"), [("task", 0.25), ("recall", 0.5), ("task", 1.0)])
def test_any_objective_is_kept_to_its_share_once_it_uses_cuda(monkeypatch, name, share):
    waiting, caps = [], []
    monkeypatch.setattr(torch.cuda, "_lazy_call", waiting.append)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", caps.append)
    run.LiveCandidate(request(name, run={"gpus_per_trial": share})).prepare()
    assert not caps
    waiting.pop()()
    assert caps == [share]


@pytest.mark.parametrize(("memory", "builds"), [(10**9, 1), (10**5, 2)])
def test_the_reference_is_built_once_unless_it_is_in_the_way(monkeypatch, memory, builds):
    built, prepare = [], PyTorch.prepare

    def on_the_cpu(_, shape):
        built.append(shape)
        return prepare(PyTorch(nas.Serving()), shape)

    monkeypatch.setattr(PyTorch, "prepare", on_the_cpu)
    monkeypatch.setattr(cuda, "usable_memory", lambda: memory)
    for depth in (3, 4, 5):
        assert run.measure(request("against", uniform(depth))).value == 2
    assert built.count(uniform()) == 1
    gpu.references.make_room_for(request("loss").objective)
    run.measure(request("against", uniform(3)))
    assert built.count(uniform()) == builds
    for name in ("alone", "against"):  # one that does not use it may need all the memory
        run.measure(request(name, uniform(3)))
    assert built.count(uniform()) == builds + 1


@pytest.fixture
def checked(monkeypatch, tmp_path):
    ran = []
    monkeypatch.setenv("NAS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(preflight, "_passed", set())
    monkeypatch.setattr(gpus, "find", lambda: gpus.Found(("a GPU",)))
    monkeypatch.setattr(gpus, "driver", lambda: "580.1")
    monkeypatch.setattr(checks.Check, "run", lambda check, device: ran.append(f"{check} {device}"))
    return ran


def test_each_kind_of_gpu_is_checked_once_for_each_kind_of_layer(checked, monkeypatch):
    windowed = replace(uniform(), layers=(replace(uniform().layers[0], window=4),))
    for shape in (uniform(), uniform(3), windowed):
        preflight.check_gpu(request("loss", shape))
        preflight._passed.clear()  # as in another worker
    assert checked == [f"train {kind} graph cuda" for kind in ("dense", "varying", "windowed")]
    checked.clear()
    for name, spec in (("task", {}), ("loss", {"run": {"gpus_per_trial": 0}}), ("kv_cache", {})):
        preflight.check_gpu(request(name, **spec))
    assert not checked
    preflight.check_gpu(request("latency"))
    preflight.check_gpu(request("loss", proxy={"mode": "eager"}))
    monkeypatch.setattr(gpus, "driver", lambda: "590.2")
    preflight.check_gpu(request("loss"))
    assert checked[::2] == ["serve dense graph cuda", "train dense eager cuda", "train dense graph cuda"]


def test_a_gpu_that_fails_its_check_stops_the_search_before_it_trains(checked, monkeypatch, inline):
    def wrong(*_):
        raise checks.Mismatch("a gradient is 40.0% off the CPU's")

    monkeypatch.setattr(checks.Check, "run", wrong)
    spec = {"objectives": ["loss", "kv_cache"], "space": {"kind": "list", "shapes": [uniform().to_dict()]}}
    for _ in range(2):  # a failure is not remembered as a check
        with pytest.raises(nas.NasError, match=r"(?s)H100.*train dense graph.*40.0%.*nas doctor.*proxy.mode"):
            nas.search(spec, progress=False)
