"""What must hold of a search after any fault, checked from its raw rows."""

from collections import defaultdict
from statistics import fmean

from databases import execute
from searching import brute_force_front

import nas


def measurements(database):
    return set(execute(database, "SELECT id, key, state, value FROM nas_measurements"))


def audit(database, name, trials, earlier=frozenset()):
    """The search has finished with so many trials, and still has the `earlier` measurements."""
    search = nas.load(name, db=database)
    assert search.state == "finished"
    ours = f"search_id = (SELECT id FROM nas_searches WHERE name = '{name}')"
    states = dict(execute(database, f"SELECT id, state FROM nas_trials WHERE {ours}"))
    assert sorted(states) == list(range(1, trials + 1))
    assert not {"queued", "running"} & set(states.values())

    stored = measurements(database)
    assert earlier <= stored, "a measurement was lost or changed"
    assert len({key for _, key, _, _ in stored}) == len(stored), "a measurement was stored twice"
    assert {id for id, *_ in stored} == {
        id for (id,) in execute(database, "SELECT measurement_id FROM nas_readings")
    }

    values = defaultdict(list)
    for trial, metric, value in execute(
        database,
        "SELECT trial_id, metric, value / coalesce(reference, 1) FROM nas_readings "
        f"JOIN nas_measurements ON id = measurement_id WHERE {ours} AND state = 'ok' "
        f"AND (tokens IS NULL OR tokens = {search.spec.proxy.tokens})",
    ):
        values[trial, metric].append(value)
    points = {
        id: [fmean(values[id, metric]) for metric in search.spec.objectives]
        for id, state in states.items()
        if state == "complete"
    }
    front = execute(database, f"SELECT trial_id FROM nas_front WHERE {ours} AND NOT stock_only")
    assert points and {id for (id,) in front} == brute_force_front(points)
    return search
