"""The CUDA path. These tests skip without a GPU."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from corpora import counting
from shapes import random_shape, uniform, varying, with_random_parts

import nas
from nas.doctor.report import check_names
from nas.doctor.worker import figures_of
from nas.settings import Proxy
from nas.training import new_model, train
from nas.training.recipes import optimizers_for
from nas.training.trainer import Trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

GPU = Proxy(context=16, batch_tokens=256, device="cuda")


def stepper(shape, rows, context):
    model = new_model(shape, GPU, 0)
    trainer, tokens = (
        Trainer(model, optimizers_for(model, GPU)),
        torch.randint(shape.vocab, (rows, context + 1)),
    )
    return trainer, lambda: trainer.step(tokens[:, :-1], tokens[:, 1:], rate=0.1)


@pytest.mark.parametrize("recipe", ["muon", "adamw"])
@pytest.mark.parametrize("seed", range(9))
def test_the_gpu_learns_what_the_cpu_does(seed, recipe):
    shape, proxy = (random_shape if seed < 6 else with_random_parts)(seed), replace(GPU, recipe=recipe)
    model, report = train(shape, counting(shape.vocab, 190_000, 10_000), proxy, 12_000, seed)
    on_cpu = train(shape, counting(shape.vocab, 190_000, 10_000), replace(proxy, device="cpu"), 12_000, seed)[
        1
    ]
    assert report.loss == pytest.approx(on_cpu.loss, abs=0.05)
    assert model.unembedding.is_cuda
    assert model.unembedding.dtype == torch.float32
    assert report.precision == ("bfloat16" if torch.cuda.get_device_capability()[0] >= 8 else "float32")


@pytest.mark.parametrize("name", [name for name in check_names("cuda") if not name.startswith("speed")])
def test_the_doctors_checks_pass(name):
    assert figures_of(name, "cuda")


def test_a_step_does_not_wait_for_the_device():
    _, step = stepper(varying(), rows=16, context=16)
    first = step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert second[0] < first[0]


def test_a_compiled_run_goes_on_from_an_eager_checkpoint(tmp_path):
    run = partial(
        train, varying(vocab=16), counting(16, 190_000, 10_000), seed=0, checkpoint=tmp_path / "state"
    )
    run(replace(GPU, mode="eager"), 20_000)
    report = run(replace(GPU, mode="compiled"), 100_000)[1]
    assert report.mode == "compiled"
    assert report.loss == pytest.approx(math.log(2), abs=0.03)


def test_a_large_vocabulary_never_has_all_its_logits_at_once():
    _, step = stepper(uniform(vocab=2**17), rows=64, context=256)
    torch.cuda.reset_peak_memory_stats()
    step()
    assert torch.cuda.max_memory_allocated() < 64 * 256 * 2**17 * 2 / 2


def test_running_out_of_memory_splits_the_batch():
    trainer, step = stepper(uniform(depth=8, width=256, d_ff=1024, heads=4), rows=256, context=256)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.get_device_properties(0).total_memory)
    try:
        assert step().isfinite().all()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert trainer.micro_batches > 1


@pytest.mark.parametrize("needs", ["trained", "shape"])
def test_a_share_of_a_gpu_is_a_share_of_its_memory(here, needs):
    @nas.objective(needs=needs, expensive=True)
    def greedy(candidate):
        import torch

        size = torch.cuda.get_device_properties(0).total_memory * 3 // 4
        return torch.empty(size, dtype=torch.uint8, device="cuda").numel()

    with pytest.raises(AssertionError, match="out of memory"):
        nas.testing.check_objective(greedy, run={"gpus_per_trial": 0.5})
