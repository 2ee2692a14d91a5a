"""The CUDA branches on tensors that have a device, a type and a size, but no values. See test_fake_cuda.py.

An operator that mixes devices fails here as on a GPU, and so does a read of a value that the host lacks.
"""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from corpora import counting
from gpus import Recording, SimulatedGpu, aten
from shapes import random_shape, uniform, with_random_parts
from torch._subclasses import FakeTensor, FakeTensorMode

from nas.doctor import speeds
from nas.doctor.checks import SHAPES
from nas.engine.plan import speed
from nas.model import Decoder
from nas.model.serving import peak_bytes, served_model, serving_step, time_against
from nas.settings import Proxy, Serving
from nas.shape import Layer, Shape
from nas.training import batches, costs, new_model, train, train_on
from nas.training.loop import STEPS_BETWEEN_CHECKS
from nas.training.recipes import optimizers_for
from nas.training.run import trainer_for

PROXY = Proxy(context=16, batch_tokens=256, device="cuda")
SINKS = Shape(
    vocab=32,
    d_model=16,
    layers=(Layer(16, 8, 4, kv_heads=2, experts=4, active_experts=2, window=4),),
    qkv_bias=True,
    model_type="gpt_oss",
)
EVERY = SHAPES | {
    "sinks": SINKS,
    "random": random_shape(1),
    "gpt2": random_shape(5),
    "parts": with_random_parts(2),
}
every_shape = pytest.mark.parametrize("shape", EVERY.values(), ids=EVERY)


torch.library.register_fake("aten::_fused_adamw_.tensor_lr", lambda *_, **__: None)


class FakeGpu(SimulatedGpu):
    def attention(self, q, k, v, attn_mask=None, *, is_causal=False, scale=None, enable_gqa=False):
        """A CPU build knows no fused kernel for CUDA, but has the size functions of their operators."""
        assert q.dtype == k.dtype == v.dtype and enable_gqa == (q.size(1) != k.size(1))
        self.kernels[kernel := self.kernel(q, k, v, attn_mask)] += 1
        if kernel == "flash":
            return aten._scaled_dot_product_flash_attention(q, k, v, is_causal=is_causal, scale=scale)[0]
        if kernel == "efficient":
            bias = None if attn_mask is None else attn_mask.to(q.dtype).expand(*q.shape[:3], -1)
            return aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, is_causal=is_causal)[0]
        return self._attention(q, k, v, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa)


@pytest.fixture
def gpu(monkeypatch):
    gpu = FakeGpu(monkeypatch, computes=False)

    def values(tensor):
        gpu.read()
        return [[1.0] * tensor.size(-1)] * len(tensor) if tensor.ndim > 1 else [1.0] * len(tensor)

    def to_empty(module, device):
        for owner in module.modules():
            for name, weight in list(owner.named_parameters(recurse=False)):
                setattr(owner, name, torch.nn.Parameter(torch.empty(weight.shape, device=device)))
        return module

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: gpu.capturing)
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    monkeypatch.setattr(torch.nn.Module, "to_empty", to_empty)
    monkeypatch.setattr(FakeTensor, "tolist", values)
    monkeypatch.setattr(FakeTensor, "item", lambda _: gpu.read() or 1.0)
    monkeypatch.setattr(FakeTensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(torch.utils._foreach_utils, "_foreach_supported_types", [torch.Tensor, FakeTensor])
    monkeypatch.setattr(torch, "from_numpy", lambda array: torch.empty(array.shape, dtype=torch.int64))
    # On CUDA it is one kernel, as LayerNorm is everywhere.
    monkeypatch.setattr(F, "rms_norm", lambda x, size, weight, eps: F.layer_norm(x, size, weight, eps=eps))
    monkeypatch.setattr(batches, "RAMP", ((4, 4), (4, 2)))
    with FakeTensorMode(), torch.autograd.set_multithreading_enabled(False):
        yield gpu


def stepper(shape, mode, proxy=PROXY):
    model = new_model(shape, proxy, 0)
    trainer = trainer_for(model, optimizers_for(model, proxy), proxy, mode)
    tokens = torch.empty(batches.batch_rows(proxy), proxy.context + 1, dtype=torch.int64)
    return lambda: trainer.step(tokens[:, :-1], tokens[:, 1:], rate=0.1)


def kernels_of(gpu, step):
    with Recording(gpu) as recording:
        step()
    return recording.calls


@every_shape
def test_a_step_is_captured_whole_in_bfloat16_and_never_waits(gpu, shape):
    step = stepper(shape, "graph")
    first = kernels_of(gpu, step)
    products = [
        args for operator, args, *_ in first if "mm" in operator.__name__ or "grouped" in operator.__name__
    ]
    assert products and {args[0].dtype for args in products} == {torch.bfloat16}
    assert step().is_cuda and not gpu.captured
    step()
    assert len(gpu.captured) == 2 and "math" not in gpu.kernels
    assert len(kernels_of(gpu, step)) <= 16 and gpu.counts == {"replays": 4}


@pytest.mark.parametrize("recipe", ["muon", "adamw"])
@pytest.mark.parametrize("mode", ["auto", "eager"])
def test_a_run_waits_only_when_it_reads_its_losses(gpu, recipe, mode):
    steps = 2 * STEPS_BETWEEN_CHECKS if mode == "auto" else 4
    proxy = replace(PROXY, recipe=recipe, mode=mode)
    tokens = batches.rows_in(proxy, steps) * proxy.context
    model, report = train(uniform(depth=1, vocab=16), counting(validation=100), proxy, tokens, 0)
    assert (report.mode, report.precision) == ("graph" if mode == "auto" else "eager", "bfloat16")
    assert {(weight.device.type, weight.dtype, weight.grad) for weight in model.parameters()} == {
        ("cuda", torch.float32, None)
    }
    assert gpu.counts["reads"] == 2 + 1  # halfway, at the end, and for the held-out loss
    assert len(gpu.captured) == (2 * 3 if mode == "auto" else 0)  # also for both sizes of the ramp


def test_a_task_is_trained_through_graphs(gpu):
    batch = torch.empty(2, 3, 7, dtype=torch.int64).unbind()
    assert len(train_on(new_model(uniform(depth=1), PROXY, 0), lambda _: batch, 6, PROXY)) == 6
    assert gpu.counts == {"replays": 2 * 4, "reads": 2}


def test_the_plan_knows_about_how_many_kernels_a_step_has(gpu):
    shallow, deep = (uniform(depth, 64, 96, 4) for depth in (1, 3))
    for shape in (shallow, deep):
        step = stepper(shape, "graph")
        for _ in range(3):
            step()
    step = stepper(shallow, "graph", replace(PROXY, recipe="adamw"))
    for _ in range(3):
        step()
    one, muon, three, same_muon, _, adamw = gpu.captured
    assert (three - one) / 2 == pytest.approx(speed.LAYER_KERNELS, rel=0.15)
    assert (muon - adamw) / costs.muon_work(shallow)[1] == pytest.approx(speed.MUON_KERNELS, rel=0.15)
    assert same_muon == muon  # it stacks the layers


def test_the_model_that_the_aim_is_for_fits_its_micro_batches(gpu):
    shape = replace(speeds.TRAINED, layers=speeds.TRAINED.layers[:1])
    step = stepper(shape, "graph", speeds.TRAINING)
    for _ in range(3):
        step()
    assert gpu.counts == {"replays": 8 + 1}


@every_shape
@pytest.mark.parametrize("phase", ["decode", "prefill"])
def test_serving_replays_a_graph_of_fused_kernels(gpu, shape, phase):
    serving = Serving("cuda", "bfloat16", "bfloat16", context=16, runtime="graph")
    model = served_model(shape, serving)
    if (
        warnings := time_against(model, model, serving, phase, seconds=0).warnings
        if phase == "decode"
        else ()
    ):
        assert "sizes that divide by 8" in warnings[0]
        assert any(layer.experts > 1 and (layer.d_ff % 8 or layer.width % 8) for layer in shape.layers)
    if shape in (*SHAPES.values(), SINKS):
        step = serving_step(model, serving, phase)
        assert not kernels_of(gpu, step) and step().shape == (1,) and step().is_cuda and not warnings
        assert "math" not in gpu.kernels


def test_decoding_a_7b_shape_launches_few_kernels(gpu):
    serving = Serving("cuda", "bfloat16", "bfloat16", runtime="graph")
    serving_step(served_model(replace(speeds.SERVED, vocab=64), serving), serving, "decode")
    assert gpu.captured[0] / speeds.SERVED.depth < 17


def test_peak_memory_leaves_out_a_workspace_that_the_first_product_takes(gpu, monkeypatch):
    held, linear = {"now": 0, "peak": 0}, F.linear

    def product(*args):
        held["now"] = 2**25
        held["peak"] = max(held["peak"], held["now"] + 1000)
        return linear(*args)

    monkeypatch.setattr(F, "linear", product)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: held["now"])
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: held["peak"])
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: held.update(peak=held["now"]))
    with torch.device("cuda"):
        model = Decoder(uniform())
    assert peak_bytes(model, Serving("cuda", context=8)) == 4 * uniform().params.total + 1000
