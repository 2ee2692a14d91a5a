"""Plans for GPUs: for a pool that the spec describes, and for one that is declared to be here."""

import json
from pathlib import Path

import pytest
from corpora import prose
from searching import cli, cli_json
from shapes import uniform

import nas
from nas.engine.plan import dry_run, workers
from nas.engine.plan.plan import make_plan
from nas.engine.plan.planner import MUON_SHARE
from nas.hardware import machine
from nas.plugins.metric import Outcome
from nas.plugins.revisions import faults
from nas.service.policy import Policy
from nas.settings import Proxy
from nas.spec import Spec, validate
from nas.training.costs import rate_scale

H100 = machine.Device("NVIDIA H100 80GB HBM3", 85 * 10**9)
GAP = {
    "baseline": "smollm2-135m",
    "objectives": ["loss_gap", "latency", "kv_cache"],
    "budget": {"tokens": "600B"},
    "space": {"kind": "aspect"},
    "data": {"path": "text.txt"},
    "run": {"hardware": "h100", "gpus": 8, "compute": "20h"},
}
MANUAL = {
    "objectives": ["loss", "kv_cache"],
    "budget": {"params": "1B"},
    "space": {"kind": "aspect"},
    "data": {"path": "text.txt"},
    "proxy": {"params": "150M", "tokens": "3B", "context": 2048, "batch_tokens": 2**19},
    "run": {"hardware": "h100", "workers": 8, "compute": "20h"},
}
OWN = {"objective.loss": {"use": "command", "argv": ["{python}"]}}
LISTED = {"space": {"kind": "list", "shapes": [uniform(depth).to_dict() for depth in (1, 2)]}}


@pytest.fixture(autouse=True)
def project(inline, monkeypatch):
    Path("text.txt").write_text(prose(2_000_000))
    monkeypatch.setattr(dry_run, "_MAX_COUNTED", 20)
    monkeypatch.setattr(machine, "gpus", lambda: ())


@pytest.fixture
def gpu_here(project, monkeypatch):
    monkeypatch.setattr(machine, "gpus", lambda: (H100,))
    monkeypatch.setattr(machine, "cores", lambda: 16)


def spec_of(base, changes=None):
    return validate(Spec, base).changed(changes or {})


def planned(base, changes=None, **options):
    return make_plan(spec_of(base, changes), Path.cwd(), **options)


def estimate(base, changes=None):
    return nas.dry_run(spec_of(base, changes), progress=False)


def test_a_laptop_plans_for_the_pool_with_the_text_that_it_has_and_with_enough():
    Path("spec.json").write_text(json.dumps(GAP | {"serving": {"runtime": "vllm"}}))  # which is not installed
    found = cli_json("search", "spec.json", "--dry-run")
    text, cost, larger = found["text"], found["cost"], found["with_enough_text"]
    assert (
        text["needed"]
        <= text["available"]
        < 1e8
        < text["wanted"]
        == larger["plan"]["steps"][-1]["tokens"][-1]
    )
    assert (cost["hardware"], cost["gpus"], cost["allowed"]) == ("h100", 8, 72_000) and cost["gpu_hours"] < 5
    assert larger["cost"]["gpu_hours"] == pytest.approx(20, rel=0.01) and larger["cost"]["mode"] == "compiled"
    assert 72_000 / 8 <= larger["cost"]["wall"] < 72_000 / 2
    assert 2**30 < larger["memory"]["job"] < larger["memory"]["gpu"] == 85e9
    assert max(larger["plan"]["detectable_gap"], found["detectable_gap"]) < found["prior_gap"]
    table = " ".join(cli("search", "spec.json", "--dry-run").stdout.split())
    for words in ("GPU-hours, of the 20 h allowed", "on 8 x h100", "With more text", "limits the proxies"):
        assert words in table


def test_a_manual_plan_hears_that_its_text_and_its_compute_are_too_small():
    found = estimate(MANUAL)
    tokens = sum(phase["tokens"] for phase in found["phases"].values())
    flops = 3 * nas.Shape.from_dict(found["proxy"]).flops_per_token(2048) * tokens
    assert 0.25 < flops / (3600 * found["cost"]["gpu_hours"]) / 989e12 < 0.6
    assert (
        found["text"]["needed"] == 3e9 and found["memory"]["job"] < 0.7 * 85e9 and found["cost"]["gpus"] == 8
    )
    repeats, overrun = found["notes"]
    assert "A run of 3B tokens reads the corpus" in repeats and "run.compute is 20 h" in overrun
    slower = estimate(MANUAL, {"run.hardware": "a100-40gb", "run.workers": 1})["cost"]
    assert 2 < slower["gpu_hours"] / found["cost"]["gpu_hours"] < 4 and slower["wall"] == slower["seconds"]


def test_a_manual_plan_hears_that_the_default_batch_leaves_the_gpu_idle():
    small = MANUAL | {"proxy": {"params": "30M", "tokens": "300M", "context": 1024}}
    assert "4,096 tokens leaves much of the GPU idle" in estimate(small)["notes"][-1]
    assert not any("idle" in note for note in estimate(small, {"proxy.plan": "auto"})["notes"])
    assert not estimate(LISTED | {"run": {"hardware": "h100"}})["notes"]


def test_a_users_trainer_counts_for_its_gpus_and_its_memory_is_not_guessed():
    several = {"objective.loss": OWN["objective.loss"] | {"resources": {"gpu": 4}}, "run.gpus": 8}
    cost = estimate(MANUAL, several)["cost"]
    assert cost["gpus"] == 8 and cost["gpu_hours"] == pytest.approx(4 * cost["seconds"] / 3600)
    Path("spec.json").write_text(json.dumps(spec_of(MANUAL, OWN).to_dict()))
    assert "what your trainer takes is not known" in cli("search", "spec.json", "--dry-run").stdout


def test_a_trial_that_is_too_large_for_the_host_is_named():
    notes = estimate(MANUAL | {"run": {}}, {"proxy.batch_tokens": 2**23})["notes"]
    assert any("TiB, and the machine has" in note for note in notes)


def test_a_search_says_at_its_start_that_it_will_repeat_its_text(inline):
    Path("text.txt").write_text(prose(11_000))
    lines, spec = (
        [],
        {"objectives": ["loss"], "data": {"path": "text.txt"}, "proxy": {"tokens": "16k", "seeds": 1}},
    )
    nas.search(spec | LISTED, progress=lambda event: lines.append(event.line or ""))
    assert any("A run of 16k tokens reads the corpus" in line for line in lines)


def test_a_fraction_of_a_gpu_is_a_fraction_of_its_memory_and_its_hours():
    half = estimate(MANUAL, {"run.gpus_per_trial": 0.5})["cost"]
    assert half["gpus"] == 4 and half["gpu_hours"] == pytest.approx(half["seconds"] / 7200)
    with pytest.raises(nas.BadInput, match=r"0.02 of h100 \(run.gpus_per_trial\) has 1.58"):
        estimate(MANUAL, {"run.gpus_per_trial": 0.02})
    largest = [
        planned(GAP, {"run.gpus_per_trial": share, "run.compute": "1000h"}, dry_run=True, enough_text=True)
        for share in (1, 0.02)
    ]
    assert [plan.proxy_plan.first.params is None for plan in largest] == [True, False]


def test_a_hardware_file_describes_the_pool_too():
    Path("ours.toml").write_text('memory = "96GB"\nmemory_bandwidth = "4TB/s"\nflops = "148T"\n')
    found = estimate(MANUAL, {"run.hardware": "ours.toml"})
    assert found["cost"]["hardware"] == "ours" and found["memory"]["gpu"] == 96e9
    with pytest.raises(nas.BadInput, match=r"run.hardware: .*outside the service's data folders"):
        Policy.of([Path.cwd()], [], None, 100, 10**10).admit(
            spec_of(MANUAL, {"run.hardware": "../ours.toml"})
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"run.hardware": "h101"}, "run.hardware: unknown hardware 'h101'; did you mean 'h100'"),
        ({"run.hardware": "apple-m4"}, "run.hardware: proxies train on NVIDIA's or AMD's GPUs"),
        (OWN | {"run.gpus": 8, "run.gpus_per_trial": 16}, r"the pool has .*8 GPU \(run.gpus\)"),
        ({"run.gpus_per_trial": 0}, "nothing trains on it"),
        ({"run": {}, "proxy.mode": "graph"}, "proxy.mode: a CUDA graph needs a GPU"),
        ({"serving": {"runtime": "graph", "device": "cpu"}}, "a CUDA graph needs a GPU"),
        ({"run": {}, "objectives": ["latency"], "serving.runtime": "graph"}, "latency needs a GPU"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(nas.BadInput, match=message):
        estimate(MANUAL, changes)


def test_a_real_search_does_not_train_a_pools_plan_on_the_cpu():
    with pytest.raises(nas.BadInput, match=r"run.hardware: PyTorch finds no GPU.*--dry-run"):
        nas.search(MANUAL, progress=False)


def test_the_laptops_plan_is_the_pools_own(gpu_here):
    laptop, pool = (planned(GAP, {"run.gpus": 1}, dry_run=dry).proxy_plan.to_dict() for dry in (True, False))
    assert laptop == pool


def test_an_unknown_gpu_is_timed_for_a_moment(gpu_here, monkeypatch):
    monkeypatch.setattr(workers, "measured_slowdown", lambda *_: 7.0)
    assert planned(GAP | {"run": {}}).workers.slowdown == 1
    monkeypatch.setattr(machine, "gpus", lambda: (H100._replace(name="NVIDIA GeForce RTX 3060"),))
    assert planned(GAP | {"run": {}}).workers.slowdown == 7 and planned(GAP).workers.slowdown == 1


def test_a_gpu_that_cannot_be_timed_is_an_error_that_names_the_doctor(gpu_here, monkeypatch):
    def failing(*_):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(machine, "gpus", lambda: (H100._replace(name="Tesla V100-SXM2-16GB"),))
    monkeypatch.setattr("nas.training.new_model", failing)
    with pytest.raises(nas.BadInput, match=r"no kernel image.*nas doctor"):
        planned(LISTED)


@pytest.mark.parametrize("compute", ["10m", "2h", "200h"])
@pytest.mark.parametrize(("baseline", "kind"), [("smollm2-135m", "aspect"), ("qwen3-30b-a3b", "moe")])
def test_muon_takes_under_a_tenth_of_a_step_and_the_rates_follow_the_batch(baseline, kind, compute):
    changes = {"baseline": baseline, "space.kind": kind, "run.compute": compute, "objectives": ["loss_gap"]}
    plan = planned(GAP, changes, dry_run=True, enough_text=True)
    proxy, tokens = plan.context.proxy, plan.rungs[-1].tokens
    assert 0 < plan.proxy_plan.muon_share < MUON_SHARE and tokens >= 64 * proxy.batch_tokens
    assert proxy.lr_scale == rate_scale(proxy.batch_tokens) and 1.4 < proxy.lr_scale <= 2
    again = make_plan(plan.spec, Path.cwd(), inputs=plan.inputs, only=["kv_cache"])
    assert (again.context.proxy.lr_scale, again.proxy_plan.speed.gpu) == (proxy.lr_scale, plan.workers.gpu)


def test_stated_rates_and_batches_are_kept():
    changes = {"proxy.plan": "auto", "proxy.lr_scale": 1.0, "proxy.batch_tokens": 2048}
    plan = planned(GAP, changes, dry_run=True, enough_text=True)
    assert (plan.context.proxy.lr_scale, plan.context.proxy.batch_tokens) == (1, 2048)
    assert plan.proxy_plan.muon_share > MUON_SHARE


@pytest.mark.parametrize(
    ("changes", "share"),
    [
        ({}, 0.25),
        ({"proxy.tokens": "10B"}, 1),
        ({"track": ["latency"]}, 1),  # restarting workers would cost more than sharing saves
        ({"track": ["recall"]}, 1),
        ({"track": ["latency"], "proxy.mode": "compiled"}, 0.25),
        ({"track": ["latency"], "serving.device": "cpu"}, 0.25),
        ({"track": ["latency"], "serving.hardware": "h100"}, 0.25),
        ({"proxy.equal": "time"}, 1),
        ({"run.gpus_per_trial": 1}, 1),
        ({"run.workers": 2}, 0.5),
        ({"run.cpus_per_trial": 16}, 1),
        ({"plugins": ["mine.py"], "track": ["probe"]}, 1),
    ],
)
def test_small_proxies_share_a_gpu_where_that_pays(gpu_here, changes, share):
    Path("mine.py").write_text(
        'import nas\n@nas.objective(needs="trained")\ndef probe(candidate):\n    return 1'
    )
    plan = planned(base := LISTED | {"objectives": ["loss"]}, changes)
    assert plan.objectives["loss"].resources["GPU"] == share
    assert "latency" not in plan.objectives or plan.objectives["latency"].resources.get("GPU", 1) == 1
    assert (plan.capacity.workers, plan.compute_rate) == (1 / share, 1)
    assert planned(base, changes, inputs=plan.inputs).objectives["loss"].resources["GPU"] == share


def test_runs_that_share_a_gpu_count_for_their_share_of_its_time(gpu_here, inline, monkeypatch):
    def run_on_pool(dispatcher, plan, job):
        while job:
            for work in job.work:
                dispatcher.complete(work, Outcome("ok", value=2.0, seconds=10.0))
            job = dispatcher.next_assignment()

    monkeypatch.setattr("nas.engine.search.tracker.run_on_pool", run_on_pool)
    search = nas.search(LISTED | {"objectives": ["loss"], "proxy": {"seeds": 1}}, progress=False)
    assert search.summary()["compute_seconds"] == 2 * 10 / 4


def test_a_new_search_times_graphs_and_a_stored_one_keeps_its_settings(gpu_here):
    base = LISTED | {
        "track": ["latency@big", "latency@cpu"],
        "profile": {"big": {"batch": 8}, "cpu": {"device": "cpu"}},
    }

    def runtimes(plan):
        return [plan.objectives[name].serving.runtime for name in ("latency", "latency@big", "latency@cpu")]

    new = planned(base)
    assert runtimes(new) == runtimes(planned(base, inputs=new.inputs)) == ["graph", "graph", "eager"]
    earlier = {key: value for key, value in new.inputs.items() if not key.startswith("gpu_")}
    stored = planned(base, inputs=earlier)
    assert runtimes(stored) == ["eager"] * 3 and stored.spec == new.spec
    assert runtimes(planned(base, inputs=stored.inputs)) == ["eager"] * 3
    loss = stored.objectives["loss"]
    assert loss.resources["GPU"] == 1 and loss.metric.setup == new.objectives["loss"].metric.setup
    assert "mode" not in loss.metric.conditions and stored.context.proxy == Proxy(device="cuda")


@pytest.mark.parametrize(
    ("name", "changes", "window", "fault"),
    [
        ("loss", {}, None, None),
        ("latency", {}, None, None),
        ("prefill", {}, 4, "no fused kernel"),
        ("peak_memory", {}, None, "workspace"),
        ("train_throughput", {}, None, "another training step"),
        ("loss", {"proxy.equal": "time"}, None, "another training step"),
    ],
)
def test_only_what_was_wrong_on_a_gpu_is_measured_again(gpu_here, name, changes, window, fault):
    shape = nas.Shape(vocab=256, d_model=32, layers=(nas.Layer(32, 64, 2, window=window),))
    for device, found in (("cuda", fault), ("cpu", None)):
        on = {"objectives": [name], "serving.device": device, "run.gpus_per_trial": int(device == "cuda")}
        revisions = planned(LISTED, changes | on).objectives[name].metric.revisions
        assert [found in text for text in faults({}, revisions, [shape])] == ([True] if found else [])


def test_the_first_runs_take_the_compute_if_no_larger_ones_would_fit():
    listed = {"kind": "list", "shapes": ["qwen3-30b-a3b", "llama-3.1-8b", "gpt-oss-20b"]}
    spec = GAP | {"baseline": "qwen3-8b", "objectives": ["loss_gap", "kv_cache"], "space": listed}
    for hours in (100, 140, 200, 280):
        plan = estimate(spec, {"run.compute": f"{hours}h"})["with_enough_text"]["plan"]
        assert sum(plan["split"].values()) > 0.5 * plan["compute"]
