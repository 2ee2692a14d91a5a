"""What the first release did, as tests/stored/record.py recorded it. None of it may change."""

import hashlib
import json
import platform
import shutil
from collections import Counter
from importlib.metadata import version

import pytest
from databases import execute, restore
from stored import record
from stored.record import RECORDED

import nas

# Between processors, training differs by rounding alone. A change of the recipe moves it far more.
LOSS_TOLERANCE = 2e-4
# The release took the differences between shapes from the ladder alone, and not from the gap's estimator.
PREDICTED = "loss@target"


@pytest.fixture(autouse=True)
def project(here):
    shutil.copytree(record.PROJECT, here, dirs_exist_ok=True)


def recorded(name):
    return json.loads((RECORDED / f"{name}.json").read_text())


def cases(name):
    return pytest.mark.parametrize(
        ("case", "expected"), [pytest.param(*item, id=item[0]) for item in recorded(name).items()]
    )


def close_to(expected, rel=1e-9):
    """Recorded JSON that equals any which differs only by `rel` in its floats."""
    if isinstance(expected, dict):
        return {key: close_to(value, rel) for key, value in expected.items()}
    if isinstance(expected, list):
        return [close_to(value, rel) for value in expected]
    return pytest.approx(expected, rel=rel) if isinstance(expected, float) else expected


def assert_close(found, expected, rel=1e-9):
    assert json.loads(json.dumps(found)) == close_to(expected, rel)


def digest(data):
    return hashlib.sha256(json.dumps(data, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:16]


def on_this_machine(metric, cpu):
    """A recorded metric as the release would have stored it here: a timing's key includes the machine."""
    here = {
        "hardware": cpu,
        "torch": version("torch"),
        "python": platform.python_version().rpartition(".")[0],
    }

    def moved(conditions):
        return {
            key: moved(value) if key == "training" else here.get(key, value)
            for key, value in conditions.items()
        }

    objective, its_version, conditions = metric["of"]
    assert digest(metric["of"]) == metric["setup"]
    setup = digest(hashed := [objective, its_version, moved(conditions)])
    keys = [[*measured, digest([setup, *measured])] for *measured, _ in metric["keys"]]
    assert setup != metric["setup"] or keys == metric["keys"]
    return {"of": hashed, "setup": setup, "keys": keys}


@cases("losses")
def test_seeded_losses(case, expected):
    assert_close(record.losses(case), expected, LOSS_TOLERANCE)


@cases("keys")
def test_measurement_keys_and_fingerprints(inline, case, expected):
    found = record.keys(case)
    cpu = nas.load("pinned").summary()["environment"]["cpu"]
    expected = {name: on_this_machine(metric, cpu) for name, metric in expected.items()}
    if PREDICTED in expected:  # the two predictions must not meet in one comparison
        assert found.pop(PREDICTED)["setup"] != expected.pop(PREDICTED)["setup"]
    assert found == expected


@cases("fixed_counts")
def test_ids_and_counts(case, expected):
    assert record.fixed_counts(case) == expected


def allow_one_layer(monkeypatch):
    """Start searches under the release's rule for proxies, which its stored searches go on with."""
    monkeypatch.setattr("nas.engine.plan.plan.MIN_DEPTH", 1)


@cases("draws")
def test_seeded_draws_and_their_proxies(inline, monkeypatch, case, expected):
    if case in ("ff_trade", "presets"):  # some of their proxies had one layer
        allow_one_layer(monkeypatch)
    assert_close(record.draws(case), expected)


@cases("choices")
def test_the_samplers_choices_in_a_search(inline, case, expected):
    assert record.choices(case) == expected


@cases("study_choices")
def test_the_default_samplers_choices_in_a_plain_study(case, expected):
    assert_close(record.study_choices(case), expected)


def stored_keys(database):
    return Counter(key for (key,) in execute(database, "SELECT key FROM nas_measurements"))


@pytest.fixture
def interrupted(database, here):
    """The keys that a search had stored when it was interrupted part of the way up its ladder."""
    restore(RECORDED / "interrupted.sqlite", database)
    execute(database, f"UPDATE nas_searches SET folder = '{here}'")
    return stored_keys(database)


def assert_none_taken_again(before, database):
    after = stored_keys(database)
    assert len(after) > len(before) > 0
    assert {key: after[key] for key in before} == before


def assert_same_end(found, expected):
    """Of the predictions, only the baseline's is the release's."""
    ours, theirs = (
        [each.pop(PREDICTED) for each in end["estimates"].values() if PREDICTED in each]
        for end in (found, expected)
    )
    assert len(ours) == len(theirs) > 1
    assert_close(ours[0], theirs[0], 1e-4)
    assert_close(found, expected, 1e-4)


def test_an_interrupted_search_resumes_to_the_same_end(interrupted, database, inline):
    search = nas.load("pinned")
    assert search.state == "interrupted"
    assert {"loss@step2", "loss@target"} & {name for trial in search.trials() for name in trial.metrics} == {
        "loss@step2"
    }
    assert_same_end(record.ending(nas.resume("pinned", progress=False)), recorded("interrupted")["resumed"])
    assert search.pick(best="loss@target").metrics["loss@target"].source == "predicted"
    assert_none_taken_again(interrupted, database)


def test_a_new_search_reuses_the_interrupted_ones_measurements(interrupted, database, inline, monkeypatch):
    allow_one_layer(monkeypatch)
    ending = record.ending(record.search(record.INTERRUPTED | {"name": "new"}))
    assert_same_end(ending, recorded("interrupted")["new"])
    assert ending["reused"] > 0
    assert_none_taken_again(interrupted, database)


def test_a_new_search_reuses_all_but_the_one_layer_proxies(interrupted, database, inline):
    old, new = nas.load("pinned"), record.search(record.INTERRUPTED | {"name": "new"})

    def trained(search):
        return {
            (trial.shape, run["metric"], run["tokens"], run["seed"]): run
            for trial in search.trials()
            for run in search.measurements(trial.id)
            if run["source"] == "proxy"
        }

    before, after = trained(old), trained(new)
    one_layer = {key for key, run in before.items() if run["details"]["proxy"]["depth"] == 1}
    assert one_layer and {key for key in before if not after[key]["reused"]} == one_layer
    assert min(run["details"]["proxy"]["depth"] for run in after.values()) == 2
    assert_none_taken_again(interrupted, database)


def test_a_released_timings_file_gives_the_same_front(inline):
    assert_close(record.carried_timings(), recorded("carried_timings"))


def test_a_released_law_file_gives_the_same_answers():
    assert_close(record.law_answers(), recorded("law_answers"), 1e-6)
