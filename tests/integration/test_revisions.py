"""Stored values that an earlier version got wrong are never reused, and the right ones still are."""

import json
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from shapes import uniform

import nas
from nas.plugins.metric import Metric
from nas.shape.shrinking import Shrinking

DENSE = uniform(12, 64, 128, 4)
LAYER = DENSE.layers[0]
LOCAL = replace(DENSE, layers=(replace(LAYER, window=256),) * 12)
UNLIMITED = replace(DENSE, layers=(replace(LAYER, window=4096),) * 12)
ROUTED = replace(DENSE, layers=(replace(LAYER, d_ff=32, experts=4, active_experts=2),) * 12)
MIXED = replace(DENSE, layers=(LAYER, ROUTED.layers[0]) * 6)

PLUGIN = """
import nas


@nas.objective(expensive=True, fidelity=True, serving=False, role="quality")
def quality(candidate):
    return 1 + 100 / candidate.proxy_shape.params.total + 1 / candidate.tokens
"""


@pytest.fixture(autouse=True)
def quick(inline, monkeypatch):
    Path("quality.py").write_text(PLUGIN)
    monkeypatch.setattr("nas.model.time_against", lambda *_: nas.model.Timing(1.0, [1.0] * 5, 1.0, 5))


@contextmanager
def first_release():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Metric, "revised", lambda metric, *_: metric)
        patch.setattr(Shrinking, "__call__", Shrinking.evenly)
        patch.setattr("nas.engine.fidelity.scale_windows", lambda shape, *_: shape)
        yield


def spec(name, shapes, objective="quality", baseline=DENSE, **tables):
    Path("baseline.json").write_text(json.dumps(baseline.to_dict()))
    return {
        "name": name,
        "plugins": ["quality.py"],
        "baseline": "baseline.json",
        "objectives": [objective, "params"],
        "space": {"kind": "list", "shapes": [shape.to_dict() for shape in shapes]},
        "proxy": {"params": "60k", "tokens": "2k", "seeds": 1},
        "serving": {"device": "cpu", "runtime": "compiled"},
        "run": {"trials": len({baseline, *shapes}), "sampler": "random"},
    } | tables


def search(*arguments, **tables):
    return nas.search(spec(*arguments, **tables), progress=False)


def reused(found, metric):
    """The shapes whose first measurement came from another search."""
    return {
        trial.shape
        for trial in found.trials()
        if next(run["reused"] for run in found.measurements(trial.id) if run["metric"] == metric)
    }


@pytest.mark.parametrize(
    ("objective", "wrong", "right", "fault"),
    [
        ("quality", LOCAL, [UNLIMITED, ROUTED], "windows were not scaled"),
        ("quality", MIXED, [ROUTED], "did not keep the pattern"),
        ("latency", ROUTED, [LOCAL], "through every expert"),
    ],
)
def test_only_the_wrong_values_are_measured_again(objective, wrong, right, fault):
    with first_release():
        old = search("old", [wrong, *right], objective)
        proxies = [trial.proxy_shape for trial in old.trials()]
    assert [trial.proxy_shape for trial in old.trials()] == proxies
    assert fault in old.front().warnings[0]
    with pytest.raises(nas.BadInput, match=f"wrong values .*{objective}: .*{fault}.* another name"):
        nas.resume("old", trials=9, progress=False)

    new = search("new", [wrong, *right], objective)
    assert reused(new, objective) == {DENSE, *right} and fault not in " ".join(new.front().warnings)
    assert wrong in reused(search("newer", [wrong], objective), objective)
    with pytest.raises(nas.BadInput, match=f"'old' holds wrong values of {objective}"):
        new.front(joint=["old"])


@pytest.mark.parametrize(
    ("baseline", "difference"),
    [(uniform(2, 256, 1024, 4), "shrinking was"), (uniform(12, 128, 256, 4), "only one layer")],
)
def test_a_search_with_one_layer_proxies_goes_on_under_its_own_rule(monkeypatch, baseline, difference):
    """The shallow baseline's proxy has one layer too, so today's rule has another factor."""
    shapes = [uniform(2, 128, d_ff, 4) for d_ff in (256, 1024)]
    proxy = {"params": "80k", "tokens": "2k", "seeds": 1}
    with monkeypatch.context() as patch:
        patch.setattr("nas.engine.plan.plan.MIN_DEPTH", 1)
        old = search("old", shapes, baseline=baseline, proxy=proxy, run={"trials": 2})
    nas.resume("old", trials=3, progress=False)
    new = search("new", shapes, baseline=baseline, proxy=proxy)
    for found, depth in ((old, 1), (new, 2)):
        assert [trial.proxy_shape.depth for trial in found.trials()[1:]] == [depth, depth]
        for trial in found.trials():
            assert trial.metrics["quality"].value == 1 + 100 / trial.proxy_shape.params.total + 1 / 2000
    assert not any("wrong" in warning for warning in old.front().warnings)
    with pytest.raises(nas.BadInput, match=difference):
        new.front(joint=["old"])


def test_a_search_with_right_values_resumes_and_then_measures_as_today():
    with first_release():
        search("old", [LOCAL], run={"trials": 1})
    resumed = nas.resume("old", trials=2, progress=False)
    assert resumed.trial(2).proxy_shape.layers[0].window == 8
    assert not any("wrong" in warning for warning in resumed.front().warnings)
    assert reused(search("new", [LOCAL]), "quality") == {DENSE, LOCAL}


@pytest.mark.parametrize(("objective", "runtime"), [("latency", "eager"), ("peak_memory", "compiled")])
def test_experts_that_ran_eagerly_are_reused(objective, runtime):
    serving = {"device": "cpu", "runtime": runtime, "context": 8}
    with first_release():
        search("old", [ROUTED], objective, serving=serving)
    assert ROUTED in reused(search("new", [ROUTED], objective, serving=serving), objective)


@pytest.mark.parametrize(("objective", "baseline"), [("latency", ROUTED), ("quality", LOCAL)])
def test_nothing_relative_to_a_wrong_reference_is_reused(objective, baseline):
    proxy = {"tokens": "2k", "seeds": 1, "equal": "flops"}
    with first_release():
        search("old", [DENSE], objective, baseline, proxy=proxy)
    assert reused(search("new", [DENSE], objective, baseline, proxy=proxy), objective) == set()


def test_another_serving_context_is_another_proxy_only_for_windows():
    first = search("first", [LOCAL])
    other = search("other", [LOCAL], serving={"context": 2048})
    assert [found.trial(2).proxy_shape.layers[0].window for found in (first, other)] == [8, 4]
    assert reused(other, "quality") == {DENSE}
    with pytest.raises(nas.BadInput, match=r"different values of serving\.context"):
        first.front(joint=["other"])


def test_an_evaluation_replaces_just_the_wrong_values(inline):
    with first_release():
        old = search("old", [ROUTED], "latency")
    with pytest.raises(nas.BadInput, match=r"through every expert.*--replace"):
        old.evaluate(["latency"], progress=False)
    inline.jobs.clear()
    old.evaluate(["latency"], replace=True, progress=False)
    assert {request.shape for request in inline.measured("latency") if request.seed == 0} == {ROUTED}
    assert not any("wrong" in warning for warning in old.front().warnings)


def test_weights_of_an_unscaled_proxy_stay_with_their_search():
    with first_release():
        old = search("old", [LOCAL], "loss", LOCAL)
    new = search("new", [LOCAL], "loss", LOCAL)
    assert old.trial(1).metrics["loss"].value != new.trial(1).metrics["loss"].value
    for found, window in ((old, 256), (new, 8)):
        found.export(found.name, 1, weights=True)
        assert nas.load_shape(found.name).layers[0].window == window
    with pytest.raises(nas.BadInput, match="'old' is from a version in which"):
        nas.fit([new, old])


def test_a_ladders_costs_keep_the_pattern_and_the_served_windows():
    alternating = replace(DENSE, layers=(LOCAL.layers[0], LAYER) * 6)
    ladder = {"params": ["60k", "200k"], "tokens": ["2k"]}
    trial = search("new", [DENSE], baseline=alternating, ladder=ladder, budget={"tokens": "1M"}).trial(1)
    small = trial.proxy_shape
    assert [layer.window for layer in small.layers] == [8, None] * 4
    per_token = small.kv_bytes(1, dtype="float32") / 8
    assert trial.metrics["kv_cache@step1"].value == per_token * 4 * (256 + 1024)


@pytest.mark.parametrize(("shape", "usable"), [(LOCAL, True), (ROUTED, False)])
def test_a_file_of_wrong_timings_is_refused(shape, usable):
    timed = spec("timed", [shape], "latency")
    with first_release():
        nas.time_shapes(timed, "old.json", shapes=1, progress=False)
    nas.time_shapes(timed, "new.json", shapes=1, progress=False)

    def read(file):
        return search(file, [shape], "latency", serving=timed["serving"] | {"timings": file}).front()

    assert not any("wrong" in warning for warning in read("new.json").warnings)
    if usable:
        assert read("old.json").trials
    else:
        with pytest.raises(nas.BadInput, match=r"old\.json .* every expert; time the shapes again"):
            read("old.json")
