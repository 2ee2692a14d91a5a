"""Searches on hardware that is not here, and the screening of shapes before they are timed."""

from pathlib import Path

import pytest
from searching import SIMULATED_RUNTIME, cli, toy_spec

import nas
from nas.engine.measure.sandbox import Sandbox
from nas.engine.plan.candidate_filter import CandidateFilter
from nas.engine.plan.plan import make_plan
from nas.hardware import machine
from nas.service.policy import Policy
from nas.spec.files import to_toml

BASE = {
    "baseline": "smollm2-135m",
    "budget": {"tokens": "100B"},
    "proxy": {"plan": "none"},
    "run": {"trials": 6},
}
TIMED = f"{SIMULATED_RUNTIME}def seconds(shape, context, phase):\n    return 1e-3 * shape.depth\n"


def search(**spec):
    return nas.search(BASE | spec, progress=False)


def listed(*names):
    return {"kind": "list", "shapes": [nas.load_shape(name).to_dict() for name in names]}


def test_one_search_asks_about_a_board_and_a_gpu(inline):
    found = search(
        objectives=["loss_gap", "latency", "latency@board"],
        track=["prefill", "throughput", "token_cost", "peak_memory.activations", "weight_memory@board"],
        limits=["latency@board <= 12ms"],
        serving={"hardware": "h100", "batch": 8, "price": 2.5},
        profile={"board": {"hardware": "rk3588", "batch": 1}},
    )
    gpu, board = nas.load_cost_model("h100", batch=8, price=2.5), nas.load_cost_model("rk3588")
    assert len(found.front()) > 1 and not inline.jobs
    for trial in found.front():
        figures = {"latency": gpu.latency, "prefill": gpu.prefill, "throughput": gpu.throughput}
        figures |= {"token_cost": gpu.cost, "peak_memory": gpu.memory, "latency@board": board.latency}
        for name, predict in figures.items():
            estimate, figure = trial.metrics[name], predict(trial.shape)
            assert (estimate.value, estimate.low, estimate.high) == (figure.value, figure.low, figure.high)
            assert (estimate.source, estimate.interval) == ("predicted", "prediction")
        assert trial.metrics["latency@board"].value <= 12
        assert trial.metrics["weight_memory@board"].value == board.runtime.weight_bytes(trial.shape)


def test_a_listed_shape_that_does_not_fit_is_infeasible_and_says_what_it_needs(inline):
    spec = {
        "objectives": ["parallel_latency", "active_params"],
        "space": listed("llama-3.1-8b", "mixtral-8x7b"),
    }
    serving = {"hardware": "h100", "batch": 16, "context": 8192}
    found = nas.search(spec | {"serving": serving}, progress=False)
    (large,) = (trial for trial in found.trials() if trial.shape.layers[0].experts > 1)
    assert large.state == "infeasible" and "needs 2 devices" in large.reason and not large.on_front
    assert {
        trial.state
        for trial in nas.search(spec | {"serving": serving | {"devices": 2}}, progress=False).trials()
    } == {"complete"}


def test_a_space_proposes_only_shapes_that_fit_even_if_the_baseline_does_not(inline):
    serving = {"hardware": "l4", "batch": 16, "context": 4096}
    found = search(baseline="llama-3.1-8b", objectives=["loss_gap", "latency"], serving=serving)
    baseline, *others = found.trials()
    assert baseline.state == "infeasible" and "needs 2 devices" in baseline.reason
    assert any("The baseline is infeasible" in text for text in found.front().warnings)
    assert {trial.state for trial in others} == {"complete"} and found.pick().metrics["loss_gap"].value > 0
    with pytest.raises(nas.BadInput, match=r"no shape of the space fits.*needs \d+ devices"):
        search(baseline="llama-3.1-70b", objectives=["loss_gap", "latency"], serving=serving)


def test_a_changed_hardware_file_is_never_mixed_with_the_old_one(inline, here):
    (here / "card.toml").write_text('like = "l4"')
    (here / "spec.toml").write_text(to_toml(BASE | {"objectives": ["loss_gap", "latency"]}))
    result = cli("search", "spec.toml", "--hardware", "card.toml", "--name", "old")
    assert "predicted from its data sheet" in result.stdout
    (here / "card.toml").write_text('like = "l4"\nmemory_bandwidth = "100GB/s"')
    assert "cost_model was" in cli("resume", "old", "--trials", "8").stderr
    new = nas.search("spec.toml", hardware="card.toml", progress=False)
    assert new.trial(1).metrics["latency"].value > 1.2 * nas.load("old").trial(1).metrics["latency"].value


def test_a_finished_search_is_evaluated_on_other_hardware(inline):
    found = search(objectives=["loss_gap", "kv_cache"], space={"kind": "aspect"})
    found.evaluate("latency@cloud", serving={"hardware": "b200", "runtime": "sglang"}, progress=False)
    trial = found.pick()
    assert (
        trial.metrics["latency@cloud"].value
        == nas.load_cost_model("b200", runtime="sglang").latency(trial.shape).value
    )


def test_an_objective_of_ones_own_may_use_the_cost_model(inline):
    @nas.objective(unit="ms")
    def request(candidate):
        prefill, token = (
            candidate.cost_model.prefill(candidate.shape),
            candidate.cost_model.latency(candidate.shape),
        )
        return nas.Figure(
            *(getattr(prefill, end) + 100 * getattr(token, end) for end in ("value", "low", "high")), "ms"
        )

    trial = search(objectives=["loss_gap", "request"], track=["latency"], serving={"hardware": "l4"}).pick()
    estimate = trial.metrics["request"]
    assert (
        estimate.source == "predicted"
        and estimate.low < 100 * trial.metrics["latency"].value < estimate.value
    )


@pytest.mark.parametrize(
    ("objective", "serving", "cause"),
    [
        ("latency", {"runtime": "sglang"}, "only predicted; set serving.hardware"),
        ("latency", {"runtime": "vllm", "quant": "int4"}, "int4 is only predicted"),
        ("latency", {"devices": 2}, "devices is only for predictions"),
        ("latency", {"hardware": "h100", "timings": "t.json"}, "remove one"),
        ("latency", {"hardware": "none.toml"}, "does not exist"),
        ("token_cost", {}, "only predicted"),
        ("token_cost", {"hardware": "h100"}, "set serving.price"),
        ("stopwatch", {"hardware": "h100"}, "cannot be predicted for h100"),
    ],
)
def test_what_cannot_be_predicted_is_refused(here, objective, serving, cause):
    nas.objective(name="stopwatch", needs="model")(lambda candidate: 1.0)
    with pytest.raises(nas.BadInput, match=cause):
        nas.dry_run(BASE | {"objectives": ["loss_gap", objective], "serving": serving}, progress=False)


def test_a_profile_keeps_the_hardware_unless_it_names_a_device():
    base = nas.Spec(serving={"hardware": "h100", "devices": 2, "price": 3, "batch": 4}).serving

    def profile(**keys):
        return base.for_profile(type(base)(**keys)).given()

    assert profile(context=64) == base.given() | {"context": 64}
    assert profile(hardware="l4") == {"hardware": "l4", "batch": 4}
    assert profile(device="cpu") == {"device": "cpu", "batch": 4}


@pytest.mark.parametrize("runtime", [None, "sglang"])
def test_a_profile_keeps_a_runtimes_settings_only_on_hardware_of_the_same_kind(runtime):
    own = {"quant": "fp8", "kv_dtype": "float8"} | ({"runtime": runtime} if runtime else {})
    base = nas.Spec(serving={"hardware": "h100", **own}).serving

    def profile(**keys):
        return base.for_profile(type(base)(**keys)).given()

    assert profile(hardware="b200") == own | {"hardware": "b200"}
    assert profile(hardware="rk3588") == {"hardware": "rk3588"}
    assert ("quant" in profile(device="auto")) == bool(runtime)


def test_parallel_latency_must_fit_on_its_own_devices(inline):
    spec = {"objectives": ["parallel_latency"], "space": listed("llama-3.1-8b", "llama-3.1-70b")}
    spec |= {"serving": {"hardware": "h100", "devices": 8}, "objective": {"parallel_latency": {"tensor": 1}}}
    found = nas.search(spec, progress=False)
    assert ["needs 2 devices" in (trial.reason or "") for trial in found.trials()].count(True) == 1
    assert any("rates of its own options" in text for text in found.front().warnings)


def test_nas_time_refuses_to_stand_in_for_named_hardware(here):
    with pytest.raises(nas.BadInput, match=r"profile\.board: timings on rk3588 are predicted"):
        nas.time_shapes({"profile": {"board": {"hardware": "rk3588"}}}, "t.json", profile="board")


@pytest.mark.parametrize("key", ["hardware", "calibration"])
def test_a_service_reads_no_hardware_file_outside_its_folders(here, key):
    policy = Policy([here], [], {}, 100, 10**12)
    policy.admit(nas.Spec(serving={"hardware": "h100"}))
    for spec in (nas.Spec(serving={key: "../card.toml"}), nas.Spec(profile={"other": {key: "/card.toml"}})):
        with pytest.raises(nas.BadInput, match="outside the service's data folders"):
            policy.admit(spec)


@pytest.fixture
def calibrated(inline, here):
    (here / "timed.py").write_text(TIMED)
    nas.calibrate("simulated", "device.toml", plugins=["timed.py"], progress=False)
    spec = {"plugins": ["timed.py"], "objectives": ["loss_gap", "latency"], "limits": ["latency <= 7ms"]}
    return spec | {"space": {"kind": "aspect"}, "run": {"trials": 8, "sampler": "random"}}


def test_a_calibration_screens_shapes_and_only_measurements_reach_the_front(inline, calibrated):
    def timed_depths(**serving):
        inline.jobs.clear()
        found = search(**calibrated, serving={"runtime": "simulated", **serving}, seed=1)
        for trial in found.front():
            assert trial.metrics["latency"].source == "measured"
            assert trial.metrics["latency"].value == pytest.approx(trial.shape.depth)
        return [trial.shape.depth for trial in found.trials() if not trial.baseline]

    screened, plain = timed_depths(calibration="device.toml"), timed_depths()
    assert 2 * sum(depth > 7 for depth in screened) < sum(depth > 7 for depth in plain)
    assert 7 in screened  # a shape at the limit is timed, not guessed


def test_a_calibration_does_not_screen_by_memory(here):
    (here / "cpu.toml").write_text(to_toml(calibration_of_eager()))
    spec = {
        "objectives": ["latency"],
        "limits": ["peak_memory <= 20MB"],
        "serving": {"calibration": "cpu.toml"},
    }
    plan = make_plan(nas.Spec(**spec), here)
    assert CandidateFilter(plan, Sandbox()).draw(1)  # its tensors take far less than a runtime's reserve


def calibration_of_eager():
    table = {"device": machine.cpu().name, "version": "1", "params": [1, 10**9], "error": 0.03, "drift": 0}
    return {"like": "cpu-core", "calibration": table | {"settings": {"runtime": "eager"}, "constants": {}}}


def test_a_calibration_of_another_device_is_refused(calibrated):
    Path("other.toml").write_text(Path("device.toml").read_text().replace(machine.cpu().name, "Z80"))
    with pytest.raises(nas.BadInput, match="is of simulated on Z80"):
        search(**calibrated, serving={"runtime": "simulated", "calibration": "other.toml"})


def test_the_sampler_expects_a_timing_from_the_cost_model(here):
    plan = make_plan(nas.Spec(objectives=["latency", "throughput"], space={"kind": "aspect"}), here)
    problem = CandidateFilter(plan, Sandbox()).problem(None, tuple)
    shapes = sorted((draw.shape for draw in problem.candidates), key=lambda shape: shape.depth)
    for criterion in problem.criteria:
        shallow, deep = criterion.prior([shapes[0], shapes[-1]])
        assert shallow < deep  # less is better, whatever the goal


def test_a_ladder_predicts_its_proxies_timings_too(inline):
    spec = toy_spec(
        objectives=["loss", "latency"],
        objective={"loss": {"use": "quality"}},
        budget={"params": "1M", "tokens": "100M"},
        proxy={"params": "50k"},
        ladder={"params": ["50k", "100k", "200k"], "tokens": ["64k", "128k"]},
        serving={"hardware": "h100"},
        run={"trials": 3},
    )
    metrics = nas.search(spec, progress=False).pick().metrics
    steps = [estimate for name, estimate in metrics.items() if name.startswith("latency@")]
    assert len(steps) == 3 and {step.source for step in steps} == {"predicted"}
    assert all(step.value < metrics["latency"].value for step in steps)


def test_flags_give_the_devices_and_their_price(inline):
    flags = ["--baseline", "llama-3.1-70b", "--hardware", "h100", "--devices", 4, "--price", "2.5"]
    Path("spec.toml").write_text('objectives = ["token_cost", "kv_cache"]')
    assert cli("search", "spec.toml", "--name", "large", "--trials", 2, *flags).exit_code == 0
    expected = nas.load_cost_model("h100", devices=4, price=2.5).cost(nas.load_shape("llama-3.1-70b"))
    assert nas.load("large").trial(1).metrics["token_cost"].value == pytest.approx(expected.value)
