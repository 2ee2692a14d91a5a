"""What goes to the pool when, as its nodes come and go."""

import time
from types import SimpleNamespace

import pytest
from serving import until

from nas import NasError
from nas.engine.plan.resources import Capacity
from nas.engine.ray.files import mirrored
from nas.engine.search.dispatcher import FIRST_SECONDS, LEAST_SECONDS, MARGIN, Assignment, Deadlines
from nas.engine.search.tracker import AssignmentTracker
from nas.plugins.metric import Outcome
from nas.store import Reading

NODE, HALF, WHOLE = {"CPU": 8, "GPU": 1}, {"CPU": 1, "GPU": 0.5}, {"CPU": 1, "GPU": 1}


@pytest.fixture
def clock(monkeypatch):
    now = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr("nas.engine.search.tracker.time", SimpleNamespace(monotonic=lambda: now.seconds))
    return now


def schedule_of(*requests, growth=()):
    jobs = iter([Assignment([], [], each, alone=False) for each in requests])
    dispatcher = SimpleNamespace(next_assignment=lambda: next(jobs, None), report=lambda _: None)
    return AssignmentTracker(
        dispatcher, Capacity("head:6379", [NODE], [HALF], None, 0, {}, 100, 3, growth), next(jobs)
    )


def test_a_node_that_joins_gets_jobs():
    schedule = schedule_of(*[HALF] * 5)
    assert [bool(schedule.submit(id)) for id in "abc"] == [True, True, False]
    schedule.update_nodes([NODE, NODE])
    assert [bool(schedule.submit(id)) for id in "cde"] == [True, True, False]


def test_a_cluster_that_can_grow_has_jobs_waiting_for_another_node():
    schedule = schedule_of(*[HALF] * 5, growth=[NODE])
    assert [bool(schedule.submit(id)) for id in "abcde"] == [True] * 4 + [False]


def test_small_jobs_do_not_overtake_one_that_waits_for_a_whole_gpu():
    schedule = schedule_of(WHOLE, HALF)
    assert schedule.submit("timing") and not schedule.submit("training")
    schedule.started("timing")
    assert schedule.submit("training")


def test_a_kind_of_node_that_stays_away_ends_the_search(clock):
    (schedule := schedule_of(HALF)).submit("a")
    clock.seconds = 1000
    schedule.update_nodes([NODE])
    clock.seconds = 1099
    schedule.update_nodes([{"CPU": 8}])
    clock.seconds = 1101
    with pytest.raises(NasError, match=r"no node has had 1 CPU \+ 0.5 GPU for 100 s"):
        schedule.update_nodes([{"CPU": 8}])


def test_a_run_counts_as_hung_by_the_pace_of_others():
    deadlines = Deadlines(None, SimpleNamespace(trials=[]))
    assert deadlines.of("loss", 10**10, True, expected=2 * FIRST_SECONDS) > 4 * FIRST_SECONDS
    assert deadlines.of("loss", 1000, True) == FIRST_SECONDS
    deadlines.learn([Reading("loss", 1000, 0, Outcome("ok", 1, seconds=100))])
    assert [deadlines.of("loss", each, True) for each in (4000, 10)] == [MARGIN * 400, LEAST_SECONDS]
    assert deadlines.of("benchmark", 1000, False) == FIRST_SECONDS


def test_a_bucket_keeps_the_old_checkpoint_until_it_has_the_new(tmp_path, monkeypatch):
    monkeypatch.setattr("nas.engine.ray.files.POLL_SECONDS", 0.02)
    events = []
    bucket = SimpleNamespace(
        files=lambda _: ["old"],
        fetch=lambda _, to: to.touch(),
        store=lambda _, name: events.append(f"stored {name}"),
        remove=lambda name: events.append(f"removed {name}"),
    )
    with mirrored(bucket, [""], tmp_path):
        time.sleep(0.1)
        (tmp_path / "old").rename(tmp_path / "new")
        until(lambda: len(events) == 2)
    assert events == ["stored new", "removed old"]
