"""Lists of shapes, with names and a baseline."""

import json
from pathlib import Path

import pytest
from shapes import uniform

import nas
from nas.shape import PRESETS
from nas.store import Store

SMALL, MIDDLE, LARGE = (uniform(depth) for depth in (2, 4, 8))

pytestmark = pytest.mark.usefixtures("inline")


def named(name, shape):
    return shape.to_dict() | {"name": name}


def search(shapes, **keys):
    spec = {"objectives": ["params"], "space": {"kind": "list", "shapes": shapes}}
    return nas.search(spec | keys, progress=False)


@pytest.mark.parametrize("name", ["ours", "gpt2", "ours.json"])
def test_a_listed_name_is_the_baseline_before_any_preset_or_file(name):
    Path("ours.json").write_text(json.dumps(LARGE.to_dict()))
    Path("list.json").write_text(json.dumps([named("[small]", SMALL), named(name, MIDDLE), LARGE.to_dict()]))
    found = search("list.json", baseline=name)
    assert found.front().baseline.shape == MIDDLE
    record = Store().head(found.name)
    names = {trial.shape: record.name_of(trial.shape) for trial in found.trials()}
    assert names == {SMALL: "[small]", MIDDLE: name, LARGE: None}


def test_a_renamed_shape_keeps_its_id_and_its_measurements():
    search([named("one", SMALL)])
    again = search([named("another", SMALL)])
    assert again.trial(1).shape.id == SMALL.id and again.front().reused == 1


def test_a_shape_that_is_listed_twice_has_the_baselines_name():
    found = search([named("one", SMALL), named("two", SMALL)], baseline="two")
    assert len(found.trials()) == 1 and Store().head(found.name).name_of(SMALL) == "two"


def test_every_shape_is_tried_beside_a_baseline_that_is_not_listed():
    found = search([named("small", SMALL), MIDDLE.to_dict()], baseline="gpt2")
    assert {trial.shape for trial in found.trials()} == {PRESETS["gpt2"], SMALL, MIDDLE}


def test_a_shape_larger_than_the_baseline_can_be_on_the_front():
    shapes = [named("small", SMALL), named("large", LARGE)]
    found = search(shapes, baseline="small", objective={"params": {"goal": "max"}})
    assert [trial.shape for trial in found.front()] == [LARGE]


@pytest.mark.parametrize(
    ("name", "words"),
    [("small", "an earlier shape is named 'small' too")]
    + [(name, "expected one line") for name in (7, "", " ", "a\nb", "\x1b[2J", "a" * 101)],
)
def test_a_bad_name_is_refused(name, words):
    with pytest.raises(nas.BadInput, match=f"space.shapes: shape 2: name: {words}"):
        search([named("small", SMALL), named(name, LARGE)])


def test_a_misspelt_baseline_is_told_the_listed_name():
    with pytest.raises(nas.BadInput, match="baseline: unknown listed shape 'smal'; did you mean 'small'"):
        search([named("small", SMALL)], baseline="smal")
