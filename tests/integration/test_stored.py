"""Databases that released versions wrote must open whole, and go on."""

import json
from pathlib import Path

import pytest
from databases import restore
from stored.write import TRAINER, contents

import nas
from nas.store import tables

STORED = Path(__file__).parents[1] / "stored"
FILES = sorted(STORED.glob("*.sqlite"))


def assert_holds(now, then, place="the database"):
    """Later versions may add keys, and nothing else."""
    if isinstance(then, dict | list):
        assert isinstance(now, type(then)) and (isinstance(then, dict) or len(now) == len(then)), place
        for key in then if isinstance(then, dict) else range(len(then)):
            assert_holds(now[key], then[key], f"{place}, {key}")
    else:
        assert now == (pytest.approx(then) if isinstance(then, float) else then), place


def test_the_present_format_has_a_file():
    assert tables.REVISION in [each.stem for each in FILES]


@pytest.mark.parametrize("file", FILES, ids=lambda each: each.stem)
def test_it_opens_whole_and_goes_on(file, database, inline):
    restore(file, database)
    then = json.loads(file.with_suffix(".json").read_text())
    assert_holds(json.loads(json.dumps(contents(database))), then)
    trained, waiting, *gaps = then
    assert nas.load(trained).pick(best="loss@target").metrics["loss@target"].source == "predicted"
    assert [each.state for each in nas.resume(waiting, trials=5, progress=False).trials()] == ["complete"] * 5
    for name in gaps:
        Path("trainer.py").write_text(TRAINER)
        assert nas.resume(name, trials=4, progress=False).trial(4).metrics["loss_gap"].source == "predicted"


def test_a_saved_front_still_serves_the_gate(database):
    restore(STORED / "0001-gap.sqlite", database)
    check = nas.load("gap").check(against=STORED / "behaviour/front-file.json")
    assert check and check.changes


def test_a_calibrated_hardware_file_still_loads():
    model = nas.load_cost_model(STORED / "behaviour/hardware-file.toml")
    assert (model.serving.runtime, model.serving.quant) == ("llama.cpp", "q4_0")
    time = model.latency(nas.load_shape("smollm2-135m"))
    assert 5 < time.low < time.value < time.high < 100
