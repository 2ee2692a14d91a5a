"""A third party's runtime drives searches and `nas time`."""

import json
import sys
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import numpy_runtime
import pytest
from packages import install
from searching import cli, cli_json, run, toy_spec
from shapes import uniform, varying

import nas
from nas.engine.measure.run import measure
from nas.engine.plan.plan import make_plan

SOURCE = Path(numpy_runtime.__file__).read_text()
SERVING = {"runtime": "numpy", "device": "cpu", "context": 16}
SHAPES = [uniform(1), uniform(4), varying()]
QUICK = {name: {"seconds": 0} for name in ("latency", "prefill", "throughput")}


@pytest.fixture
def installed(here):
    """Its `undo()` uninstalls the package."""
    points = "[nas.runtimes]\nnumpy = nas_numpy:NumPy\ntraced = nas_numpy:TracedNumPy\n"
    with pytest.MonkeyPatch.context() as patch:
        install(patch, here / "site", "nas-numpy", points, {"nas_numpy": SOURCE})
        yield patch


def spec(objectives=("quality", "latency", "kv_cache"), shapes=SHAPES, serving=None, **changes):
    space = {"kind": "list", "shapes": [shape.to_dict() for shape in shapes]}
    serving = SERVING | (serving or {})
    return toy_spec(objectives=objectives, space=space, serving=serving, objective=QUICK, **changes)


def test_a_search_is_served_by_the_runtime_and_opens_without_it(inline, installed):
    tracked = ["prefill", "throughput", "weight_memory", "peak_memory", "flops"]
    search = nas.search(spec(track=tracked, serving={"runtime": "traced"}), progress=False)
    shallow, deep, refused = ({trial.shape: trial for trial in search.trials()}[shape] for shape in SHAPES)

    assert (refused.state, refused.reason) == (
        "infeasible",
        "kv_cache: traced cannot run it: its widths vary",
    )
    assert {request.shape for request in inline.measured("quality")} == {shallow.shape, deep.shape}
    for name in ("latency", "prefill", "peak_memory"):
        assert shallow.metrics[name].value < deep.metrics[name].value
    assert shallow.metrics["throughput"].value > deep.metrics["throughput"].value
    assert deep.metrics["kv_cache"].value == deep.shape.kv_bytes(16, 1, "float16")
    model = numpy_runtime.Model(deep.shape)
    arrays = [
        model.embedding,
        model.unembedding,
        *(matrix for block in model.blocks for matrix in block.values()),
    ]
    assert deep.metrics["weight_memory"].value == sum(array.nbytes for array in arrays)
    assert any("NumPy is no server" in warning for warning in search.trials().warnings)

    for name, estimate in deep.metrics.items():
        expected = None if name.partition(".")[0] in ("quality", "flops") else np.__version__
        assert estimate.conditions.get("runtime_version") == expected and "torch" not in estimate.conditions

    front = cli_json("front", "toy")
    installed.undo()
    assert cli_json("front", "toy") == front and front["trials"]
    assert nas.load("toy").pick(weights={"latency": 1}).shape == shallow.shape
    assert "unknown runtime 'traced'" in cli("resume", "toy", "--trials", 9).stderr


def test_nas_time_needs_the_runtime_and_the_search_that_reads_its_file_does_not(inline, installed, here):
    carried = spec(["quality", "latency@phone"]) | {
        "serving": {},
        "profile": {"phone": SERVING | {"timings": "phone.json"}},
    }
    (here / "spec.json").write_text(json.dumps(carried))
    done = run("time", "spec.json", "--profile", "phone", "--to", "phone.json")
    assert done.returncode == 0 and "numpy cannot run it: its widths vary" in done.stderr
    conditions = json.loads((here / "phone.json").read_text())["objectives"]["latency"]["conditions"]
    assert (conditions["runtime"], conditions["runtime_version"]) == ("numpy", np.__version__)

    installed.undo()
    trials = nas.search(carried, progress=False).trials()
    assert {trial.shape for trial in trials} == set(SHAPES[:2])
    assert all(trial.metrics["latency@phone"].conditions["runtime"] == "numpy" for trial in trials)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("np.__version__", "open('version').read()", "runtime_version was 1, and is 2"),
        ("np.exp(-gate)", "np.exp(-2 * gate)", "runtime_code was"),
    ],
)
def test_values_from_another_version_of_a_runtime_in_a_file_are_not_mixed(inline, here, old, new, reason):
    source = SOURCE.replace("np.__version__", "open('version').read()")
    (here / "mine.py").write_text(source)
    (here / "version").write_text("1")
    mine = spec(["latency", "kv_cache"], serving={"runtime": "num_py"}, plugins=["mine.py"])
    assert len(nas.search(mine, progress=False).front()) == 1
    (here / "mine.py").write_text(source.replace(old, new))
    (here / "version").write_text("2" if "version" in reason else "1")
    with pytest.raises(nas.BadInput, match=reason):
        nas.resume("toy", trials=9, progress=False)


def test_a_runtime_from_a_script_reaches_another_process_without_torch(here):

    @nas.runtime
    class Counting(nas.Runtime):
        """Each layer takes a millisecond on its own clock."""

        now = 0.0

        def version(self):
            return "1"

        def prepare(self, shape):
            assert "torch" not in sys.modules
            return SimpleNamespace(shape=shape)

        def step(self, model, phase):
            def run():
                self.now += model.shape.depth / 1000

            return run

        def clock(self):
            return self.now

    counted = spec(["latency"], serving={"runtime": "counting"}, plugins=[])
    nas.time_shapes(counted, to="counted.json", progress=False)
    for entry in json.loads((here / "counted.json").read_text())["shapes"]:
        depth = nas.Shape.from_dict(entry["shape"]).depth
        assert [reading["value"] for reading in entry["readings"]["latency"]] == pytest.approx([depth] * 2)
    with pytest.raises(nas.BadInput, match="counting is defined in this script"):
        nas.search(counted, detach=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"serving": {"runtime": "eagre"}}, "serving.runtime: unknown runtime 'eagre'; did you mean 'eager'"),
        (
            {"objectives": ["params"], "serving": {"runtime": "x"}},
            "choose from compiled, eager, graph, llama.cpp, numpy, onnxruntime, rkllm, sglang, tensorrt-llm",
        ),
        (
            {"profile": {"phone": {"runtime": "nmpy"}}},
            "profile.phone.runtime: unknown runtime 'nmpy'; did you",
        ),
        ({"serving": {"batch": 2}}, "runtime numpy: it serves one sequence at a time"),
        ({"track": ["peak_memory"]}, "runtime numpy: it cannot measure peak_memory"),
        (
            {"shapes": [varying()]},
            "runtime numpy: it cannot run the reference .*: its widths vary",
        ),
    ],
)
def test_what_a_runtime_cannot_do_is_refused_before_the_search(inline, installed, changes, message):
    with pytest.raises(nas.BadInput, match=message):
        nas.search(spec(**changes), progress=False)
    assert not inline.jobs


def test_a_worker_with_another_version_says_so(installed, here, monkeypatch):
    plan = make_plan(nas.Spec(**spec()), here)
    monkeypatch.setattr(np, "__version__", "0.1")
    outcome = measure(plan.request(plan.objectives["latency"], SHAPES[0], seed=0))
    assert (
        outcome.state == "failed"
        and f"has numpy 0.1, and the search uses {version('numpy')}" in outcome.error
    )


def test_other_objectives_still_get_a_pytorch_model(installed):
    @nas.objective(needs="model")
    def weights(candidate):
        return sum(weight.numel() for weight in candidate.model.parameters())

    candidate = nas.testing.candidate(weights, varying(), serving=SERVING)
    assert weights(candidate) == varying().params.total
    with pytest.raises(nas.BadInput, match="only an objective with runtime_method"):
        candidate.runtime.version()


def test_a_stand_in_is_chosen_by_the_runtimes_sizes(inline, installed):
    shape = uniform(4)
    size = 4 * (shape.params.total - 9 * shape.d_model) + shape.kv_bytes(16, 1, "float16")
    for memory, source in ((size, "measured"), (size - 1, "predicted")):
        sized = spec(["latency"], [shape], {"memory": memory}, name=source)
        assert nas.search(sized, progress=False).pick().metrics["latency"].source == source


@pytest.mark.parametrize("runtime", ["eager", "compiled"])
def test_pytorchs_version_is_in_the_keys_of_timings_only(here, runtime):
    plan = make_plan(nas.Spec(**spec(serving={"runtime": runtime})), here)
    settings = {"device", "dtype", "kv_dtype", "batch", "context", "runtime", "threads"}
    size, timing = (plan.objectives[name].metric.conditions for name in ("kv_cache", "latency"))
    assert size.keys() == settings and timing["torch"] == version("torch")
    assert timing.keys() - settings == {"hardware", "torch", "python", "reference", "options"}
