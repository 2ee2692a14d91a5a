"""The GPU's way of training and serving, with real numbers, on a simulated GPU."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from corpora import counting
from gpus import cpu_as_gpu
from hypothesis import given, settings
from hypothesis import strategies as st
from shapes import random_shape, uniform, varying, with_random_parts
from torch._dynamo.backends.common import aot_autograd
from torch.utils.flop_counter import FlopCounterMode

from nas.doctor.checks import SHAPES
from nas.errors import BadInput, Infeasible
from nas.model import Decoder, cuda, grouped, kernels
from nas.model.serving import served_model, time_against
from nas.settings import Proxy, Serving
from nas.training import batches, costs, new_model, run, train, train_on, training_throughput
from nas.training.device import autocast
from nas.training.graphs import GraphTrainer, make_trainer
from nas.training.recipes import optimizers_for
from nas.training.trainer import Trainer

PROXY = Proxy(context=8, batch_tokens=80, mode="graph")
SMALL = uniform(depth=1, width=16, d_ff=32, vocab=16)


@pytest.fixture(autouse=True)
def short_ramp(monkeypatch):
    monkeypatch.setattr(batches, "RAMP", ((4, 4), (4, 2)))


@pytest.fixture
def h100(monkeypatch):
    with cpu_as_gpu(monkeypatch) as gpu:
        yield gpu


@pytest.fixture
def t4(monkeypatch):
    """It has graphs and no bfloat16, so results can be compared closely."""
    with cpu_as_gpu(monkeypatch, generation=7) as gpu:
        yield gpu


def batch(vocab, step, rows=7):
    tokens = torch.randint(vocab, (rows, 9), generator=torch.Generator().manual_seed(step))
    targets = tokens[:, 1:].clone()
    targets[: step % 3, :5] = -100
    return tokens[:, :-1], targets


def trainers(shape, recipe="muon", rows=None):
    proxy = replace(PROXY, recipe=recipe)
    models = [new_model(shape, proxy, 0) for _ in range(2)]
    return (
        make_trainer(models[0], optimizers_for(models[0], proxy), "graph", rows),
        Trainer(models[1], optimizers_for(models[1], proxy)),
    )


def assert_alike(graphed, eager, sizes):
    for step, rows in enumerate(sizes):
        arguments = *batch(eager.model.shape.vocab, step, rows), 0.5 / (1 + step % 4)
        torch.testing.assert_close(graphed.step(*arguments), eager.step(*arguments), rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("recipe", ["muon", "adamw"])
def test_replayed_steps_follow_new_batches_rates_and_sizes(t4, recipe):
    graphed, eager = trainers(varying(vocab=16), recipe, rows=2)
    assert_alike(graphed, eager, [2, 2, 2, 3, 4, 7, 8, 2])
    assert len(t4.captured) == 2 and t4.counts["replays"] == (1 + 2 + 2 + 4 + 4 + 1) + 6


def test_batches_of_changing_sizes_are_not_captured(t4):
    graphed, eager = trainers(SMALL)
    assert_alike(graphed, eager, [3, 4, 3, 5, 5, 4])
    assert not t4.captured
    assert_alike(graphed, eager, [4, 4, 4, 3])
    assert len(t4.captured) == 2 and t4.counts["replays"] == 4


@pytest.mark.parametrize("while_capturing", [False, True])
def test_running_out_of_memory_halves_the_micro_batch(t4, while_capturing):
    graphed, eager = trainers(SMALL)

    def limit(_, inputs):
        if len(inputs[0]) > 2 and (t4.capturing or not while_capturing):
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")

    graphed.model.norm.register_forward_pre_hook(limit)
    assert_alike(graphed, eager, [8] * 9)
    assert graphed.micro_batches == 4 and graphed.mode == "graph" and t4.counts["replays"]


def test_a_model_that_fits_only_without_a_graph_trains_without(t4):
    def limit(*_):
        if t4.capturing or always:
            raise torch.OutOfMemoryError

    (graphed, eager), always = trainers(SMALL), False
    graphed.model.norm.register_forward_pre_hook(limit)
    assert_alike(graphed, eager, [1] * 5)
    assert graphed.mode == "eager"
    always = True
    with pytest.raises(Infeasible, match="one sequence at a time"):
        train_on(graphed.model, lambda step: batch(16, step), 1, PROXY)


def test_a_failed_capture_keeps_its_own_message(t4, monkeypatch):
    class Invalidated:
        def __init__(self, *_):
            pass

        __enter__ = __init__

        def __exit__(self, *_):
            raise RuntimeError("operation failed due to a previous error during capture")

    def step():
        raise RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED")

    monkeypatch.setattr(torch.cuda, "graph", Invalidated)
    with pytest.raises(RuntimeError, match="CUDNN_STATUS_EXECUTION_FAILED"):
        cuda.capture(step)
    assert not cuda.for_graph()


@pytest.mark.parametrize(("first", "second"), [("graph", "eager"), ("eager", "graph"), ("graph", "graph")])
def test_a_run_goes_on_from_a_checkpoint_of_another_mode(t4, tmp_path, first, second):
    def loss(mode, tokens, **options):
        return train(SMALL, counting(), replace(PROXY, mode=mode), tokens, 0, **options)[1].loss

    steps = []
    loss(first, 1400, checkpoint=tmp_path / "state")
    resumed = loss(second, 2400, checkpoint=tmp_path / "state", stop=lambda _, done: steps.append(done))
    assert steps[0] == 12 and resumed == pytest.approx(loss("eager", 2400), abs=1e-3)


@pytest.mark.parametrize("seed", range(6))
def test_bfloat16_on_the_gpus_path_learns_what_float32_does(monkeypatch, seed):
    shape = (random_shape if seed < 3 else with_random_parts)(seed)

    def losses(mode):
        proxy = replace(PROXY, mode=mode)
        return train_on(new_model(shape, proxy, 0), lambda _: batch(shape.vocab, 1), 8, proxy).losses

    exact = losses("eager")
    with cpu_as_gpu(monkeypatch) as gpu:
        rounded = losses("auto")
    assert rounded != exact and rounded == pytest.approx(exact, abs=0.05) and exact[-1] < exact[0] - 0.2
    assert gpu.counts["replays"] == 12 and "math" not in gpu.kernels


def test_experts_train_eagerly_where_no_kernel_groups_them(monkeypatch):
    model = new_model(SHAPES["experts"], PROXY, 0)
    for generation, mode in ((8, "eager"), (9, "graph"), (12, "eager")):
        with cpu_as_gpu(monkeypatch, generation):
            assert make_trainer(model, optimizers_for(model, PROXY), "graph").mode == mode


def test_a_graph_is_refused_on_the_cpu():
    with pytest.raises(BadInput, match=r"proxy\.mode: a CUDA graph needs a GPU"):
        train(SMALL, counting(), PROXY, 100, 0)
    model = served_model(SMALL, Serving())
    with pytest.raises(BadInput, match="a CUDA graph needs a GPU"):
        time_against(model, model, Serving(runtime="graph"))


@pytest.mark.parametrize(
    ("generation", "batch", "warning"),
    [(9, 16, None), (7, 1, "float16"), (8, 1, "copies"), (8, 16, "without a CUDA graph")],
)
def test_a_timing_says_how_its_experts_ran(monkeypatch, generation, batch, warning):
    serving = Serving(dtype="bfloat16", kv_dtype="bfloat16", batch=batch, context=8, runtime="graph")
    dense, routed = (served_model(SHAPES[kind], serving) for kind in ("dense", "experts"))
    with cpu_as_gpu(monkeypatch, generation):
        for pair in ((dense, routed), (routed, dense)):
            warnings = time_against(*pair, serving, seconds=0).warnings
            assert [warning in text for text in warnings] == ([True] if warning else [])


@settings(max_examples=60)
@given(
    generation=st.sampled_from([7, 8, 9]),
    ratio=st.integers(1, 3),
    size=st.sampled_from([4, 6, 8, 20, 200]),
    queries=st.integers(2, 9),
    earlier=st.integers(0, 4),
    window=st.none() | st.integers(1, 12),
)
def test_every_attention_gets_a_fused_kernel_and_the_same_result(
    generation, ratio, size, queries, earlier, window
):
    torch.manual_seed(0)
    q, k, v = torch.randn(2, 2 * ratio, queries, size), *torch.randn(2, 2, 2, queries + earlier, size)
    wanted = kernels.attend(q, k, v, window)
    dtype = torch.bfloat16 if generation >= 8 else torch.float32
    with cpu_as_gpu(pytest.MonkeyPatch(), generation) as gpu:
        found = kernels.attend(*(part.to(dtype).requires_grad_() for part in (q, k, v)), window)
    torch.testing.assert_close(found.float(), wanted, rtol=0, atol=0.04 if generation >= 8 else 1e-5)
    assert gpu.kernels.total() == 1 and "math" not in gpu.kernels


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), [(8, 16), (5, 11)])
def test_the_grouped_product_has_the_gradients_of_separate_ones(monkeypatch, fused, outputs, inputs):
    """PyTorch's `grouped_mm` runs on the CPU too, with the kernel's checks of strides."""
    monkeypatch.setattr(grouped, "has_grouped_kernel", lambda *_: fused)
    torch.manual_seed(0)
    x, weight = (
        torch.randn(10, inputs, requires_grad=True),
        torch.randn(4, outputs, inputs, requires_grad=True),
    )
    ends, groups = torch.tensor([3, 3, 9, 10], dtype=torch.int32), [0] * 3 + [2] * 6 + [3]
    found, wanted = (
        grouped.aligned_linear(x, weight, ends, torch.float32),
        (weight[groups] @ x[..., None])[..., 0],
    )
    grad = torch.randn_like(wanted)
    torch.testing.assert_close(
        *([out, *torch.autograd.grad(out, [x, weight], grad)] for out in (found, wanted))
    )


@pytest.mark.parametrize(
    ("kind", "operator"), [("windowed", "_flash_attention_backward"), ("experts", "grouped_weight_gradient")]
)
def test_the_compiler_traces_a_gpus_kernels_whole_with_their_gradients(monkeypatch, kind, operator):
    """They cannot run here, so tracing ends when it has both passes."""

    def both_passes(graph, *_, **__):
        raise LookupError(graph.code)

    monkeypatch.setattr(cuda, "is_gpu", lambda _: True)
    monkeypatch.setattr(cuda, "generation", lambda _: 9)
    backend = aot_autograd(fw_compiler=both_passes, partition_fn=both_passes)
    hidden = torch.compile(Decoder(SHAPES[kind]).hidden, backend=backend, fullgraph=True)
    with pytest.raises(RuntimeError, match=f"(?s)LookupError.*{operator}"), torch.autocast("cpu"):
        hidden(torch.zeros(2, 16, dtype=torch.long))


def test_equal_time_and_throughput_time_the_step_that_runs(t4, monkeypatch):
    """Here a replayed step takes a tenth of an eager one's time, but does not depend on the depth."""
    now = [0.0]

    def step(trainer, inputs, targets, rate):
        now[0] += len(inputs) * (
            0.01 if isinstance(trainer, GraphTrainer) else 0.1 * trainer.model.shape.depth
        )
        return torch.ones(2)

    for kind in (Trainer, GraphTrainer):
        monkeypatch.setattr(kind, "step", step)
    monkeypatch.setattr(run, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    for mode, tokens, rate in (("graph", 4000, 800), ("eager", 12_000, 80)):
        proxy = replace(PROXY, equal="time", mode=mode)
        report = train(SMALL, counting(), proxy, 4000, 0, anchor=replace(SMALL, layers=SMALL.layers * 3))[1]
        assert (report.tokens, report.mode) == (pytest.approx(tokens, abs=120), mode)
        assert training_throughput(new_model(SMALL, proxy, 0), proxy) == pytest.approx(rate)


def test_long_runs_on_a_gpu_are_compiled_and_distinct_layers_raise_the_bar():
    gpu, plain = Proxy(device="cuda"), uniform(12, 768, 2048, 12)
    schedule = varying(range(640, 640 + 12 * 32, 32), 640)
    modes = [
        costs.step_mode(shape, gpu, tokens) for shape in (plain, schedule) for tokens in (1e6, 1e8, 1e10)
    ]
    assert modes == ["graph", "compiled", "compiled", "graph", "graph", "compiled"]
    assert costs.step_mode(plain, Proxy(), math.inf) == "eager"


@given(st.integers(5, 21), st.integers(5, 12), st.sampled_from([1e8, 1e10, 8e10]))
def test_one_compiled_micro_batch_serves_the_whole_ramp(batch_power, context_power, memory):
    proxy = Proxy(context=2**context_power, batch_tokens=2**batch_power, device="cuda")
    rows = costs.micro_batch_rows(shape := uniform(12, 768, 2048, 12), proxy, "compiled", memory)
    assert all(size % rows == 0 for _, size in batches.phases(proxy, 0))
    assert rows == 1 or costs.training_bytes(shape, proxy, rows) <= memory


@pytest.mark.parametrize("kind", ["dense", "latent", "experts"])
def test_the_estimate_of_memory_follows_what_autograd_keeps(h100, kind):
    shape, proxy = SHAPES[kind], Proxy(context=32, device="cuda")
    model = Decoder(shape)

    def kept(rows):
        saved = {}
        note = lambda tensor: saved.setdefault(tensor.untyped_storage().data_ptr(), tensor)  # noqa: E731
        with (
            torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
            autocast(torch.device("cpu")),
        ):
            model.hidden(torch.zeros(rows, 32, dtype=torch.long))
        return sum(tensor.untyped_storage().nbytes() for tensor in saved.values())

    estimate = costs.training_bytes(shape, proxy, 8) - costs.training_bytes(shape, proxy, 4)
    assert 0.8 < estimate / (kept(8) - kept(4)) < 1.5


@pytest.mark.parametrize("shape", [SHAPES["dense"], SHAPES["varying"], SHAPES["experts"]])
def test_muons_flops_are_counted(shape):
    muon = optimizers_for(model := new_model(shape, PROXY, 0), PROXY)[1]
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    with FlopCounterMode(display=False) as counter:
        muon.step()
    assert costs.muon_work(shape)[0] == counter.get_total_flops()
