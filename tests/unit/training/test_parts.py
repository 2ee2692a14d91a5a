"""The parts of a run, each against a plain way of doing the same."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from shapes import random_shape, uniform
from torch.overrides import TorchFunctionMode

from nas.errors import Infeasible
from nas.model import Decoder
from nas.model.norm import EPSILON, Norm
from nas.settings import Proxy
from nas.shape import Layer, Shape
from nas.training import new_model, train_on
from nas.training.batches import TrainingWindows, batch_rows, rows_in, validation_windows
from nas.training.recipes import (
    MAX_GRAD_NORM,
    MOMENTUM,
    ROW_MEMORY,
    WEIGHT_DECAY,
    Muon,
    optimizers_for,
    orthogonalise,
    schedule,
    steady_steps,
)
from nas.training.report import History
from nas.training.run import steps_for
from nas.training.trainer import BALANCE_WEIGHT, Trainer

PROXY = Proxy(context=8, batch_tokens=64)


def batch(vocab, step=0):
    tokens = torch.randint(vocab, (8, 9), generator=torch.Generator().manual_seed(step))
    targets = tokens[:, 1:].clone()
    targets[:3, :5] = -100
    return tokens[:, :-1], targets


def gradient_descent(shape):
    torch.manual_seed(0)
    model = Decoder(shape)
    return model, Trainer(model, [torch.optim.SGD(model.parameters(), lr=1)])


def limit_memory(model, rows):
    def check(_, inputs):
        if len(inputs[0]) > rows:
            raise torch.OutOfMemoryError

    model.norm.register_forward_pre_hook(check)


@pytest.mark.parametrize("seed", range(12))
def test_a_step_with_chunked_logits_follows_the_plain_gradient(seed, monkeypatch):
    shape = random_shape(seed)
    monkeypatch.setattr("nas.training.trainer.CHUNK_LOGITS", 7 * shape.vocab)
    (model, trainer), (plain, _) = gradient_descent(shape), gradient_descent(shape)
    inputs, targets = batch(shape.vocab)
    expected = F.cross_entropy(plain(inputs).mT, targets)
    (expected + BALANCE_WEIGHT * (plain.take_imbalance() or 0)).backward()
    norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), MAX_GRAD_NORM)
    torch.testing.assert_close(trainer.step(inputs, targets, rate=0.5), torch.stack([expected, norm]))
    torch.testing.assert_close(list(model.parameters()), [w - 0.5 * w.grad for w in plain.parameters()])


def test_a_batch_that_does_not_fit_is_taken_in_pieces_to_the_same_effect():
    (model, trainer), (whole, roomy) = gradient_descent(uniform()), gradient_descent(uniform())
    limit_memory(model, rows=3)
    torch.testing.assert_close(trainer.step(*batch(256), rate=1), roomy.step(*batch(256), rate=1))
    torch.testing.assert_close(model.state_dict(), whole.state_dict())
    inputs = batch(256)[0]
    assert trainer.evaluate(inputs, inputs, 8) == pytest.approx(roomy.evaluate(inputs, inputs, 8))


def test_a_sequence_that_does_not_fit_is_infeasible():
    model = new_model(uniform(), PROXY, 0)
    limit_memory(model, rows=0)
    with pytest.raises(Infeasible, match="one sequence at a time"):
        train_on(model, lambda step: batch(256), 1, PROXY)


def test_a_step_reads_no_value_on_the_host():
    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            called.add(function.__name__)
            return function(*arguments, **keywords or {})

    model, called = new_model(uniform(), PROXY, 0), set()
    with Watch():
        Trainer(model, optimizers_for(model, PROXY)).step(*batch(256), rate=1)
    assert "baddbmm" in called
    assert not called & {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__float__", "__int__"}


@pytest.mark.parametrize("seed", range(4))
def test_bfloat16_products_follow_float32_ones(seed, monkeypatch):
    def losses():
        model = new_model(shape, PROXY, 0)
        return train_on(model, lambda step: batch(shape.vocab), 6, PROXY).losses

    shape = random_shape(seed)
    exact = losses()
    for module in ("device", "recipes", "trainer"):
        monkeypatch.setattr(f"nas.training.{module}.product_dtype", lambda device: torch.bfloat16)
    rounded = losses()
    assert rounded != exact
    assert rounded == pytest.approx(exact, abs=0.05)


@pytest.mark.parametrize("kept", [12, 5])
def test_the_norm_has_the_gradient_of_rms_norm(kept):
    torch.manual_seed(0)
    norm, x = Norm(12, kept, centred=False).double(), (torch.randn(2, 3, 20).double() + 1).requires_grad_()
    torch.nn.init.normal_(norm.weight)
    ours, plain = norm(x[..., :12]), F.rms_norm(x[..., :12], (12,), eps=EPSILON)[..., :kept] * norm.weight
    grad = torch.randn_like(plain)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(out, [x, norm.weight], grad) for out in (ours, plain)))


@pytest.mark.parametrize("size", [(8, 24), (24, 8), (1, 5)])
def test_orthogonalising_keeps_directions_and_evens_out_their_sizes(size):
    stack = torch.randn(3, *size, generator=torch.Generator().manual_seed(0))
    stack *= torch.tensor([1e-6, 1, 1e6])[:, None, None]
    left, _, right = torch.linalg.svd(stack, full_matrices=False)
    inner = left.mT @ orthogonalise(stack) @ right.mT
    sizes = inner.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(inner, sizes.diag_embed(), rtol=0, atol=1e-4)
    assert 0.65 < sizes.min() <= sizes.max() < 1.25
    assert not orthogonalise(torch.zeros(1, *size)).any()


def test_stacked_muon_steps_each_matrix_as_it_would_alone():
    torch.manual_seed(0)
    weights = [
        (torch.randn(size), rows)
        for size, rows in [((16, 8), [8, 4, 4]), ((8, 8), [8]), ((2, 24, 8), [12, 12])]
    ]

    def matrices(tensors):
        pairs = zip(tensors, weights, strict=True)
        parts = (part for tensor, (_, rows) in pairs for part in tensor.split(rows, -2))
        return [matrix for part in parts for matrix in (part if part.ndim == 3 else [part])]

    plain = [[each.clone(), 0, 0] for each in matrices(weight for weight, _ in weights)]
    optimizer = Muon(weights, 0.1)
    for _ in range(3):
        for weight, _ in weights:
            weight.grad = torch.randn_like(weight) * torch.rand(weight.size(-2), 1)
        optimizer.step()
        for state, gradient in zip(plain, matrices(weight.grad for weight, _ in weights), strict=True):
            matrix, velocity, squares = state
            velocity = MOMENTUM * velocity + (1 - MOMENTUM) * gradient
            update = orthogonalise((MOMENTUM * velocity + (1 - MOMENTUM) * gradient)[None])[0]
            squares = ROW_MEMORY * squares + (1 - ROW_MEMORY) * update.square().mean(1, keepdim=True)
            even = update / squares.sqrt()
            even *= update.norm() / even.norm() * max(1, len(matrix) / 8) ** 0.5
            state[:] = matrix * (1 - 0.1 * WEIGHT_DECAY) - 0.1 * even, velocity, squares
    torch.testing.assert_close(matrices(weight for weight, _ in weights), [matrix for matrix, *_ in plain])


@pytest.mark.parametrize("recipe", ["muon", "adamw"])
@pytest.mark.parametrize("tied", [False, True])
def test_early_steps_move_the_logits_alike_at_any_width(recipe, tied):
    def change(width):
        proxy, inputs = replace(PROXY, recipe=recipe), batch(64)[0]
        model = new_model(uniform(2, width, 2 * width, width // 16, vocab=64, tied=tied), proxy, 0)
        before = model(inputs)
        train_on(model, lambda step: batch(64), 6, proxy)
        return (model(inputs) - before).std().item()

    assert 1 / 2.5 < change(256) / change(32) < 2.5  # with rates that ignored width, it would be near 8


def test_the_router_learns_to_balance():
    shape = Shape(vocab=16, d_model=16, layers=(Layer(16, 8, 2, experts=4, active_experts=1),))
    model = new_model(shape, PROXY, 0)
    with torch.no_grad():
        model.embedding.weight += 2
        model.blocks[0].ff.router.weight[0] += 0.2

    def imbalance():
        model.train()(batch(16)[0])
        return model.take_imbalance().item()

    assert imbalance() > 3
    train_on(model, lambda step: batch(16, step), 60, PROXY)
    assert imbalance() < 1.5


@given(st.integers(1, 300), st.integers(0, 1000))
def test_a_schedule_is_the_start_of_every_longer_one_until_its_decay(steps, more):
    shares = [schedule(step, steps) for step in range(steps)]
    assert all(0 < share <= 1 for share in shares)
    assert shares[-1] <= 2 / steps
    assert shares[: steady_steps(steps)] == [
        schedule(step, steps + more) for step in range(steady_steps(steps))
    ]


@given(st.integers(1, 64), st.integers(1, 4096), st.integers(1, 10**7))
def test_no_other_number_of_steps_comes_closer_to_the_tokens(context, batch_tokens, tokens):
    proxy = Proxy(context=context, batch_tokens=batch_tokens)
    steps = steps_for(uniform(), proxy, tokens)
    misses = {
        each: abs(rows_in(proxy, each) * context - tokens) for each in (steps - 1, steps, steps + 1) if each
    }
    assert misses[steps] == min(misses.values())


def test_the_batch_grows_to_its_full_size():
    windows = TrainingWindows(np.arange(10_000), PROXY, seed=0)
    assert [len(windows(step)[0]) for step in (0, 255, 256, 639, 640, 10**6)] == [2, 2, 4, 4, 8, 8]
    assert batch_rows(Proxy(context=64, batch_tokens=64), 4) == 1


@given(st.integers(9, 500), st.integers(-5, 2**70))
def test_every_window_comes_once_before_any_comes_again(length, seed):
    windows = TrainingWindows(np.arange(length), PROXY, seed)
    inputs, targets = map(torch.cat, zip(*map(windows, range(windows.count)), strict=True))
    assert torch.equal(targets, inputs + 1)
    for epoch in targets.split(windows.count):
        assert sorted(epoch.flatten().tolist()) == list(range(1, (length - 1) // 8 * 8 + 1))
    assert torch.equal(windows(0)[0], inputs[:2])


def test_seeds_and_epochs_have_orders_of_their_own():
    one, other = (TrainingWindows(np.arange(801), PROXY, seed) for seed in (0, 1))
    assert not torch.equal(one(0)[0], other(0)[0])
    assert not torch.equal(one(0)[0], one(50)[0])


def test_validation_is_spread_over_the_text():
    inputs, _ = validation_windows(np.arange(8001), context=8, tokens=32)
    assert inputs[:, 0].tolist() == [0, 2000, 4000, 6000]
    assert len(validation_windows(np.arange(81), context=8, tokens=10**6)[0]) == 10


@pytest.mark.parametrize(
    ("bumps", "spikes", "unstable"),
    [
        ([], 0, False),
        ([(100, 101), (200, 201), (300, 301)], 0, False),
        ([(100, 110)], 1, False),
        ([(100, 110), (200, 203)], 2, True),
        ([(300, 400)], 1, True),
    ],
)
def test_spikes_are_told_from_hard_batches(bumps, spikes, unstable):
    losses = 2 + 3 * np.exp(-np.arange(400) / 20) + np.random.default_rng(0).normal(0, 0.1, 400)
    for start, end in bumps:
        losses[start:end] += 2
    history = History(losses.tolist(), [1.0] * 400)
    assert (history.spikes, history.unstable) == (spikes, unstable)


def test_a_bad_start_is_not_divergence():
    history = History()
    history.extend([20.0], [1.0], vocab=256)
    history.extend([4.0] * 31, [1.0] * 31, vocab=256)
    with pytest.raises(Infeasible, match="not finite by step 33"):
        history.extend([4.0], [math.inf], vocab=256)
