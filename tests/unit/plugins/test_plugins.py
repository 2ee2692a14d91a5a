import json
import math
import random
import sys
import textwrap
from contextlib import nullcontext
from dataclasses import replace

import pytest
from searching import PLUGIN, cli, cli_json, toy_spec
from shapes import uniform

import nas
from nas.engine.measure.sandbox import Sandbox
from nas.plugins import registry
from nas.plugins.fingerprint import code_fingerprint
from nas.plugins.registry import Registry


def listed(*depths):
    return {"kind": "list", "shapes": [uniform(depth).to_dict() for depth in depths]}


def test_each_way_of_going_wrong_costs_one_measurement(here):
    (here / "objectives.py").write_text(
        textwrap.dedent("""
        import os, sys, time
        import nas

        @nas.objective(timeout=3, goal="max")
        def moody(candidate):
            print("chatter")
            match candidate.shape.depth:
                case 2: return 1 / 0
                case 3: time.sleep(600)
                case 4: os._exit(7)
                case 5: sys.exit("enough")
                case 6: return float("nan")
                case 7: return "12"
                case 8: raise nas.Infeasible("too deep")
            return candidate.shape.depth
        """)
    )
    spec = {"plugins": "objectives.py", "objectives": ["kv_cache", "moody"], "space": listed(*range(1, 10))}
    search = nas.search(spec, progress=False)
    trials = {trial.shape.depth: trial for trial in search.trials()}
    causes = ["ZeroDivisionError", "timed out after 3 s", "status 7", "enough", "returned nan", "a str"]
    for depth, cause in enumerate(causes, 2):
        assert trials[depth].state == "failed" and cause in trials[depth].reason
        assert trials[depth].metrics["kv_cache"].value > 0
    assert (trials[8].state, trials[8].reason) == ("infeasible", "moody: too deep")
    assert {trial.shape.depth for trial in search.front()} == {1, 9}
    story = trials[2].failures[0]["traceback"]
    assert "objectives.py" in story and "return 1 / 0" in story and "measure.py" not in story


def test_an_objective_from_a_script_reaches_another_process(here):
    scale = 3

    @nas.objective(unit="MB", metrics={"layers": ("", "max")})
    def scaled(candidate):
        return nas.Measurement(
            scale * candidate.options["per_layer"] * candidate.shape.depth,
            metrics={"layers": candidate.shape.depth},
        )

    spec = {"objectives": [scaled, "scaled.layers"], "limits": "scaled < 0.02GB", "space": listed(1, 2, 4)}
    search = nas.search(spec | {"objective": {"scaled": {"per_layer": 2}}}, progress=False)
    assert [trial.metrics["scaled"].value for trial in search.front()] == [6, 12]
    assert search.pick(weights={"layers": 1}).shape.depth == 2
    assert search.pick(where="scaled<=6000kB").shape.depth == 1


def test_plugins_from_an_installed_package(inline, here, monkeypatch):
    (here / "their_package.py").write_text("import nas\n@nas.objective\ndef tall(c): return c.shape.depth\n")
    (here / "theirs-1.0.dist-info").mkdir()
    (here / "theirs-1.0.dist-info/METADATA").write_text("Name: theirs\nVersion: 1.0\n")
    (here / "theirs-1.0.dist-info/entry_points.txt").write_text(
        "[nas.objectives]\ntall = their_package:tall\nloss = their_package:tall\nbroken = absent:x\n"
    )
    monkeypatch.syspath_prepend(here)
    monkeypatch.setattr(registry, "_installed", registry._installed.__wrapped__)
    origins = {each["name"]: each["origin"] for each in cli_json("objectives")["objectives"]}
    assert (origins["tall"], origins["loss"], origins["broken"]) == ("theirs", "aspect-nas", None)
    assert nas.search({"objectives": ["tall"], "space": listed(3, 2)}, progress=False).pick().shape.depth == 2


def test_a_tracked_objective_that_fails_leaves_the_trial_complete(inline):
    @nas.objective
    def shaky(candidate):
        return 1 / (candidate.shape.depth - 1)

    front = nas.search(
        {"objectives": ["kv_cache"], "track": ["shaky"], "space": listed(1, 2)}, progress=False
    ).front()
    assert front[0].shape.depth == 1 and front[0].failures[0]["metric"] == "shaky"
    assert any("shaky failed on trial" in warning for warning in front.warnings)


def test_failing_alike_stops_early_and_goes_on_once_mended(inline, here):
    spec = toy_spec(run={"trials": 9})
    (here / "toy.py").write_text(PLUGIN.replace("candidate.seed", "candidate.sede"))
    with pytest.raises(
        nas.NasError, match=r"(?s)first 3 measurements of quality all failed alike.*toy\.py.*sede"
    ):
        nas.search(spec, progress=False)
    assert nas.load("toy").state == "failed" and len(inline.measured("quality")) == 3
    (here / "toy.py").write_text(PLUGIN)
    assert nas.resume("toy", progress=False).summary()["counts"]["complete"] == 9


def test_failures_are_taken_again_when_asked_or_mended_in_the_spec(inline, here):
    @nas.objective(expensive=True)
    def fragile(candidate):
        if candidate.shape.depth > 1 and not (here / "mended").exists():
            raise OSError("no space left")
        return candidate.shape.depth / candidate.options["scale"]

    spec = {"name": "s", "objectives": [fragile], "space": listed(1, 2)}
    assert nas.search(spec, progress=False).summary()["counts"]["failed"] == 2
    spec["objective"] = {"fragile": {"scale": 1}}
    assert nas.search(spec, progress=False).summary()["counts"]["failed"] == 1
    with pytest.raises(nas.BadInput, match="taken"):
        nas.search(spec | {"objective": {"fragile": {"scale": 2}}}, progress=False)
    (here / "mended").touch()
    assert nas.resume("s", progress=False).summary()["counts"]["failed"] == 1
    assert nas.resume("s", retry=True, progress=False).summary()["counts"]["complete"] == 2


@pytest.mark.parametrize("works", [True, False])
def test_a_slow_objective_of_the_shape_is_not_asked_about_the_whole_space(inline, monkeypatch, works):
    monkeypatch.setattr("nas.engine.plan.candidate_filter._FILTER_SECONDS", 0)
    asked = []

    @nas.objective
    def slow(candidate):
        return 1 / works

    real = Sandbox.measure
    monkeypatch.setattr(Sandbox, "measure", lambda *each: asked.append(each) or real(*each))
    with nullcontext() if works else pytest.raises(nas.NasError, match="failed alike"):
        assert (
            len(
                nas.search(
                    {"objectives": [slow], "run": {"sampler": "random"}}, trials=5, progress=False
                ).trials()
            )
            == 5
        )
    assert len(asked) < 20


def test_old_values_stay_if_their_replacement_fails(inline, here):
    search = nas.search(toy_spec(space=listed(1, 2, 3)), progress=False)
    before = search.trials().to_dict()
    (here / "toy.py").write_text(PLUGIN.replace("candidate.seed", "candidate.sede"))
    with pytest.raises(nas.NasError, match="sede"):
        search.evaluate("quality", replace=True, progress=False)
    assert search.trials().to_dict() == before and len(search.summary()["front"]) == 3


def test_a_plugins_prints_stay_out_of_the_results(inline, here):
    (here / "spec.json").write_text(json.dumps(toy_spec(space=listed(1))))
    (here / "toy.py").write_text(
        "print('loading')\n" + PLUGIN.replace("    luck =", "    print(1)\n    luck =")
    )
    assert len(cli_json("search", "spec.json")["trials"]) == 1


@pytest.mark.parametrize(
    ("file", "old", "new", "said"),
    [
        ("toy.py", "10 / candidate", "11 / candidate", "quality: its code has changed"),
        ("toy.py", 'unit="nats"', 'unit="nats", version=2', "quality: its version has changed"),
        ("table.txt", "1", "2", "quality: its input table.txt has changed"),
    ],
)
def test_a_changed_objective_never_mixes_with_old_values(inline, here, file, old, new, said):
    spec = toy_spec(space=listed(1, 2), objective={"quality": {"inputs": ["table.txt"]}})
    (here / "table.txt").write_text("1")
    nas.search(spec, progress=False)
    (here / file).write_text((here / file).read_text().replace(old, new))
    with pytest.raises(nas.BadInput, match=said):
        nas.resume("toy", trials=9, progress=False)
    inline.jobs.clear()
    nas.search(spec, name="next", progress=False)
    assert len(inline.measured("quality")) == 6 and not inline.measured("slowness")


SOURCE = """
import functools, threading
import nas
import neighbour

RATE, UNUSED, LOCK = 2, 5, threading.Lock()

def doubled(function):
    @functools.wraps(function)
    def wrapper(depth):
        return 2 * function(depth)
    return wrapper

class Table:
    _BASE = 7
    @functools.cached_property
    def base(self):
        return self._BASE + 0

@functools.cache
@doubled
def helper(depth):
    return RATE * depth + neighbour.offset() + Table().base

@nas.objective
def cost(candidate):
    with LOCK:  # a comment
        return helper(candidate.shape.depth)
"""


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("# a comment", "", False),
        ("= 2, 5", "= 2, 6", False),
        ("import nas", "import nas\n\n\ndef other(): pass", False),
        ("= 2, 5", "= 3, 5", True),
        ("RATE * depth", "RATE + depth", True),
        ("return 1", "return 2", True),
        ("FAR = 4", "FAR = 5", True),
        ("2 * function", "3 * function", True),
        ("_BASE = 7", "_BASE = 8", True),
        ("_BASE + 0", "_BASE + 1", True),
    ],
)
def test_the_fingerprint_follows_the_code_that_is_used(here, monkeypatch, old, new, matters):
    monkeypatch.setattr(sys, "path", list(sys.path))
    prints = []
    for change in (("", ""), (old, new)):
        (here / "neighbour.py").write_text("import distant\ndef offset(): return 1".replace(*change))
        (here / "distant.py").write_text("FAR = 4".replace(*change))
        (here / "plugin.py").write_text(SOURCE.replace(*change))
        prints.append(
            code_fingerprint(Registry([here / "plugin.py"]).find("objective", "cost").plugin.function)
        )
    del sys.modules["neighbour"], sys.modules["distant"]
    assert (prints[0] != prints[1]) == matters


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("def f(:", "line 1"),
        ("import nas\nimport absent_module", "line 2.*absent_module"),
        ("x = 1", "defines no plug-in"),
    ],
)
def test_a_plugin_file_that_cannot_be_loaded(here, text, cause):
    (here / "bad.py").write_text(text)
    with pytest.raises(nas.BadInput, match=f"bad.py.*{cause}"):
        nas.search({"plugins": ["bad.py"]}, progress=False)


def test_what_each_kind_of_objective_is_given(inline):
    @nas.objective(needs="export")
    def exported(candidate):
        return float(
            nas.load_shape(candidate.export) == candidate.shape
            and (candidate.export / "model.safetensors").exists()
        )

    @nas.objective(needs="model")
    def built(candidate):
        return sum(each.numel() for each in candidate.model.parameters())

    @nas.objective(needs="trained")
    def vandal(candidate):
        candidate.trained.unembedding.data.zero_()
        return len(candidate.trained.unembedding)

    @nas.objective(needs="trained")
    def witness(candidate):
        return candidate.trained.unembedding.abs().sum()

    shape = uniform(1, vocab=1000)
    spec = {"objectives": [exported, built, vandal, witness], "proxy": {"tokens": 2048}}
    metrics = (
        nas.search(spec | {"space": {"kind": "list", "shapes": [shape.to_dict()]}}, progress=False)
        .pick()
        .metrics
    )
    assert [metrics[name].value for name in ("exported", "built", "vandal")] == [1, shape.params.total, 256]
    assert metrics["witness"].value > 0 and [len(job.requests) for job in inline.jobs] == [1, 1, 2]


def test_the_lists_show_units_options_and_knobs(here):
    assert "seconds = 0.3" in cli("objectives").stdout
    spaces = {each["name"]: each for each in cli_json("spaces", "--budget", "350M")["spaces"]}
    assert spaces["aspect"]["knobs"]["head_dim"] == "64" and spaces["list"]["options"] == ["shapes"]


def test_the_test_kit_passes_good_plugins_and_names_what_is_wrong_with_others(here):
    @nas.objective
    def good(candidate):
        return candidate.shape.depth

    assert [each.value for each in nas.testing.check_objective(good)] == [2, 3]
    for function, cause in [
        (lambda candidate: random.random(), "is exact, but gave"),
        (lambda candidate: math.inf, "returned inf"),
        (lambda candidate: candidate.trained, 'needs="trained"'),
    ]:
        with pytest.raises(AssertionError, match=cause):
            nas.testing.check_objective(replace(good, function=function))

    class Fixed:
        def knobs(self, budget):
            return {"depth": [1, 4]}

        def build(self, values, budget):
            return uniform(values["depth"])

    assert nas.testing.check_space(Fixed, uniform(3).params.total) == [uniform(3)]
    with pytest.raises(AssertionError, match="no values"):
        nas.testing.check_space(Fixed)


def test_declarations_that_could_not_work_are_refused(inline):
    @nas.objective(options={"timeout": 3})
    def patient(candidate):
        return 1

    with pytest.raises(nas.BadInput, match="its own use for timeout"):
        nas.search({"objectives": [patient]})
    with pytest.raises(nas.BadInput, match="log scale starts above zero"):
        nas.Range(0, 8, log=True)
