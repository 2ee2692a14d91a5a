import math
import shutil

import pytest
from corpora import prose, save
from searching import EXAMPLES

import nas
from nas.spec import load_spec


@pytest.fixture
def example(inline, here, monkeypatch):
    """Runs an example's spec, made shorter."""

    def run(name, **changes):
        monkeypatch.chdir(shutil.copytree(EXAMPLES / name, here / name))
        spec = load_spec(here / name / "spec.toml").changed(
            {"proxy.tokens": "12k", "proxy.seeds": 1} | changes
        )
        return nas.search(spec, trials=2, progress=False).trials()

    return run


def test_an_objective(example):
    trial = example("objective")[1]
    assert trial.metrics["weights"].value == trial.params.total / 2e6 <= 0.08
    assert trial.metrics["outliers"].value > 1


def test_a_space(example):
    baseline, trial = example("space", **{"space.every": 2})
    assert [layer.window for layer in trial.shape.layers[:2]] == [None, 16] and trial.state == "complete"
    assert baseline.shape.stock


def test_an_outside_trainer(example):
    trials = example("trainer", **{"proxy.rungs": 1})
    assert len(trials) == 2
    for trial in trials:
        loss = trial.metrics["loss"]
        assert (loss.unit, loss.source) == ("nats", "proxy") and loss.value < math.log(256) - 1
        assert trial.metrics["loss.perplexity"].value == pytest.approx(math.exp(loss.value))


@pytest.mark.parametrize("file", sorted(EXAMPLES.glob("findings/*.toml")), ids=lambda path: path.stem)
def test_a_sweep_has_its_baseline_among_its_shapes(file, here):
    save(here / "novels/text.txt", prose(50_000))
    for name in ("train", "test", "gen"):
        save(here / f"cogs-vf/{name}.tsv", f"a {name}\tb\tin_distribution\n")
    forecast = nas.dry_run(shutil.copy(file, here), progress=False)
    assert forecast["trials"] == forecast["space"]["shapes"]


def test_the_device_study_finds_a_smaller_file_with_more_weights(inline, here):
    """With predicted times and no training, in place of its 20 minutes."""
    changes = {"serving.hardware": "cpu-core", "proxy.plan": "none"}
    chosen = nas.search(load_spec(EXAMPLES / "device/spec.toml").changed(changes), progress=False).pick()
    baseline = nas.load("device").trial(1)
    assert chosen.metrics["loss_gap"].value < 0 and chosen.params.total > baseline.params.total
    assert chosen.metrics["weight_memory"].value <= baseline.metrics["weight_memory"].value
