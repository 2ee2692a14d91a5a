"""The gate, on searches whose figures are set by hand."""

import os
import subprocess
from dataclasses import replace

import pytest
from databases import METRICS, add, opened, reading
from searching import NAS, cli

import nas

# With two seeds this far apart, a mean's interval reaches about 0.03 either way.
NOISE = 0.01


def written(name, *front, state="finished", failed=0, noise=NOISE, **keys):
    writer = opened(name, **keys)
    for loss, latency in front:
        add(writer, loss=[loss - noise, loss + noise] if noise else [loss], latency=[latency, latency])
    for _ in range(failed):
        add(writer, "failed")
    writer.close(state, None)


def status(*arguments):
    return cli("check", *arguments).exit_code


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("loss<=2.1", 0),
        ("loss<=2.005", 4),
        ("loss<=1.995", 4),
        ("loss<=1.9", 3),
        ("loss<=2.1 and latency<=1ms", 3),
        ("loss<=3.1 and latency<=1ms and depth==2", 0),
        ("score>0", 4),
        ("los<1", 2),
    ],
)
def test_limits_are_judged_by_their_intervals(here, where, expected):
    written("new", (2, 2), (3, 1))
    assert status("new", "--where", where) == expected


def test_the_specs_own_limits_count(here):
    written("new", (2, 2), (3, 1), limits=["loss <= 1"])
    found = nas.load("new").check()
    assert not found and found.verdict == "fail" and "nearest miss is trial 1" in found.findings[1]["reason"]


def test_unknown_noise_cannot_pass_a_limit(here):
    written("new", (2, 2), noise=0)
    assert (status("new"), status("new", "--where", "loss<9")) == (0, 4)


@pytest.mark.parametrize(
    "flaw", [{"state": "interrupted"}, {"state": "cancelled"}, {"state": "failed"}, {"failed": 3}]
)
def test_an_unsound_search_never_passes(here, flaw):
    written("good", (2, 2), (3, 1), failed=1)
    written("bad", (2, 2), (3, 1), **flaw)
    assert (status("good"), status("bad"), status("good", "--against", "bad")) == (0, 4, 4)


@pytest.mark.parametrize(
    ("front", "expected"),
    [
        ([(2, 2), (2.1, 1.5), (2.4, 1)], 0),
        ([(1.9, 2), (2, 1.5), (2.3, 1)], 0),
        ([(2.005, 2), (2.105, 1.5), (2.405, 1)], 0),
        ([(2.02, 2), (2.12, 1.5), (2.42, 1)], 0),  # 1% is a small change, however narrow the front
        ([(2.11, 2), (2.22, 1.5), (2.53, 1)], 4),
        ([(2.2, 2), (2.3, 1.5), (2.6, 1)], 3),
        ([(2, 3), (2.1, 2.5), (2.4, 2)], 3),
    ],
)
def test_a_regression_must_be_beyond_the_noise(here, front, expected):
    written("old", (2, 2), (2.1, 1.5), (2.4, 1))
    written("new", *front)
    assert status("new", "--against", "old") == expected
    assert status("new", "--against", "old", "--tolerance", "100%") == 0


FRONTS = [[(2, 2)], [(2, 2), (2.0002, 1.9999)], [(2, 2), (2.1, 1.5), (2.4, 1)], [(2, 900), (3, 30), (9, 1)]]


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("objective", [0, 1])
def test_the_gate_sees_a_change_at_its_relative_size(here, front, objective):
    written("old", *front, noise=1e-6)
    for name, factor, expected in (
        ("same", 1.0001, "-0.0%"),
        ("near", 1.01, "-1.0%"),
        ("worse", 1.1, "-9.1%"),
    ):
        factors = (factor, 1) if objective == 0 else (1, factor)
        written(name, *((loss * factors[0], time * factors[1]) for loss, time in front), noise=1e-6)
        result = cli("check", name, "--against", "old")
        assert result.exit_code == (3 if name == "worse" else 0) and expected in result.stdout


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (0.8, 0.7999, 0),
        (0.8, 0.72, 3),
        (-3, -3.001, 0),
        (-3, -3.3, 3),
        (0, 0, 0),
        (0, 1, 0),
        (1, 0, 3),
        (1, -1, 3),
    ],
)
def test_a_maximised_objective_of_either_sign(here, old, new, expected):
    for name, score in (("old", old), ("new", new)):
        writer = opened(name, ["score"])
        add(writer, score=[score])
        writer.close("finished", None)
    assert status("new", "--against", "old") == expected


def test_a_changed_setting_is_told_from_old_to_new(here, monkeypatch):
    written("old", (2, 2))
    monkeypatch.setitem(METRICS, "loss", replace(METRICS["loss"], tokens=200))
    written("new", (2, 2))
    told = "'old' and 'new' cannot be compared: loss: tokens was 100, and is 200"
    assert told in nas.load("new").check(against="old").findings[-1]["reason"]
    assert "tokens was 200, and is 100" in nas.load("old").check(against="new").findings[-1]["reason"]
    for name, other in (("new", "old"), ("old", "new")):
        assert told in cli("front", name, "--with", other).stderr


def test_a_new_limit_is_no_regression(here):
    written("old", (2, 2), (2.1, 1.5), (2.4, 1))
    written("new", (2.4, 1), limits=["latency <= 1.2ms"])
    assert status("new", "--against", "old") == 0


def test_a_slower_machine_is_no_regression(here):
    for name, reference in (("old", 1), ("new", 1.5)):
        writer = opened(name, ["latency"])
        timings = [reading("latency", 2 * reference, seed, reference) for seed in (0, 1)]
        writer.stage(trial := add(writer, "queued"), timings)
        writer.commit(trial, ("complete", None))
        writer.close("finished", None)
    assert status("new", "--against", "old") == 0
    assert [each.metrics["latency"].value for each in nas.load("new").front(joint="old")] == [2.5]


@pytest.mark.parametrize("form", ["table", "json"])
def test_the_verdict_survives_a_reader_that_has_left(here, form):
    written("new", (2, 2))
    reader, writer = os.pipe()
    os.close(reader)
    command = [NAS, "check", "new", "--where", "loss<1", "--format", form]
    assert subprocess.run(command, stdout=writer, env=os.environ | {"PYTHONUNBUFFERED": "1"}).returncode == 3
    os.close(writer)
