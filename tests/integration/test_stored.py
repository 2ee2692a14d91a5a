"""Databases that released versions wrote must open whole, and go on."""

import json
from pathlib import Path

import pytest
from databases import restore
from stored.write import contents

import nas
from nas.store import tables

FILES = sorted(Path(__file__).parents[1].glob("stored/*.sqlite"))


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
    trained, waiting = then
    assert nas.load(trained).pick(best="loss@target").metrics["loss@target"].source == "predicted"
    assert [each.state for each in nas.resume(waiting, trials=5, progress=False).trials()] == ["complete"] * 5
