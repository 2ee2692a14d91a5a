"""The same spec and seed give the same shapes on request, and otherwise say when they may not."""

import random

import known_trainer
import pytest
from searching import toy_spec

import nas
from nas.engine.search.history import REUSED, WARM_STARTED


def course(search):
    return [
        (trial.shape.id, trial.state, {name: (one.value, one.n) for name, one in trial.metrics.items()})
        for trial in search.trials()
    ]


def toy(name, sampler="auto", seed=0, **run):
    run |= {"trials": 10, "sampler": sampler}
    return nas.search(toy_spec(name=name, seed=seed, proxy={"rungs": 2}, run=run), progress=False)


@pytest.mark.parametrize("sampler", ["auto", "tpe", "nsga2"])
def test_neither_the_workers_nor_the_database_change_the_course(inline, sampler):
    first = toy("first", sampler, reproducible=True)
    toy("other", "random", seed=1)
    inline.workers, inline.order = 7, random.Random(1)
    again = toy("again", sampler, reproducible=True)
    assert course(again) == course(first) and again.front().reused
    for workers in (1, 2):
        inline.workers = workers
        spec = first.spec.changed({"name": f"fresh-{workers}"})
        assert course(nas.search(spec, fresh=True, progress=False)) == course(first)
    assert not {WARM_STARTED, REUSED} & set(again.front().warnings)


def test_an_interruption_keeps_the_shapes_that_were_started(inline):
    """The later ones may differ, as the sampler fits its model anew."""
    first = toy("first", reproducible=True)
    inline.interrupt_after = len(inline.jobs) + 7
    with pytest.raises(KeyboardInterrupt):
        nas.search(first.spec.changed({"name": "cut"}), fresh=True, progress=False)
    started = len(nas.load("cut").trials())
    ours, theirs = (
        [id for id, *_ in course(search)] for search in (nas.resume("cut", progress=False), first)
    )
    assert started > 3 and ours[:started] == theirs[:started] and len(set(ours)) == 10


def test_a_search_that_learned_from_others_says_so(inline):
    first = toy("first")
    toy("other", "random", seed=1)
    again = toy("again")
    assert [trial[0] for trial in course(again)] != [trial[0] for trial in course(first)]
    assert WARM_STARTED in again.front().notes and WARM_STARTED not in first.front().warnings


@pytest.mark.parametrize(("sampler", "noted"), [("tpe", True), ("random", False)])
def test_reuse_is_noted_if_the_sampler_goes_by_results(inline, sampler, noted):
    _, again = (nas.search(toy_spec(name=name, run={"sampler": sampler}), progress=False) for name in "ab")
    assert "search with --fresh" in again.check(against="a").findings[2]["reason"]
    assert again.front().reused and (REUSED in again.front().notes) == noted


def test_an_automatic_plan_is_reproducible_on_a_machine_of_another_speed(inline, pace):
    def run(name, **run):
        space = {"kind": "aspect"}
        return known_trainer.search(name=name, space=space, run={"compute": "2h", "trials": 6} | run)

    first = run("first", reproducible=True)
    inline.workers, inline.order, pace["flops"] = 1, random.Random(1), 1.5 * pace["flops"]
    assert course(run("reusing", reproducible=True)) == course(first)
    fresh = nas.search(first.spec.changed({"name": "fresh"}), fresh=True, progress=False)
    assert course(fresh) == course(first)
    run("plain")
    assert {WARM_STARTED, REUSED} & set(run("plain-again").front().notes)


def test_extending_an_automatic_plan_renews_its_compute(inline, pace):
    run = {"compute": "2h", "trials": 6, "reproducible": True}
    known_trainer.search(name="first", space={"kind": "aspect"}, run=run)
    for trials in (8, 10):
        extended = nas.resume("first", trials=trials, progress=False)
        assert [trial.state for trial in extended.trials()] == ["complete"] * trials
