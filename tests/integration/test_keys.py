"""A setting that a later version adds must leave stored measurements and searches usable."""

from dataclasses import dataclass

import pytest
from searching import toy_spec

import nas

SPEC = {"track": ["latency"], "objective": {"latency": {"seconds": 0}}, "serving": {"context": 8}}


def add_settings(monkeypatch, **values):
    """As if Serving and Proxy had each gained a field, and a spec had set it to these values."""

    @dataclass(frozen=True, repr=False)
    class Serving(nas.Serving):
        sparsity: str | None = None

    @dataclass(frozen=True, repr=False)
    class Proxy(nas.Proxy):
        dropout: float = 0.0

        def __post_init__(self):
            vars(self)["dropout"] = values.get("dropout", 0.0)

    monkeypatch.setattr(
        "nas.spec.schema.Serving", lambda **given: Serving(**given, sparsity=values.get("sparsity"))
    )
    monkeypatch.setattr("nas.engine.plan.plan.Proxy", Proxy)
    return Serving, Proxy


def test_a_new_field_at_its_default_changes_no_key(inline, monkeypatch):
    first = nas.search(toy_spec(**SPEC, run={"trials": 2}), progress=False).summary()
    Serving, Proxy = add_settings(monkeypatch)
    assert nas.resume("toy", trials=3, progress=False).summary()["state"] == "finished"

    inline.jobs.clear()
    again = nas.search(toy_spec(**SPEC, name="again", run={"trials": 2}), progress=False).summary()
    assert not inline.jobs and again["reused"] == first["measurements"] > 0
    # Plug-in fingerprints hold these.
    assert repr(Serving()) == repr(nas.Serving()) and repr(Proxy()) == repr(nas.Proxy())


@pytest.mark.parametrize(
    ("values", "words"),
    [({"sparsity": "2:4"}, "sparsity was not set, and is 2:4"), ({"dropout": 0.1}, "dropout was not set")],
)
def test_a_new_field_with_another_value_is_in_the_key(inline, monkeypatch, values, words):
    nas.search(toy_spec(**SPEC, run={"trials": 2}), progress=False)
    add_settings(monkeypatch, **values)
    with pytest.raises(nas.BadInput, match=words):
        nas.resume("toy", trials=3, progress=False)


def test_a_timings_file_serves_until_a_new_field_is_set(inline, monkeypatch):
    spec = {"objectives": ["latency", "flops"], "objective": SPEC["objective"], "serving": SPEC["serving"]}
    nas.time_shapes(spec, "timings.json", shapes=2, progress=False)
    spec["serving"] = {"context": 8, "timings": "timings.json"}
    add_settings(monkeypatch)
    assert nas.search(spec, progress=False).front()
    add_settings(monkeypatch, sparsity="2:4")
    with pytest.raises(nas.BadInput, match="timed with sparsity = None, and the spec has 2:4"):
        nas.search(spec, progress=False)
