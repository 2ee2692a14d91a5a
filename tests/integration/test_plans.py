"""What a spec is planned as: the gap at full size, and the proxies that its compute affords."""

import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from databases import execute
from searching import cli, cli_json, run

import nas
from nas.engine.fidelity import Fidelity
from nas.engine.plan import dry_run, speed, workers
from nas.engine.plan.plan import make_plan
from nas.engine.plan.planner import Planner
from nas.engine.plan.workers import Workers
from nas.scaling import Law
from nas.service.policy import Policy
from nas.spec import Spec, validate
from nas.store import Store
from nas.units import format_quantity

TRAINER = """
import nas


@nas.objective(unit="nats", expensive=True, fidelity=True, noisy=True, serving=False)
def trainer(candidate):
    return 2 + 1 / candidate.shape.depth + 10 / candidate.tokens**0.5
"""
# A trainer of the user's own is planned at nominal speeds, so these plans are the same on every machine.
OWN = {"plugins": ["own.py"], "objective": {"loss": {"use": "trainer"}}}
GAP = OWN | {
    "baseline": "smollm2-135m",
    "objectives": ["loss_gap", "kv_cache"],
    "budget": {"tokens": "600B"},
    "space": {"kind": "aspect"},
    "run": {"gpus_per_trial": 0},
}
LARGE = OWN | {
    "objectives": ["loss", "kv_cache"],
    "budget": {"params": "10M"},
    "space": {"kind": "aspect"},
    "run": {"gpus_per_trial": 0},
}


@pytest.fixture(autouse=True)
def project(inline, monkeypatch):
    Path("own.py").write_text(TRAINER)
    monkeypatch.setattr(dry_run, "_MAX_COUNTED", 20)
    monkeypatch.setattr(workers, "measured_slowdown", lambda *_: 1.0)


def spec_of(base, changes=None):
    return validate(Spec, base).changed(changes or {})


def plan_of(base, changes=None):
    return make_plan(spec_of(base, changes), Path.cwd())


def runs_of(plan):
    """The baseline's proxy and the tokens, for each run that the plan offers."""
    objectives = [plan.objectives["loss"], *plan.steps]
    fidelities = [fidelity for objective in objectives for fidelity in objective.fidelities]
    return [(fidelity.proxy_shape(plan.context.reference), fidelity.tokens) for fidelity in fidelities]


def test_a_plan_that_fills_its_compute_is_not_said_to_exceed_it():
    space = plan_of(GAP, {"proxy.plan": "none"}).space
    for seconds in range(3600, 3612):
        spec = spec_of(GAP, {"run.compute": f"{seconds}.06s"})
        plan = Planner(spec, space, [], None, 256, Workers("cpu", 1), 1, True).plan()
        assert sum(plan.split.values()) == pytest.approx(seconds, abs=0.5)
        assert "end early" not in str(plan)


def test_the_gap_is_derived_from_a_loss_that_is_tracked():
    plan = plan_of(GAP, {"limits": ["loss_gap <= 1%"]})
    assert plan.criteria == ["loss_gap", "kv_cache"]
    assert set(plan.objectives) == {"loss", "kv_cache"} and len(plan.rungs) == 1
    assert plan.full_size.quality is plan.objectives["loss"]
    assert plan.is_gap("loss_gap.prior") and not plan.is_gap("loss") and not plan.is_gap("depth")
    assert (plan.cost("loss_gap"), plan.unit("loss_gap"), plan.objective_of("loss_gap")) == (
        "expensive",
        "%",
        None,
    )
    assert plan.full_size.metric.conditions["baseline"] == nas.load_shape("smollm2-135m").id


@pytest.mark.parametrize(("bound", "value"), [("0%", 0), ("0.5%", 0.5), ("0.5", 0.5), ("-1%", -1)])
def test_a_limit_on_the_gap_is_in_percent(bound, value):
    plan = plan_of(GAP, {"limits": [f"loss_gap <= {bound}"], "proxy.plan": "none"})
    assert plan.limits[0].limit(plan.unit).threshold == value
    assert format_quantity(value, "%") == f"{value}%"


def test_plan_none_needs_no_corpus_and_no_worker():
    plan = plan_of(GAP | {"objective": {}}, {"proxy.plan": "none"})
    assert list(plan.objectives) == ["kv_cache"] and plan.cost("loss_gap") == "instant"
    assert plan.context.corpus is None and not plan.capacity.requests
    assert plan.proxy_plan is None and plan.full_size.quality is None


def test_an_alias_of_the_gaps_name_wins():
    plan = plan_of({"objectives": ["loss_gap", "kv_cache"], "objective": {"loss_gap": {"use": "flops"}}})
    assert plan.full_size is None and plan.objective_of("loss_gap").metric.objective == "flops"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"budget": {}}, "loss_gap: set budget.tokens"),
        ({"objectives": ["loss_gap.priro"]}, "did you mean 'loss_gap.prior'"),
        ({"limits": ["loss_gap.extra_tokens <= 10%"]}, "only explains the gap"),
        ({"objectives": ["loss_gap@laptop"]}, "remove @laptop"),
        ({"limits": ["loss_gap <= 5ms"]}, "cannot be converted to %"),
        ({"proxy.equal": "flops"}, 'proxy.equal must be "tokens"'),
        ({"objective.loss.fidelity": False}, "objective.loss: to predict"),
        ({"proxy.plan": "none", "track": ["loss"]}, "loss needs a trained proxy"),
        ({"proxy.plan": "none", "ladder": {"params": ["1M", "2M"], "tokens": "1M"}}, "ladder: it trains"),
        ({"proxy.plan": "automatic"}, "proxy.plan: unknown value"),
        ({"prior.published": False}, "prior: with published = false, set law"),
        ({"prior.law": "missing.json"}, "prior.law: .*missing.json"),
        ({"proxy.plan": "auto", "proxy.params": "1B"}, "proxy.params: 1B is more than the target"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(nas.BadInput, match=message):
        plan_of(GAP, changes)


def test_a_list_needs_a_baseline_for_the_gap():
    shapes = [nas.load_shape(name).to_dict() for name in ("gpt2", "smollm2-135m")]
    listed = GAP | {"space": {"kind": "list", "shapes": shapes}}
    assert (
        plan_of(listed, {"run.compute": "1h"}).proxy_plan.trials
        == plan_of(listed, {"proxy.plan": "none"}).trials
    )
    with pytest.raises(nas.BadInput, match="name one with baseline"):
        plan_of(listed | {"baseline": None})


@pytest.mark.parametrize(
    ("base", "table", "automatic"),
    [
        (LARGE, None, True),
        (LARGE | {"budget": {"params": "1M"}}, None, False),
        (LARGE | {"budget": {"params": "1M"}}, {"plan": "auto"}, True),
        (LARGE | {"objectives": ["flops", "kv_cache"]}, None, False),
        (LARGE, {"seeds": 1}, False),
        (LARGE, {"tokens": 131_072}, False),
        (LARGE, {"plan": "manual"}, False),
        (GAP, {"seeds": 1}, True),
        (GAP, {"params": "100k"}, False),
        (GAP, {"tokens": 131_072}, False),
    ],
)
def test_who_gets_an_automatic_plan_also_once_the_spec_is_stored(base, table, automatic):
    spec = validate(Spec, base | ({"proxy": table} if table else {}))
    stored = validate(Spec, json.loads(json.dumps(spec.changed({"name": "x"}).to_dict())))
    for each in (spec, stored):
        assert (make_plan(each, Path.cwd()).proxy_plan is not None) == automatic


def test_stated_keys_are_kept_even_at_their_defaults():
    base = GAP | {"run": {"compute": "1000h", "gpus_per_trial": 0}}
    assert plan_of(base).context.proxy.context > 32
    stated = spec_of(base, {"proxy.plan": "auto", "proxy.context": 32, "proxy.params": "300k"})
    plan = plan_of(stated.to_dict())
    assert plan.context.proxy.context == 32 and plan.proxy_plan.first.params == 300_000
    assert plan.rungs[-1].tokens > 131_072
    assert plan_of(base, {"proxy.plan": "auto", "proxy.tokens": "3M"}).rungs[-1].tokens == 3_000_000


@pytest.mark.parametrize("hours", [0.2, 3, 200])
def test_the_gaps_runs_fit_the_compute(hours):
    plan, compute = plan_of(GAP, {"run.compute": f"{hours}h"}), 3600 * hours
    runs, chosen = runs_of(plan), plan.proxy_plan
    # The first runs fit even if the user's trainer is eight times slower than the built-in one.
    assert 0.1 < 8 * plan.trials * chosen.seconds(*runs[0]) / compute < 0.7
    assert 1 <= len(plan.proxy_plan.steps) <= 3 and {step.metric.kind for step in plan.steps} == {"step"}
    largest = runs[sum(len(step.tokens) for step in chosen.steps)]
    assert chosen.seconds(*runs[0]) < chosen.seconds(*largest) < compute / 3 < chosen.seconds(*runs[-1])
    assert "speed is not known" in str(chosen)
    assert runs[-1][0].params.non_embedding == plan.context.reference.params.non_embedding
    assert all(5 <= tokens / proxy.params.non_embedding <= 21 for proxy, tokens in runs)
    assert all(tokens.bit_count() == 1 for _, tokens in runs)
    assert sum(chosen.split.values()) == pytest.approx(compute, abs=1) and chosen.split["repeats"] > 0


@pytest.mark.parametrize("hours", [0.2, 3, 200])
def test_the_built_in_trainers_runs_fit_the_compute(hours):
    spec, space = spec_of(GAP, {"run.compute": f"{hours}h"}), plan_of(GAP, {"proxy.plan": "none"}).space
    chosen, compute = Planner(spec, space, [], None, 256, Workers("cpu", 1), 1, True).plan(), 3600 * hours
    base = Fidelity(1, 256, (spec.contexts[0], chosen.speed.settings.context))
    first, *_, largest = (
        chosen.seconds(fidelity.proxy_shape(space.reference), fidelity.tokens)
        for step in (chosen.first, *chosen.steps)
        for fidelity in step.fidelities(base, space.reference)
    )
    assert 0.05 < chosen.trials * first / compute < 0.5 and first < largest < compute / 4
    assert 1 <= len(chosen.steps) <= 3 and not chosen.larger_steps
    assert chosen.speed.settings.context < 512 or hours == 200


def test_more_compute_detects_a_smaller_gap():
    small, large = (plan_of(GAP, {"run.compute": time}).proxy_plan for time in ("10m", "2000h"))
    assert 0 < large.detectable_gap < small.detectable_gap <= small.prior_gap == large.prior_gap


def test_no_run_exceeds_the_real_one():
    plan = plan_of(
        GAP | {"baseline": None}, {"budget.params": "200k", "budget.tokens": "3M", "run.compute": "500h"}
    )
    assert max(proxy.params.total for proxy, _ in runs_of(plan)) == plan.context.reference.params.total
    assert 1.5e6 < max(tokens for _, tokens in runs_of(plan)) <= 3e6


def test_wall_time_bounds_a_single_run_however_many_workers_there_are():
    manual = plan_of(GAP, {"proxy.tokens": "1M", "run.time": "1h"})
    chosen = Planner(
        manual.spec.changed({"proxy": {}}), manual.space, [], None, 256, Workers("cpu", 1000), 1, True
    ).plan()
    assert chosen.compute == 1000 * 3600
    for step in [chosen.first, *chosen.steps]:
        longest = step.fidelities(manual.rungs[-1], manual.context.reference)[-1]
        assert chosen.seconds(longest.proxy_shape(manual.context.reference), longest.tokens) <= 900


def test_a_gpu_gets_hours_a_large_batch_and_no_more_than_its_memory():
    plan = plan_of(GAP, {"proxy.plan": "none"})
    planner = Planner(spec_of(GAP), plan.space, [], None, 256, Workers("cuda", 1), 1, True)
    chosen = planner.plan()
    assert (
        chosen.compute == 7200 and chosen.first.params > 1e6 and chosen.speed.settings.batch_tokens >= 16_384
    )
    assert replace(planner, workers=Workers("cuda", 1, most_params=600_000)).plan().first.params == 2**19


def test_too_little_compute_is_refused_with_the_least_that_would_do():
    timed = GAP | {"objectives": ["loss_gap", "latency"], "serving": {"device": "cpu"}}
    with pytest.raises(nas.BadInput, match=r'run.compute: 5 s .* proxy.plan = "none"') as refusal:
        plan_of(timed, {"run.compute": "5s"})
    plan = plan_of(timed, {"run.compute": re.search(r"set it to (\w+)", str(refusal.value))[1]})
    assert 4 <= plan.trials < 16 and plan.proxy_plan.split["timings"] > 0


def test_a_large_vocabulary_gets_a_larger_proxy_or_a_reason():
    plan = plan_of(GAP, {"proxy.plan": "none"})
    planner = Planner(spec_of(GAP), plan.space, [], None, 49_152, Workers("cpu", 1), 1, True)
    with pytest.raises(nas.BadInput, match=r"vocabulary of 49,152.*data\.tokenizer"):
        planner.plan()
    assert (
        replace(planner, workers=Workers("cuda", 1), spec=spec_of(GAP, {"run.compute": "10h"}))
        .plan()
        .first.params
        > 1e7
    )


@pytest.mark.parametrize("baseline", ["smollm2-135m", "gpt2"])
def test_searched_kv_heads_get_a_long_context_or_a_note(baseline):
    searched = {"baseline": baseline, "space.kv_ratio": {"choices": [1, 3]}}
    own = plan_of(GAP, searched | {"run.compute": "5m"})
    assert own.context.proxy.context == 512

    samples = [own.context.reference, nas.load_shape("gpt2" if baseline != "gpt2" else "smollm2-135m")]
    specs = (spec_of(GAP, searched | {"run.compute": time}) for time in ("5m", "3h"))
    short, long = (
        Planner(spec, own.space, samples, None, 256, Workers("cpu", 1), 1, True).plan() for spec in specs
    )
    assert short.speed.settings.context == 32 and "the prior speaks for them" in str(short)
    assert long.speed.settings.context == 512 and "KV heads" not in str(long)
    assert plan_of(GAP, {"baseline": baseline, "run.compute": "5m"}).context.proxy.context == 512


def test_the_corpus_limits_the_length_and_the_plan_says_so():
    Path("text.txt").write_text("".join(f"line {number} of some text\n" for number in range(20_000)))
    plan = plan_of(GAP | {"objective": {}}, {"data.path": "text.txt", "run.compute": "100h"})
    assert max(tokens for _, tokens in runs_of(plan)) <= plan.context.corpus.train_tokens
    assert "limits the proxies" in str(plan.proxy_plan)


def test_a_ladder_stays_the_steps_and_adds_to_the_default_compute():
    plan = plan_of(GAP, {"ladder": {"params": ["200k", "800k"], "tokens": "4M"}})
    assert [step.name for step in plan.steps if step.trains] == ["loss@step1", "loss@step2"]
    assert not plan.proxy_plan.steps and plan.proxy_plan.compute > plan.proxy_plan.split["ladder"] > 600


def test_the_speed_model_is_scaled_by_this_machines_speed(monkeypatch):
    def slowdown(seconds):
        monkeypatch.setattr(speed.timeit, "repeat", lambda block, **_: block() or [seconds])
        return speed.measured_slowdown.__wrapped__("cpu")

    assert slowdown(0.02) == pytest.approx(4 * slowdown(0.005))


def test_a_dry_run_loads_neither_pytorch_nor_ray(here):
    script = "import nas, sys; nas.dry_run(budget='1B'); print({'torch', 'ray'} & sys.modules.keys())"
    assert run("-c", script, program=sys.executable).stdout == "set()\n"


def test_a_search_keeps_its_plan_on_a_machine_of_another_speed(inline, monkeypatch):
    spec, lines = spec_of(LARGE, {"name": "s", "run.trials": 3, "run.sampler": "random"}), []
    search = nas.search(spec, progress=lambda event: lines.append(event.line or ""))
    record = Store().head("s")
    planned = record.spec.as_planned(record.inputs).proxy
    assert planned.params < 1e6 and sum(line.startswith("Planned for 10 min") for line in lines) == 1
    assert max(request.fidelity.tokens for request in inline.measured("loss")) == planned.tokens

    monkeypatch.setattr(
        speed.Speed, "_cpu_seconds", lambda _, proxy, steps, tokens: 1e-11 * proxy.params.total * tokens
    )
    assert plan_of(spec.to_dict()).proxy_plan.first.params > planned.params
    assert len(nas.search(spec, progress=False).trials()) == 3
    assert len(nas.resume("s", trials=4, progress=False).trials()) == 4
    search.evaluate("loss", all_trials=True, progress=False)
    assert Store().head("s").inputs["proxy_plan"] == record.inputs["proxy_plan"]
    assert max(request.fidelity.tokens for request in inline.measured("loss")) == planned.tokens
    with pytest.raises(nas.BadInput, match="loss_gap is predicted while a search runs"):
        search.evaluate("loss_gap", progress=False)


def test_a_search_from_before_plans_goes_on_without_one(inline):
    spec = spec_of(LARGE, {"name": "s", "run.trials": 3, "run.sampler": "random"})
    nas.search(spec.changed({"proxy.plan": "manual"}), progress=False)
    execute(
        "nas.db",
        "UPDATE nas_searches SET spec = json_remove(spec, '$.proxy.plan', '$.prior'), "
        "inputs = json_remove(inputs, '$.law', '$.proxy_plan')",
    )
    jobs = len(inline.jobs)
    assert nas.search(spec, progress=False).state == "finished" and len(inline.jobs) == jobs
    assert len(nas.resume("s", trials=4, progress=False).trials()) == 4
    assert {request.fidelity.shrinking for request in inline.measured("loss")} == {None}


def test_a_resume_notices_another_law():
    Law.default().save("law.json")
    spec = {
        "name": "s",
        "objectives": ["flops", "kv_cache"],
        "prior": {"law": "law.json"},
        "run": {"trials": 2},
    }
    nas.search(spec, progress=False)
    replace(Law.default(), error=0.123).save("law.json")
    with pytest.raises(nas.BadInput, match=r"the file of prior\.law has changed"):
        nas.resume("s", trials=3, progress=False)


def test_a_service_reads_a_law_only_in_its_data_folders(here):
    (here / "data").mkdir()
    policy = Policy.of([here / "data"], [], None, 100, 10**9)
    assert policy.admit(Spec(prior={"law": "law.json"})).prior.law == "law.json"
    with pytest.raises(nas.BadInput, match=r"prior\.law: .* is outside"):
        policy.admit(Spec(prior={"law": "../law.json"}))


def test_flags_name_the_gap_unless_the_spec_names_objectives(monkeypatch):
    from nas.client.local import Local

    monkeypatch.setattr(Local, "dry_run", lambda _, spec, *rest: spec.to_dict())
    flags = ["--baseline", "gpt2", "--tokens", "10B", "--compute", "1h", "--context", "2k", "--batch", 8]
    spec = cli_json("search", *flags, "--where", "loss_gap<=0%", "--where", "depth>=4", "--dry-run")
    assert spec["objectives"] == ["loss_gap", "latency", "kv_cache"]
    assert spec["limits"] == ["loss_gap <= 0%", "depth >= 4"] and spec["serving"] == {
        "context": 2000,
        "batch": 8,
    }
    assert (spec["baseline"], spec["budget"]["tokens"], spec["run"]["compute"]) == ("gpt2", 10**10, 3600)

    assert nas.dry_run(Spec().changed({"seed": 1}), tokens="1B")["objectives"][0] == "loss_gap"
    assert nas.dry_run({"objectives": ["loss"]}, tokens="1B")["objectives"] == ["loss"]
    assert nas.dry_run({"baseline": "gpt2", "budget": {"tokens": "1B"}})["objectives"][0] == "loss"
    assert nas.dry_run({"limits": "depth>2"}, where="depth<9")["limits"] == ["depth>2", "depth < 9"]
    Path("mine.json").touch()
    assert nas.dry_run(baseline="mine.json")["baseline"] == str(Path("mine.json").absolute())
    for flag in ("--tokens", "--compute", "--where"):
        assert f"{flag}: " in cli("search", flag, "soon", "--dry-run").stderr


def test_the_dry_run_shows_the_plan_and_the_gap_that_it_can_detect():
    Path("spec.json").write_text(json.dumps(GAP))
    estimate = cli_json("search", "spec.json", "--compute", "1h", "--dry-run")
    assert estimate["rungs"] == [estimate["plan"]["proxy"]["tokens"]] and estimate["plan"]["compute"] == 3600
    table = " ".join(cli("search", "spec.json", "--compute", "1h", "--dry-run").stdout.split())
    assert f"Detectable gap about {estimate['detectable_gap']:.2f}%" in table and "larger runs" in table

    tracked = {"objectives": ["kv_cache"], "track": ["loss_gap"], "proxy": {"plan": "none"}}
    untrained = nas.dry_run(GAP | tracked, progress=False)
    assert untrained["plan"] is None and untrained["detectable_gap"] == estimate["prior_gap"]


def test_the_gap_is_listed_among_the_objectives():
    (gap,) = [entry for entry in nas.list_objectives() if entry["name"] == "loss_gap"]
    assert gap["unit"] == "%" and gap.keys() == nas.list_objectives()[0].keys()
