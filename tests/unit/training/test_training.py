"""Whole runs: what they learn, that they repeat, and how they go on from checkpoints."""

import json
import math
import random
import subprocess
import sys
from dataclasses import asdict, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from corpora import counting
from shapes import uniform, varying

from nas.errors import BadInput, Infeasible
from nas.settings import Proxy
from nas.shape import Layer, Shape
from nas.training import batches, new_model, train, train_on, training_throughput
from nas.training.trainer import Trainer

PROXY = Proxy(context=8, batch_tokens=256)
SMALL = uniform(depth=1, width=16, d_ff=32, vocab=16)
ROUTED = Shape(vocab=16, d_model=16, layers=(Layer(16, 8, 2, experts=4, active_experts=3),))


@pytest.fixture(autouse=True)
def short_ramp(monkeypatch):
    monkeypatch.setattr(batches, "RAMP", ((4, 4), (6, 2)))


def outcome(report):
    return replace(report, tokens_per_second=0)


def test_the_report_describes_the_run():
    corpus = counting()
    model, report = train(SMALL, corpus, PROXY, 33_024, seed=0)
    assert json.loads(json.dumps(asdict(report), allow_nan=False)) == asdict(report)
    windows = torch.from_numpy(corpus.validation.astype(np.int64)).unfold(0, 9, 8)
    loss = torch.nn.functional.cross_entropy(model(windows[:, :-1]).mT, windows[:, 1:])
    assert report.loss == pytest.approx(loss.item(), rel=1e-5)
    assert report.perplexity == pytest.approx(math.exp(report.loss))
    assert report.bits_per_byte == pytest.approx(report.loss / math.log(2) / 2)
    assert report.tokens == report.curve[-1][0] == report.grad_norms[-1][0] == 33_024
    assert report.epochs == pytest.approx(1.5, abs=0.01)
    assert len(report.curve) == 64
    assert report.curve[0][1] > 2 > 0.8 > report.curve[-1][1]
    assert report.max_grad_norm >= max(norm for _, norm in report.grad_norms) > 0
    assert (report.spikes, report.precision) == (0, "float32")


def test_a_run_depends_on_its_seed_and_on_no_global_state():
    first = train(ROUTED, counting(), PROXY, 3000, seed=1)[1]
    other = train(ROUTED, counting(), PROXY, 3000, seed=2)[1]
    torch.manual_seed(5)
    before = (
        torch.get_rng_state(),
        np.random.get_state()[1].copy(),
        random.getstate(),
        torch.get_num_threads(),
    )
    with torch.no_grad():
        again = train(ROUTED, counting(), PROXY, 3000, seed=1)[1]
    train(SMALL, counting(), replace(PROXY, threads=2), 100, seed=1)
    assert outcome(again) == outcome(first)
    assert other.loss != first.loss
    assert torch.equal(before[0], torch.get_rng_state())
    assert np.array_equal(before[1], np.random.get_state()[1])
    assert before[2:] == (random.getstate(), torch.get_num_threads())


def test_a_bare_process_gets_the_same_loss(tmp_path):
    shape = varying(vocab=16)
    script = f"""
import sys
import nas.training.report
assert "torch" not in sys.modules
from nas.training import batches, train
batches.RAMP = {batches.RAMP}
import torch
torch.set_num_threads(2)
print(repr(train(*torch.load({str(tmp_path / "run")!r}, weights_only=False))[1].loss))
assert not {{"ray", "optuna", "sqlalchemy", "pydantic"}} & set(sys.modules)
"""
    run = (shape, counting(), PROXY, 3000, 7)
    torch.save(run, tmp_path / "run")
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert printed.stdout.strip() == repr(train(*run)[1].loss), printed.stderr


@pytest.fixture
def steps_taken(monkeypatch):
    taken, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *arguments: taken.append(1) or step(*arguments))
    return taken


@pytest.mark.parametrize(("shape", "recipe"), [(SMALL, "muon"), (SMALL, "adamw"), (ROUTED, "muon")])
def test_a_longer_run_goes_on_from_a_shorter_one_to_the_same_result(shape, recipe, tmp_path, steps_taken):
    run = (shape, counting(), replace(PROXY, recipe=recipe))
    fresh_model, fresh = train(*run, 8192, seed=0)
    train(*run, 2048, seed=0, checkpoint=tmp_path / "new" / "state")
    steps_taken.clear()
    model, resumed = train(*run, 8192, seed=0, checkpoint=tmp_path / "new" / "state")
    assert len(steps_taken) == 38 - 7
    assert outcome(resumed) == outcome(fresh)
    torch.testing.assert_close(model.state_dict(), fresh_model.state_dict(), rtol=0, atol=0)
    assert [each.name for each in (tmp_path / "new").iterdir()] == ["state"]


def test_an_interrupted_run_goes_on_from_its_last_save(tmp_path, monkeypatch, steps_taken):
    run = (SMALL, counting(), PROXY, 24_064, 0)
    fresh, step = train(*run)[1], Trainer.step

    def dying(*arguments):
        if len(steps_taken) == 100 + 40:
            raise KeyboardInterrupt
        return step(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("nas.training.loop.SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(Trainer, "step", dying)
        train(*run, checkpoint=tmp_path / "state")
    steps_taken.clear()
    assert outcome(train(*run, checkpoint=tmp_path / "state")[1]) == outcome(fresh)
    assert len(steps_taken) == 100 - 32


SPOILERS = {
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:5000]),
    "empty": lambda path: path.write_bytes(b""),
    "text": lambda path: path.write_text("not a checkpoint"),
    "a tensor": lambda path: torch.save(torch.ones(3), path),
    "another seed": lambda path: train(SMALL, counting(), PROXY, 2048, 1, checkpoint=path),
    "another shape": lambda path: train(ROUTED, counting(), PROXY, 2048, 0, checkpoint=path),
    "another rate": lambda path: train(
        SMALL, counting(), replace(PROXY, lr_scale=2), 2048, 0, checkpoint=path
    ),
    "a longer run": lambda path: train(SMALL, counting(), PROXY, 8192, 0, checkpoint=path),
}


@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
def test_a_checkpoint_that_does_not_fit_is_ignored(spoil, tmp_path):
    run = (SMALL, counting(), PROXY, 2048, 0)
    fresh = train(*run, checkpoint=tmp_path / "state")[1]
    spoil(tmp_path / "state")
    assert outcome(train(*run, checkpoint=tmp_path / "state")[1]) == outcome(fresh)


def test_a_short_run_leaves_a_longer_one_its_checkpoint(tmp_path):
    train(SMALL, counting(), PROXY, 8192, 0, checkpoint=tmp_path / "state")
    saved = (tmp_path / "state").read_bytes()
    train(SMALL, counting(), PROXY, 2048, 0, checkpoint=tmp_path / "state")
    assert (tmp_path / "state").read_bytes() == saved


def test_a_checkpoint_that_cannot_be_written_does_not_end_the_run(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert train(SMALL, counting(), PROXY, 2048, 0, checkpoint=tmp_path / "file" / "state")[1].tokens == 2048
    assert "could not write" in caplog.text


def test_equal_flops_give_a_cheaper_shape_more_tokens():
    anchor = uniform(depth=3, width=16, d_ff=32, vocab=16)
    report = train(SMALL, counting(), replace(PROXY, equal="flops"), 4096, 0, anchor=anchor)[1]
    assert abs(report.tokens - 4096 * anchor.flops_per_token(8) / SMALL.flops_per_token(8)) <= 128
    assert train(SMALL, counting(), PROXY, 4096, 0, anchor=anchor)[1].tokens == 4096


def test_equal_time_follows_the_clock_and_shrugs_off_a_stall(monkeypatch):
    now, stalls = [0.0], iter([0] * 7 + [60])

    def step(trainer, inputs, targets, rate):
        now[0] += 0.01 * trainer.model.shape.depth * len(inputs) + next(stalls, 0)
        return torch.ones(2)

    monkeypatch.setattr(Trainer, "step", step)
    monkeypatch.setattr("nas.training.run.time", SimpleNamespace(perf_counter=lambda: now[0]))
    anchor = uniform(depth=3, width=16, d_ff=32, vocab=16)
    assert (
        train(SMALL, counting(), replace(PROXY, equal="time"), 4096, 0, anchor=anchor)[1].tokens == 3 * 4096
    )
    assert training_throughput(new_model(SMALL, PROXY, 0), PROXY) == pytest.approx(8 / 0.01)


def test_measuring_throughput_leaves_the_model_alone():
    model = new_model(SMALL, PROXY, 0)
    assert training_throughput(model, PROXY) > 0
    torch.testing.assert_close(model.state_dict(), new_model(SMALL, PROXY, 0).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("lr_scale", [1e4, 1e30])
def test_divergence_makes_a_shape_infeasible(lr_scale, steps_taken):
    with pytest.raises(Infeasible, match="diverged"):
        train(SMALL, counting(), replace(PROXY, recipe="adamw", lr_scale=lr_scale), 1_000_000, 0)
    assert len(steps_taken) <= 64


def test_a_model_too_large_to_allocate_is_infeasible():
    with pytest.raises(Infeasible, match="out of memory"):
        new_model(uniform(depth=1, width=2**24, d_ff=8, vocab=2**24), PROXY, 0)


@pytest.mark.parametrize(
    ("shape", "context", "message"),
    [
        (uniform(vocab=17), 8, "vocabulary of 17"),
        (uniform(vocab=16, family="gpt2", positions=4), 8, "4 positions"),
        (SMALL, 2000, "validation text has 2,000 tokens"),
    ],
)
def test_what_cannot_work_is_refused(shape, context, message):
    with pytest.raises(BadInput, match=message):
        train(shape, counting(), replace(PROXY, context=context), 1000, 0)


def copy_the_first_token(step):
    inputs = torch.randint(16, (32, 4), generator=torch.Generator().manual_seed(step))
    targets = torch.full_like(inputs, -100)
    targets[:, -1] = inputs[:, 0]
    return inputs, targets


def test_train_on_learns_a_task_from_the_targets_that_count_and_stops_when_told():
    model, looks = new_model(SMALL, PROXY, 0), []
    inputs, targets = copy_the_first_token(10**6)

    def solved(done):
        looks.append((done, model.training))
        return torch.equal(model(inputs)[:, -1].argmax(-1), targets[:, -1])

    history = train_on(model, copy_the_first_token, 1000, PROXY, stop=solved)
    assert 10 < len(history) < 500
    assert looks == [(done, False) for done in range(1, len(history) + 1)]


def test_train_on_scales_every_rate():
    start, moved = new_model(SMALL, PROXY, 0).state_dict(), []
    for scale in (1.0, 0.25):
        model = new_model(SMALL, PROXY, 0)
        train_on(model, copy_the_first_token, 1, PROXY, lr_scale=scale)
        moved.append({name: (weight - start[name]) / scale for name, weight in model.state_dict().items()})
    torch.testing.assert_close(*moved)
    assert moved[0]["head.weight"].any()
