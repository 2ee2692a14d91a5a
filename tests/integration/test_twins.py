"""Trials with the same proxy share its run."""

import json
import math
import shutil
import statistics
from dataclasses import replace
from pathlib import Path

import pytest
from shapes import uniform

import nas
import nas.training
from nas.sampler import Promote, Strategy
from nas.training.loop import Checkpoint

FIRST, TWIN, OTHER = (uniform(depth, 128, d_ff, 4) for depth, d_ff in ((8, 512), (8, 513), (4, 512)))

PLUGIN = """
import random

import nas


def noisy_loss(candidate):
    luck = random.Random(f"{candidate.proxy_shape.id} {candidate.seed}").gauss(0, 0.01)
    return 1 + 100 / candidate.proxy_shape.params.total**0.5 + 10 / candidate.tokens**0.5 + luck


trainer = nas.objective(expensive=True, fidelity=True, noisy=True, serving=False)


@trainer
def blind(candidate):
    return noisy_loss(candidate)


@trainer
def sighted(candidate):
    return candidate.shape.layers[0].d_ff


@trainer
def remembers(candidate):
    if not (note := candidate.workdir / "d_ff").exists():
        note.write_text(str(candidate.shape.layers[0].d_ff))
    return int(note.read_text())


@trainer
def diverges(candidate):
    if candidate.proxy_shape.depth > 3:
        raise nas.Infeasible("diverged")
    return 1


@trainer
def flaky(candidate):
    if not (flag := candidate.workdir.parents[1] / "failed").exists():
        flag.touch()
        raise RuntimeError("bad luck")
    return 1


@nas.objective(needs="trained", fidelity=True)
def probe(candidate):
    return candidate.training["loss"] + candidate.shape.layers[0].d_ff
"""


@pytest.fixture(autouse=True)
def plugin(inline):
    Path("trainers.py").write_text(PLUGIN)


@pytest.fixture
def trainings(monkeypatch):
    """The tokens of each run of the built-in trainer."""
    lengths, train = [], nas.training.train

    def counted(shape, corpus, proxy, tokens, *rest, **named):
        lengths.append(tokens)
        return train(shape, corpus, proxy, tokens, *rest, **named)

    monkeypatch.setattr(nas.training, "train", counted)
    return lengths


def search(name, shapes=(FIRST, TWIN), proxy=None, progress=False, fresh=False, **tables):
    spec = {
        "plugins": ["trainers.py"],
        "objectives": [name, "params"],
        "baseline": "reference.json",
        "space": {"kind": "list", "shapes": [shape.to_dict() for shape in shapes]},
        "proxy": {"params": "40k", "tokens": "2k", "seeds": 1} | (proxy or {}),
        "run": {"sampler": "random", "confirm": "all"},
    }
    Path("reference.json").write_text(json.dumps(OTHER.to_dict()))
    return nas.search(spec | tables, progress=progress, fresh=fresh)


def values(found, name):
    return {trial.shape: trial.metrics[name].value for trial in found.trials() if name in trial.metrics}


def runs(found, shape, name):
    (trial,) = (trial for trial in found.trials() if trial.shape == shape)
    return [run for run in found.measurements(trial.id) if run["metric"] == name]


def twin_jobs(pool, name):
    return [(job.fidelity.tokens, job.seed) for job in pool.measured(name) if job.shape != OTHER]


def test_the_second_waits_costs_nothing_and_adds_nothing_to_the_noise(inline):
    events = []
    found = search("blind", proxy={"seeds": 3}, progress=events.append)
    assert sorted(twin_jobs(inline, "blind")) == [(2000, 0), (2000, 1), (2000, 2)]
    first, twin, other = (runs(found, shape, "blind") for shape in (FIRST, TWIN, OTHER))
    assert {run["seed"]: run["value"] for run in first} == {run["seed"]: run["value"] for run in twin}
    assert sum(run["seconds"] == 0 for run in first + twin) == 3 and not found.front().reused
    assert sum("(same proxy as trial " in (event.line or "") for event in events) == 3

    variance = statistics.fmean(statistics.variance(run["value"] for run in one) for one in (first, other))
    assert found.trial(1).metrics["blind"].error == (pytest.approx(math.sqrt(variance / 3)), 4)


def test_a_ladders_steps_are_shared(inline):
    ladder = {"params": ["30k", "60k"], "tokens": ["2k", "4k"], "seeds": 2}
    tables = {"objective": {"loss": {"use": "blind"}}, "budget": {"tokens": "1M"}}
    found = search("loss", ladder=ladder | {"runners_up": 2}, **tables)
    assert sorted(twin_jobs(inline, "loss@step1")) == [(2000, 0), (2000, 1), (4000, 0), (4000, 1)]
    assert len(runs(found, FIRST, "loss@step1")) == len(runs(found, TWIN, "loss@step1")) == 4
    assert found.trial(1).metrics["loss@step1"].error.dof == 2


@pytest.mark.usefixtures("database")
def test_another_search_shares_unless_it_is_fresh(inline):
    first = search("blind", [FIRST])
    second = search("blind", [TWIN])
    assert len(twin_jobs(inline, "blind")) == 1 and runs(second, TWIN, "blind")[0]["reused"]
    assert values(second, "blind")[TWIN] == values(first, "blind")[FIRST]
    search("blind", fresh=True)
    assert len(twin_jobs(inline, "blind")) == 2


@pytest.mark.parametrize("objective", ["sighted", "remembers"])
def test_a_trainer_that_reads_the_target_gives_its_own_values(objective):
    found = search(objective, proxy={"rungs": 2}, objective={objective: {"goal": "max"}})
    assert [runs(found, shape, objective)[-1]["value"] for shape in (FIRST, TWIN)] == [512, 513]


def test_a_divergence_is_shared_and_a_failure_is_not(inline):
    assert [trial.state for trial in search("diverges").trials()] == ["complete", "infeasible", "infeasible"]
    assert len(twin_jobs(inline, "diverges")) == 1
    states = [trial.state for trial in search("flaky", baseline=None).trials()]
    assert sorted(states) == ["complete", "failed"]


def test_a_trained_model_serves_both_twins_plug_ins_and_exports(trainings):
    found = search("probe", proxy={"rungs": 2}, baseline=None, objective={"probe": {"goal": "max"}})
    assert trainings == [500, 2000]
    assert values(found, "probe")[TWIN] - values(found, "probe")[FIRST] == pytest.approx(1)


def test_a_twin_exports_its_weights_after_the_trained_shapes_are_gone(trainings):
    first = search("loss", [FIRST])
    second = search("loss", [TWIN], objective={"params": {"goal": "max"}})
    assert len(trainings) == 2  # one is the baseline's
    nas.delete(first.name)
    second.export("twin", 2, weights=True)
    assert nas.load_shape("twin").params.total == second.trial(2).proxy_shape.params.total


@pytest.mark.parametrize(("params", "count"), [("40k", 1), (None, 2)])
def test_a_command_shares_a_proxy_that_is_scaled_down(inline, params, count):
    command = {"use": "command", "argv": ["sh", "-c", 'echo 2.5 > "$NAS_RESULT"']}
    shapes = [FIRST, replace(FIRST, vocab=512)]
    found = search("loss", shapes, {"params": params}, baseline=None, objective={"loss": command})
    assert len(inline.measured("loss")) == count and list(values(found, "loss").values()) == [2.5, 2.5]


def test_a_twin_is_trained_for_its_export_if_the_first_has_lost_its_weights(trainings):
    found = search("loss", run={"trials": 2, "sampler": "random"})
    for folder in Path("nas.db.files").glob("*/*"):
        shutil.rmtree(folder)
    nas.resume(found.name, trials=3, progress=False)
    assert len(trainings) == 3 and values(found, "loss")[FIRST] == values(found, "loss")[TWIN]


def test_a_twin_that_goes_on_alone_continues_from_the_shared_checkpoint(inline, monkeypatch):
    restored, restore = [], Checkpoint.restore

    def noted(checkpoint, *arguments):
        history = restore(checkpoint, *arguments)
        restored.append((checkpoint.path.parts[-3], len(history)))
        return history

    def promote_the_second(strategy, observed, starts_left):
        """Of twins that wait at the first rung, only the one that was not trained goes on."""
        if starts_left:
            return step(strategy, observed, starts_left)
        return Promote(2) if observed[1].state == "waiting" else None

    step = Strategy.step
    monkeypatch.setattr(Checkpoint, "restore", noted)
    monkeypatch.setattr(Strategy, "step", promote_the_second)
    found = search("loss", proxy={"tokens": "16k", "rungs": 2}, baseline=None)
    (first, start), (second, resumed) = restored
    assert (first, second) == (found.shape(1).id, found.shape(2).id) and start == 0 < resumed
