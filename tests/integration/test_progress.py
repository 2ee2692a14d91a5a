"""What a search shows while it runs, and the time that it has taken."""

import re
import time
from itertools import pairwise

import known_trainer
import pytest
from searching import brute_force_front, toy_spec

import nas
from nas.client import progress
from nas.engine.events import Progress
from nas.engine.search.progress import ProgressMeter

SPECS = {
    "noisy": lambda: toy_spec(objective={"quality": {"noise": 0.3}}, proxy={"rungs": 2}, run={"trials": 14}),
    "ruled out": lambda: toy_spec(limits=["slowness <= 3ms"]),
    "automatic plan": lambda: known_trainer.spec(run={"compute": "2h"}),
    "exact": lambda: {"objectives": ["flops", "kv_cache"], "run": {"trials": 60}},
}


@pytest.mark.parametrize("kind", SPECS)
def test_progress_never_runs_backwards(inline, pace, kind):
    events = []
    nas.search(SPECS[kind](), progress=events.append)
    events = [event for event in events if event.share is not None]
    phases = [event.phase for event in events]
    assert phases == sorted(phases, key=phases.index)
    for earlier, later in pairwise(events):
        assert earlier.share <= later.share <= 1
        assert earlier.phase != later.phase or earlier.done <= later.done <= later.total
    assert events[0].share < 0.2 and events[-1].share > 0.7
    assert any(event.seconds_left is not None for event in events)


def test_the_time_left_follows_the_pace_since_work_began(monkeypatch):
    now = [0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    meter, limited = ProgressMeter(None), ProgressMeter(100)
    left = []
    for now[0], share, working in ((0, 0, False), (50, 0.1, True), (51, 0.11, True), (80, 0.4, True)):
        left.append([one.advance("Searching", 1, 9, share, working).seconds_left for one in (meter, limited)])
    assert left == [[None, None]] * 3 + [pytest.approx([60, 20])]


def test_a_log_is_never_silent_for_long(monkeypatch, capsys):
    monkeypatch.setattr(progress, "SILENT_SECONDS", 0.01)
    log = ""
    with progress.watching(True) as notify:
        notify(Progress("Searching", 3, 9, running=2, share=0.45, seconds_left=7200))
        while log.count("running") < 2:
            log += capsys.readouterr().err
    assert re.search(r"\[45%, about 2(\.0)? h left\] Searching, with 2 running", log)


def test_time_adds_up_over_extensions(inline):
    first = nas.search(toy_spec(run={"trials": 12}), progress=False).summary()
    extended = nas.resume("toy", trials=13, progress=False).summary()
    again = nas.resume("toy", trials=14, progress=False).summary()
    for key in ("seconds", "compute_seconds"):
        assert 0 < first[key] < extended[key] < again[key]


@pytest.mark.parametrize("sampler", ["auto", "random", "tpe"])
def test_a_large_search_of_exact_objectives_goes_in_batches(inline, database, sampler):
    names = ["flops", "kv_cache", "weight_memory"]
    spec = {"objectives": names, "limits": ["depth>=3"], "budget": {"params": "10M"}}
    found = nas.search(spec | {"run": {"trials": 120, "sampler": sampler}}, progress=False)
    trials = found.trials()
    assert len({trial.shape.id for trial in trials if trial.eligible}) == len(trials) == 120
    assert all(trial.metrics["flops"].value == trial.shape.flops_per_token(1024) for trial in trials)
    points = {trial.id: [trial.metrics[name].value for name in names] for trial in trials}
    assert set(found.summary()["front"]) == brute_force_front(points) and not inline.jobs
