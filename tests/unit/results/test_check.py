"""The gate, on searches whose figures are set by hand."""

import os
import random
import re
import subprocess
from dataclasses import replace
from pathlib import Path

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
    assert nas.load("good").check(against=nas.load("bad").front()).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("front", "expected"),
    [
        ([(2, 2), (2.1, 1.5), (2.4, 1)], 0),
        ([(1.9, 2), (2, 1.5), (2.3, 1)], 0),
        ([(2.005, 2), (2.105, 1.5), (2.405, 1)], 0),
        ([(2.02, 2), (2.12, 1.5), (2.42, 1)], 0),  # 1% is a small change, however narrow the front
        ([(2.11, 2), (2.22, 1.5), (2.53, 1)], 3),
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
        ("same", 1.0001, "0.01%"),
        ("near", 1.01, "1.0%"),
        ("worse", 1.1, "10.0%"),
    ):
        factors = (factor, 1) if objective == 0 else (1, factor)
        written(name, *((loss * factors[0], time * factors[1]) for loss, time in front), noise=1e-6)
        found, metric = nas.load(name).check(against="old"), ("loss", "latency")[objective]
        assert found.verdict == ("fail" if name == "worse" else "pass")
        assert re.search(
            rf"{metric} of trial \d \(\d x 32.*\) is {expected}.* worse", found.findings[2]["reason"]
        )
        assert [change["worsening"] for change in found.changes[: len(front)]] == pytest.approx(
            [factor - 1] * len(front)
        )


def test_a_change_past_the_tolerance_but_within_the_noise_is_inconclusive(here):
    written("old", (2, 2), noise=0.1)
    written("new", (2.14, 2), noise=0.1)
    assert status("new", "--against", "old") == 4


def test_one_shape_cannot_hide_behind_the_others(here):
    written("old", (2, 2), (2.1, 1.5), (2.4, 1))
    written("new", (1.5, 1.6), (2.1, 1.65), (2, 0.5))
    result = cli("check", "new", "--against", "old")
    assert result.exit_code == 3 and re.search(
        r"2 x 32.* latency +1.5 ms +1.65 ms +10.0% worse", result.stdout
    )


def others(name, front, **keys):
    """Its first shape is that of any other search here, and the rest are its own."""
    writer = opened(name, **keys)
    writer.update(trials_wanted=keys.get("run", {}).get("trials", 16))
    for index, (loss, latency) in enumerate(front):
        if index == 1:
            for _ in range(4 if name != "old" else 0):
                add(writer, "infeasible")
        add(writer, loss=[loss - NOISE, loss + NOISE], latency=[latency, latency])
    writer.close("finished", None)


@pytest.mark.parametrize(
    ("front", "keys", "expected"),
    [
        ([(2, 3), (2.2, 2), (2.4, 1.5), (2.6, 1.2)], {}, "pass"),
        ([(2, 3), (2.2, 2), (2.4, 1.5), (2.6, 1.2)], {"run": {"trials": 20}}, "pass"),
        ([(2, 3), (2.2, 2), (2.4, 1.5), (2.6, 1.2)], {"run": {"trials": 8}}, "fail"),
        ([(2, 3), (2.2, 2), (2.4, 1.5), (2.6, 1.2)], {"space": {"depth": [1, 3]}}, "fail"),
        ([(2, 3), (2.2, 2.4), (2.4, 1.8), (2.6, 1.2)], {}, "inconclusive"),
    ],
)
def test_shapes_that_were_not_tried_again_are_matched(here, front, keys, expected):
    others("old", [(2, 3), (2.2, 2), (2.4, 1.5), (2.6, 1)])
    others("new", front, **keys)
    assert nas.load("new").check(against="old").verdict == expected
    released = replace(nas.load("old").front(), setup=None)  # which says nothing of its space
    assert nas.load("new").check(against=released).verdict == expected.replace("fail", "pass")


def test_each_metric_may_have_its_own_tolerance(here):
    written("old", (2, 2), noise=1e-4)
    written("new", (2.02, 2.2), noise=1e-4)
    expected = {"20%": 0, "20%,loss=0.5%": 3, "latency=20%": 0, "los=1%": 2, "1%,2%": 2, "loss=": 2}
    assert {text: status("new", "--against", "old", "--tolerance", text) for text in expected} == expected
    assert not nas.load("new").check(against="old", tolerance={"latency": 0.2, "loss": "0.5%"})


@pytest.mark.parametrize(("front", "expected"), [([(2, 2), (2.4, 1)], 0), ([(2, 2.2), (2.4, 1)], 3)])
def test_a_saved_front_needs_no_database(here, front, expected):
    written("old", (2, 2), (2.4, 1))
    Path("front.json").write_text(cli("front", "old", "--format", "json").stdout)
    written("new", *front)
    earlier, by_name = nas.load("old").front(), nas.load("new").check(against="old")
    nas.delete("old")
    assert status("new", "--against", "front.json") == expected
    assert nas.load("new").check(against=Path("front.json")) == by_name
    assert nas.load("new").check(against=earlier) == by_name


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "does not exist"),
        ("[1, 2", "JSON"),
        ('{"id": 1}', "not a saved front (search: Field required)"),
    ],
)
def test_a_file_that_is_no_front_is_bad_input(here, text, words):
    written("new", (2, 2))
    if text:
        Path("front.json").write_text(text)
    result = cli("check", "new", "--against", "front.json")
    assert result.exit_code == 2 and words in " ".join(result.stderr.split())


@pytest.mark.parametrize("against", ["old", "front.json"])
@pytest.mark.parametrize("change", [{"conditions": {"corpus": "new"}}, {"version": {"code": "new"}}])
def test_a_deliberate_change_is_compared_on_request(here, monkeypatch, against, change):
    written("old", (2, 2))
    Path("front.json").write_text(cli("front", "old", "--format", "json").stdout)
    monkeypatch.setitem(METRICS, "loss", replace(METRICS["loss"], **change))
    written("same", (2, 2))
    written("worse", (2.2, 2))
    assert "--across-changes" in nas.load("worse").check(against=against).findings[2]["reason"]
    assert [status(name, "--against", against) for name in ("same", "worse")] == [4, 4]
    assert [status(name, "--against", against, "--across-changes") for name in ("same", "worse")] == [0, 3]


@pytest.mark.parametrize(("factor", "least", "most"), [(1, 0, 1), (1.1, 18, 20)])
def test_noise_seldom_fails_the_gate_or_hides_a_regression(here, factor, least, most):
    luck = random.Random(0)
    for night in range(21):
        writer = opened(str(night))
        for loss, latency in ((2, 2), (2.1, 1.5), (2.2, 1.2), (2.4, 1)):
            latency *= factor if night else 1
            add(
                writer,
                loss=[luck.gauss(loss, 0.005 * loss) for _ in range(3)],
                latency=[luck.gauss(latency, 0.02 * latency) for _ in range(3)],
            )
        writer.close("finished", None)
    verdicts = [nas.load(str(night)).check(against="0").verdict for night in range(1, 21)]
    assert least <= verdicts.count("fail") <= most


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
