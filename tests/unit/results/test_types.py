"""The JSON forms of results, and the flags that they carry, on searches whose figures are set by hand."""

import json

import jsonschema
import pytest
from databases import add, opened
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import nas
from nas.client.local import Local
from nas.results import schemas
from nas.results.front import Answer, Key
from nas.results.query import Query
from nas.results.regression import Tolerances
from nas.serialization import from_json, to_dict, to_json
from nas.service.app import create_app
from nas.service.policy import Policy
from nas.store import Store

FIGURES = [(2, 4), (3, 2), (3.5, 3), (4, 5), (5, 1), (2.5, 6)]


@pytest.fixture
def local(here):
    writer = opened("some", limits=["latency < 5.5ms"])
    for loss, latency in FIGURES:
        add(writer, loss=[loss - 0.01, loss + 0.01], latency=[latency, latency])
    add(writer, "failed")
    add(writer, "stopped", latency=[1, 1])
    writer.close("finished", None)
    return Local(Store())


def test_each_result_matches_its_schema_and_is_read_back(local):
    components = create_app(local.store, Policy.of((), (), None, 1, 1), 0, None, ()).openapi()["components"]
    overview = local.overview("some")
    results = [overview, overview.trials, overview.trials[0], overview.trials[0].metrics["loss"]]
    for result in [*results, local.check("some", [], "some", Tolerances.parse("5%"), False)]:
        name, data = type(result).__name__, json.loads(to_json(result))
        jsonschema.validate(data, {"$ref": f"#/components/schemas/{name}", "components": components})
        assert data.keys() == set(components["schemas"][name]["required"])
        assert data == json.loads(json.dumps(to_dict(result)))
        assert to_json(from_json(type(result), to_json(result))) == to_json(result)
    assert from_json(nas.Trials, to_json(overview.trials)) == overview.trials


def test_keys_that_a_later_service_adds_are_ignored(local):
    trial = local.trial("some", 1)
    data = trial.to_dict() | {"new": 1}
    data["metrics"]["loss"]["new"] = 1
    assert from_json(nas.Trial, json.dumps(data).encode()) == trial


@pytest.mark.parametrize("text", [b"<html>", b"[]", b'{"name": "some"}'])
def test_other_text_is_refused(text):
    with pytest.raises(ValueError, match="validation error"):
        from_json(schemas.Search, text)


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(bound=st.floats(2.1, 6).map(lambda bound: round(bound, 1) + 0.05), depth=st.integers(1, 4))
def test_a_trial_is_eligible_if_it_is_complete_and_meets_every_condition(local, bound, depth):
    with local.store.snapshot("some") as snapshot:
        answer = Answer([snapshot], Query((f"loss < {bound}", f"depth != {depth}")))
        trials = answer.trials([Key(0, id) for id in range(1, 9)])
    expected = [
        loss < bound and latency < 5.5 and trial.shape.depth != depth
        for trial, (loss, latency) in zip(trials, FIGURES, strict=False)
    ]
    assert [trial.eligible for trial in trials] == [*expected, False, False]
