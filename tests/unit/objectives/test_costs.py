import json
import subprocess
import sys
from importlib.metadata import entry_points

import pytest
import torch
from nas_objectives.active_params import active_params
from nas_objectives.flops import flops
from nas_objectives.kv_io import kv_io
from nas_objectives.parallel_latency import parallel_latency
from nas_objectives.params import params
from nas_objectives.peak_memory import peak_memory
from nas_objectives.train_throughput import train_throughput
from nas_objectives.weight_memory import weight_memory
from shapes import random_shape, uniform, varying

from nas import BadInput, Infeasible, Layer, Shape
from nas.model import Decoder, KVCache
from nas.testing import candidate

BUILT_IN = [
    point for point in entry_points(group="nas.objectives") if point.module.startswith("nas_objectives")
]
EXPERTS = Shape(vocab=100, d_model=32, layers=(Layer(32, 64, 2, experts=8, active_experts=2),))


def measure(objective, shape, options=None, **serving):
    return objective(candidate(objective, shape, options=options, serving={"device": "cpu", **serving}))


def test_listing_and_checking_the_objectives_loads_no_torch():
    script = f"""
import importlib, sys
for module, name in {json.dumps([[point.module, point.attr] for point in BUILT_IN])}:
    objective = getattr(importlib.import_module(module), name)
    assert objective.name == name and objective.function.__doc__
    if objective.check and name != "command":
        objective.check(objective.options)
assert "torch" not in sys.modules
"""
    assert len(BUILT_IN) >= 14
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("seed", range(5))
def test_sizes_are_those_of_the_built_model(seed):
    shape = random_shape(seed)
    weights = list(Decoder(shape).bfloat16().parameters())
    assert measure(params, shape).value == sum(weight.numel() for weight in weights)
    assert measure(weight_memory, shape, dtype="bfloat16") == sum(weight.nbytes for weight in weights)
    one_sequence = KVCache(shape, 1, 20, torch.float16).nbytes
    assert measure(kv_io, shape, batch=4, context=20, kv_dtype="float16").value == one_sequence


def test_idle_experts_are_not_active():
    assert measure(params, EXPERTS).value - measure(active_params, EXPERTS) == 6 * 3 * 32 * 64


def test_flops_follow_the_serving_context():
    assert measure(flops, uniform(), context=110) - measure(flops, uniform(), context=10) == 2 * 4 * 100 * 32


def test_a_batch_shares_the_weights_and_visits_more_experts():
    def weights_a_step(batch):
        found = measure(kv_io, EXPERTS, batch=batch)
        return (found.metrics["with_weights"] - found.value) * batch / 4

    lookup = 100 * 32
    assert weights_a_step(1) == pytest.approx(EXPERTS.params.active - lookup)
    assert weights_a_step(1000) == pytest.approx(EXPERTS.params.total - lookup)


def test_on_one_device_a_step_is_its_bytes_over_the_bandwidth():
    shape = uniform(depth=4, width=512, d_ff=2048, heads=8)
    found = measure(parallel_latency, shape, {"tensor": 1, "memory_bandwidth": "1GB/s"})
    assert found.value == pytest.approx(measure(kv_io, shape).metrics["with_weights"] / 1e6, rel=1e-3)
    assert found.metrics["communication"] == found.metrics["bubble"] == 0


def test_slow_arithmetic_sets_the_time_instead():
    shape = uniform(depth=4, width=512, d_ff=2048, heads=8)
    found = measure(parallel_latency, shape, {"tensor": 4, "device_flops": "1G"}, batch=8)
    assert found.metrics["compute"] == pytest.approx(8 * shape.flops_per_token(64) / 4 / 1e6, rel=1e-3)


def test_each_layer_pays_two_ring_all_reduces():
    options = {"tensor": 4, "link_latency": "10us", "link_bandwidth": "32MB/s"}
    found = measure(parallel_latency, uniform(depth=5, heads=4), options)
    hop_ms = 0.01 + 32 * 4 / 4 / 32e3
    assert found.metrics["communication"] == pytest.approx(5 * 2 * 6 * hop_ms)


@pytest.mark.parametrize(("batch", "microbatches"), [(1, 1), (2, 2), (4, 4), (64, 4)])
def test_even_stages_have_the_textbook_bubble(batch, microbatches):
    shape = uniform(depth=8, width=1024, d_ff=4096, heads=8, vocab=2)
    options = {"tensor": 1, "pipeline": 4, "link_latency": 0, "link_bandwidth": "100TB/s"}
    found = measure(parallel_latency, shape, options, batch=batch)
    assert found.metrics["bubble"] / found.value == pytest.approx(3 / (microbatches + 3), rel=1e-3)
    assert sum(found.metrics.values()) == pytest.approx(found.value)


def test_a_stage_hands_on_the_carried_coordinates_too():
    options = {"tensor": 1, "pipeline": 3, "link_latency": 0}
    carried, padded = (measure(parallel_latency, varying(resize=how), options) for how in ("carry", "pad"))
    assert carried.metrics["communication"] == pytest.approx(3 * padded.metrics["communication"])


@pytest.mark.parametrize("seed", range(20))
def test_any_shape_can_be_split_and_never_beats_a_perfect_split(seed):
    one, three = (measure(parallel_latency, random_shape(seed), {"tensor": degree}) for degree in (1, 3))
    assert one.value / 3 <= three.metrics["compute"] <= one.value


def test_more_stages_than_layers_is_infeasible():
    with pytest.raises(Infeasible, match="2 layers cannot fill 3"):
        measure(parallel_latency, uniform(), {"pipeline": 3})


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("tensor", 0, "from 1 to 1,024"),
        ("tensor", True, "cannot read"),
        ("link_bandwidth", "400Gb/s", "could mean bits"),
        ("link_bandwidth", 400, "from 1 MiB"),
        ("link_latency", 5, "to 0.1 s"),
        ("link_latency", "5GB", "cannot be converted"),
    ],
)
def test_a_bad_link_is_refused(name, value, cause):
    with pytest.raises(BadInput, match=f"option {name}: .*{cause}"):
        parallel_latency.check({**parallel_latency.options, name: value})


@pytest.mark.parametrize("kv_dtype", ["float32", "float8"])
def test_peak_memory_sees_the_weights_the_cache_and_the_widest_activation(kv_dtype):
    shape = uniform(d_ff=1024)
    found = measure(peak_memory, shape, batch=2, context=128, kv_dtype=kv_dtype)
    assert found.value - found.metrics["activations"] == 4 * shape.params.total + shape.kv_bytes(
        128, 2, kv_dtype
    )
    # SwiGLU holds its two inputs, the gate's activation and their product at once.
    held = 4 * (2 * 128 * 1024) * 4
    assert held < found.metrics["activations"] < 1.2 * held


def test_activations_are_freed_layer_by_layer():
    shallow, deep = (measure(peak_memory, uniform(depth=depth), context=64) for depth in (2, 6))
    assert deep.metrics["activations"] == shallow.metrics["activations"] > 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_peak_memory_on_a_gpu():
    found = measure(peak_memory, uniform(d_ff=1024), batch=2, context=128, device="cuda")
    assert found.metrics["activations"] > 4 * (2 * 128 * 1024) * 4


def test_train_throughput_trains_the_target_and_not_its_proxy(monkeypatch):
    given = candidate(train_throughput, uniform(vocab=999), proxy={"context": 16, "batch_tokens": 64})
    assert train_throughput(given) > 0
    monkeypatch.setattr("nas.training.training_throughput", lambda model, _: model.shape)
    assert train_throughput(given) == uniform(vocab=999)
