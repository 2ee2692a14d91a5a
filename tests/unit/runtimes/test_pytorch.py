import gc
import itertools
import math
import subprocess
import sys
import weakref
from functools import partial

import pytest
import torch
from nas_objectives.kv_cache import kv_cache
from nas_objectives.latency import latency
from nas_objectives.prefill import prefill
from nas_objectives.throughput import throughput
from shapes import random_shape, uniform, varying
from torch.utils.flop_counter import FlopCounterMode

import nas
from nas import Layer, Serving, Shape
from nas.model import serving as serving_module
from nas.model.serving import DTYPES, served_cache, served_model, serving_step, time_against
from nas.timer import GROUPS

gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
EXPERTS = Shape(vocab=64, d_model=16, layers=(Layer(16, 8, 2, experts=4, active_experts=2),))


@pytest.mark.parametrize("kv_dtype", ["float32", "bfloat16", "float8"])
@pytest.mark.parametrize("seed", range(4))
def test_kv_cache_equals_the_bytes_allocated(here, seed, kv_dtype):
    serving = {"batch": 3, "context": 20, "kv_dtype": kv_dtype, "device": "cpu"}
    candidate = nas.testing.candidate(kv_cache, random_shape(seed), serving=serving)
    assert kv_cache(candidate) == served_cache(candidate.shape, candidate.serving).nbytes


@pytest.mark.parametrize(("phase", "tokens", "start"), [("decode", 1, 39), ("prefill", 40, 0)])
@pytest.mark.parametrize(("dtype", "kv_dtype"), [("float32", "float32"), ("bfloat16", "float8")])
def test_the_step_is_what_is_served(phase, tokens, start, dtype, kv_dtype):
    serving = Serving(batch=3, context=40, dtype=dtype, kv_dtype=kv_dtype, threads=2)
    model, seen = served_model(varying(), serving), set()

    def note(block, arguments):
        stream, _, cache, position = arguments
        seen.add((stream.shape[:2], stream.dtype, cache.tensors[0].dtype, position, torch.get_num_threads()))

    for block in model.blocks:
        block.register_forward_pre_hook(note)
    time_against(model, model, serving, phase, seconds=0)
    assert seen == {((3, tokens), DTYPES[dtype], DTYPES[kv_dtype], start, 2)}


def test_a_pytorch_model_is_not_timed_in_the_name_of_another_runtime():
    model = served_model(uniform(), Serving())
    with pytest.raises(nas.BadInput, match="eager, graph, compiled, not 'numpy'"):
        time_against(model, model, Serving(runtime="numpy"))


def test_sizes_load_no_torch():
    script = """
import sys
import nas
from nas_objectives.kv_cache import kv_cache
from nas_objectives.weight_memory import weight_memory

for objective in (kv_cache, weight_memory):
    candidate = nas.testing.candidate(objective, serving={"runtime": "compiled", "device": "cpu"})
    candidate.prepare()
    assert objective(candidate) > 0
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("objective", [latency, prefill, throughput])
def test_the_timed_objectives(here, objective):
    result = objective(nas.testing.candidate(objective, uniform(), options={"seconds": 0}))
    assert len(result.samples) == GROUPS and result.reference > 0
    assert min(result.samples) <= result.value <= max(result.samples)


def test_milliseconds_are_the_ratio_times_one_reference(inline):
    readings = itertools.cycle([1.0, 1.3, 0.8, 1.1])

    @nas.objective(unit="ms", noisy=True, serving=False)
    def drifting(candidate):
        speed = next(readings)
        return nas.Measurement(candidate.shape.depth * speed, reference=speed)

    shapes = [uniform(depth).to_dict() for depth in (2, 3, 5)]
    spec = {"objectives": [drifting, "params"], "space": {"kind": "list", "shapes": shapes}}
    search = nas.search(spec | {"objective": {"params": {"goal": "max"}}}, progress=False)
    assert [len(job.requests) for job in inline.jobs if job.alone] == [6]  # the front again, together
    front = search.front()
    assert len(front) == 3
    for trial in front:
        estimate = trial.metrics["drifting"]
        assert estimate.value == pytest.approx(trial.shape.depth * estimate.conditions["reference_value"])
        assert estimate.n == 3 and estimate.high > 1.1 * estimate.value and not trial.ties


@pytest.mark.parametrize(("phase", "batch"), [("decode", 1), ("decode", 13), ("prefill", 2)])
def test_a_compiled_step_does_the_flops_of_the_active_experts(monkeypatch, phase, batch):
    """The compiler's graph is counted, and tracing it whole shows that no size depends on the data."""
    shape = Shape(vocab=8, d_model=32, layers=(Layer(32, 256, 2, experts=24, active_experts=2),))
    model = served_model(shape, Serving())
    # The gathered experts multiply and add, with no matrix product.
    products = {torch.ops.aten.mul: lambda *_, out_shape: 2 * math.prod(out_shape)}
    counter = FlopCounterMode(display=False, custom_mapping=products)

    def counting(graph, _):
        def run(*inputs):
            with counter:
                return graph(*inputs)

        return run

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counting))
    torch.compiler.reset()
    with torch.no_grad():
        serving_step(model, Serving(batch=batch, context=16, runtime="compiled"), phase)()
    tokens = batch if phase == "decode" else batch * 16
    assert counter.get_total_flops() == pytest.approx(tokens * shape.flops_per_token(16), rel=0.05)


def test_compiled_timing_keeps_no_kv_cache(monkeypatch):
    caches, make = [], serving_module.served_cache
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))

    def noted(*arguments):
        cache = make(*arguments)
        caches.append(weakref.ref(cache.tensors()[0]))
        return cache

    monkeypatch.setattr(serving_module, "served_cache", noted)
    model = served_model(uniform(depth=1), Serving())
    gc.disable()
    try:
        time_against(model, model, Serving(context=8, runtime="compiled"), seconds=0)
        assert [cache() for cache in caches] == [None, None]
    finally:
        gc.enable()


def test_experts_that_need_the_host_are_kept_out_of_a_cuda_graph():
    experts = served_model(EXPERTS, Serving()).blocks[0].ff
    assert [experts.capturable(tokens) for tokens in (1, 2, 3)] == [True, True, False]


@gpu
@pytest.mark.parametrize("runtime", ["eager", "graph", "compiled"])
@pytest.mark.parametrize("phase", ["decode", "prefill"])
def test_timing_on_a_gpu(runtime, phase):
    serving = Serving(device="cuda", dtype="bfloat16", kv_dtype="bfloat16", context=128, runtime=runtime)
    models = [served_model(shape, serving) for shape in (varying(), EXPERTS)]
    assert time_against(*models, serving, phase).ms > 0
