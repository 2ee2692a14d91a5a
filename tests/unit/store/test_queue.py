"""The queue of jobs, on SQLite and on PostgreSQL."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from databases import METRICS, add, execute, opened

import nas
from nas.client.local import Local, create_search
from nas.errors import Busy
from nas.store import SearchWriter, Store, queue


@pytest.fixture
def store(database):
    return Store(pooled=True)


def submit(store, name=None, key=None, **keys):
    return create_search(
        store, nas.Spec(name=name, **keys), Path.cwd(), fresh=False, queued=True, key=key
    ).name


def test_each_job_is_claimed_once_and_the_oldest_first(store):
    names = [submit(store, f"job {number}") for number in range(7)]
    assert [each.state for each in nas.searches()] == ["queued"] * 7
    assert queue.claim(store.database).name == names[0]
    with ThreadPoolExecutor(8) as pool:
        claims = list(pool.map(lambda _: queue.claim(store.database), range(8)))
    assert sorted(each.name for each in claims if each) == names[1:]


@pytest.mark.parametrize("how", [{"name": "one"}, {"key": "one"}, {}])
def test_submitting_is_safe_to_retry(store, how):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: submit(store, **how), range(4)))) == 1
    (name,) = store.names()
    SearchWriter(store, *queue.claim(store.database)).close("finished", None)
    assert (submit(store, **how) == name) == bool(how)
    if how:
        with pytest.raises(nas.BadInput, match="taken by another spec"):
            submit(store, **how, seed=1)


def test_a_lease_that_ran_out_is_claimed_again_and_its_old_holder_writes_nothing(store, database):
    submit(store, "job")
    execute(database, "UPDATE nas_searches SET owner = 'elsewhere 1 a', lease_until = 1e12")
    old = SearchWriter(store, "job", "elsewhere 1 a")
    assert queue.claim(store.database) is None
    old._closed.set()  # as if its machine were cut off
    execute(database, "UPDATE nas_searches SET lease_until = 0")
    assert queue.claim(store.database).name == "job"
    with pytest.raises(Busy, match="taken over"):
        add(old)


def test_a_job_that_keeps_dying_is_given_up_unless_it_gets_somewhere(store):
    submit(store, "job")
    for attempt in range(queue.ATTEMPTS + 2):
        claim = queue.claim(store.database)
        if attempt == 1:
            writer = SearchWriter(store, *claim)
            writer.define(METRICS["loss"], {})
            add(writer, loss=[1])
            writer.close("interrupted", None, over=False)
        queue.release(store.database, claim, interrupted=False)
        assert nas.load("job").state == "queued"
    assert queue.claim(store.database) is None
    with pytest.raises(nas.NasError, match="died 5 times"):
        nas.load("job").wait()


def test_a_cancelled_job_does_not_start_until_it_is_resumed(store):
    search = nas.load(submit(store, "job"))
    assert search.cancel().state == "cancelled" and queue.claim(store.database) is None
    Local(store).push("job", {})
    claim = queue.claim(store.database)
    queue.cancel(store.database, "job")
    queue.release(store.database, claim, interrupted=False)  # its process died before it heard of that
    assert queue.claim(store.database) is None and search.state == "cancelled"


def test_a_search_has_one_job_at_a_time(store):
    local = Local(store)
    local.push(submit(store, "job"), {})
    with pytest.raises(Busy, match="another job"):
        local.push("job", {"trials": 30})
    nas.delete("job")
    assert queue.claim(store.database) is None


def test_a_run_in_the_foreground_ends_a_job_that_it_has_done(store):
    search = nas.load(submit(store, "job"))
    SearchWriter(store, "job").close("finished", None)
    assert search.wait(1).state == "finished" and queue.claim(store.database) is None


def test_a_failed_extension_is_no_success(store):
    opened("job").close("finished", None)
    search, local = nas.load("job"), Local(store)
    local.push("job", {"trials": 30})
    SearchWriter(store, *queue.claim(store.database)).close(
        None, None, nas.BadInput("the corpus has changed")
    )
    with pytest.raises(nas.BadInput, match="corpus"):
        search.wait()
    assert search.state == "finished" and search.check().verdict == "inconclusive"


def test_a_resumption_is_not_lost_to_a_cancellation(store):
    search, local = nas.load(submit(store, "job")), Local(store)
    claim = queue.claim(store.database)
    local.cancel("job")
    with pytest.raises(Busy, match="being cancelled"):
        local.push("job", {})
    queue.release(store.database, claim, interrupted=False)
    local.push("job", {})
    assert queue.claim(store.database) and search.summary()["active"]
