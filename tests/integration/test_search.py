"""What a search does, on a simulated pool. test_end_to_end.py runs real ones."""

import json
import shlex
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from corpora import prose, save
from searching import PLUGIN, brute_force_front, cli, cli_json, toy_spec
from shapes import uniform

import nas
from nas.engine.search.scheduler import Stopping
from nas.store import Store
from nas.store.columns import COMPLETED
from nas.store.metric_table import MetricTable

NAMES = ["quality", "slowness", "kv_cache"]
WEIGHTS = "quality=1,slowness=1,kv_cache=1"


def search(**changes):
    return nas.search(toy_spec(**changes), progress=False)


def stored_front(name="toy"):
    with closing(sqlite3.connect("nas.db")) as database:
        query = (
            "SELECT trial_id FROM nas_front, nas_searches WHERE id = search_id AND name=? AND NOT stock_only"
        )
        return {row[0] for row in database.execute(query, [name])}


def recomputed_front(found, allowed=lambda trial: True):
    trials = [trial for trial in found.trials() if trial.state == "complete" and allowed(trial)]
    return brute_force_front({trial.id: [trial.metrics[name].value for name in NAMES] for trial in trials})


@pytest.mark.parametrize("sampler", ["auto", "tpe", "nsga2", "random", "grid"])
def test_the_count_is_exact_and_no_shape_comes_twice(inline, sampler):
    found = search(run={"sampler": sampler, "trials": 12}, proxy={"rungs": 3})
    trials = found.trials()
    assert [trial.id for trial in trials] == list(range(1, 13))
    assert len({trial.shape.id for trial in trials}) == 12
    assert trials[0].baseline and trials[0].state == "complete"
    assert {trial.state for trial in trials} <= {"complete", "stopped"}
    runs = Counter((each.shape.id, each.fidelity.tokens, each.seed) for each in inline.measured("quality"))
    assert set(runs.values()) == {1}
    assert stored_front() == recomputed_front(found) == {trial.id for trial in found.front()}


@pytest.mark.parametrize("seed", range(3))
def test_the_stored_front_is_right_after_every_result(inline, seed):
    checks = []

    def check(_):
        if nas.searches():
            checks.append(
                stored_front()
                == recomputed_front(nas.load("toy"), lambda trial: trial.metrics["quality"].value <= 1.6)
            )

    spec = toy_spec(
        seed=seed, limits=["quality <= 1.6"], objective={"quality": {"noise": 0.1}}, run={"trials": 6}
    )
    nas.search(spec, progress=check)
    assert len(checks) > 20 and all(checks)


def test_only_the_last_rung_reaches_the_front(inline):
    found = search(proxy={"rungs": 3}, run={"trials": 24, "sampler": "auto"})
    stopped = [trial for trial in found.trials() if trial.state == "stopped"]
    assert stopped and all(trial.metrics["quality"].conditions["tokens"] < 64_000 for trial in stopped)
    assert {trial.metrics["quality"].conditions["tokens"] for trial in found.front()} == {64_000}
    assert {each.fidelity.tokens for each in inline.measured("quality")} == {4_000, 16_000, 64_000}


def test_nothing_is_trained_that_a_cheap_limit_rules_out(inline):
    found = search(limits=["slowness <= 5ms", "kv_cache < 1.5MiB", "depth >= 2"])
    trained = {each.shape for each in inline.measured("quality")}
    assert len(trained) == 8
    assert all(
        2 <= shape.depth <= 4 and shape.kv_bytes(1024, 1, "float32") < 1.5 * 2**20 for shape in trained
    )
    ruled_out = [trial for trial in found.trials() if trial.state == "infeasible"]
    assert ruled_out and all("slowness is" in trial.reason for trial in ruled_out)


def test_a_lucky_run_does_not_win(inline, here):
    spec = toy_spec(
        objectives=["quality"], space={"kind": "list", "shapes": [uniform(n).to_dict() for n in (1, 4, 5)]}
    )
    (here / "toy.py").write_text(
        PLUGIN.replace("+ noise", "+ noise - (candidate.shape.depth == 1 and not candidate.seed)")
    )
    found = nas.search(spec, progress=False)
    (winner,) = found.front()
    assert winner.shape.depth == 5 and winner.confirmed and winner.metrics["quality"].n == 3
    lucky = next(trial for trial in found.trials() if trial.shape.depth == 1)
    assert lucky.metrics["quality"].n > 1 and not lucky.on_front


def test_the_cap_on_repeats_flags_the_rest(inline):
    front = search(run={"repeats": 3}).front()
    assert sum(each.seed > 0 for each in inline.measured("quality")) == 3
    assert not all(trial.confirmed for trial in front)
    assert any("Not confirmed" in warning for warning in front.warnings)


def test_noise_that_drowns_the_differences_is_said_plainly(inline):
    quiet = search().front()
    loud = search(name="loud", objective={"quality": {"noise": 3.0}}).front()
    assert not any("too short to tell" in warning for warning in quiet.warnings)
    assert any("too short to tell the shapes apart" in warning for warning in loud.warnings)
    assert any(trial.ties for trial in loud)
    estimate = quiet[0].metrics["quality"]
    assert estimate.low < estimate.value < estimate.high and estimate.interval == "seed noise only"
    assert nas.load("toy").summary()["metrics"]["quality"]["noise"] == pytest.approx(0.01, rel=0.6)


@pytest.mark.parametrize("fidelity", [True, False])
def test_tokens_are_named_only_where_they_set_the_length(inline, fidelity):
    events = []
    spec = toy_spec(objective={"quality": {"noise": 3.0}}, run={"confirm": "all"})
    Path("toy.py").write_text(PLUGIN.replace("fidelity=True", f"fidelity={fidelity}, source='proxy'"))
    notes = " ".join(nas.search(spec, progress=events.append).front().warnings)
    lines = [each.line for each in events if "quality" in (each.line or "")]
    assert "tie with the best" in notes and ("proxy.tokens" in notes) == fidelity
    assert {" tokens" in line for line in lines} == {fidelity}


def test_the_command_under_a_front_keeps_its_conditions(inline):
    search(), search(name="other one", seed=1)
    flags = ["--where", "depth>=3 and stock==true", "--with", "other one"]
    hint = cli("front", "toy", *flags).stdout.partition("your way: nas ")[2]
    assert shlex.split(hint.splitlines()[0]) == ["pick", "toy", *flags, "--weights", WEIGHTS]
    assert cli_json(*shlex.split(hint.splitlines()[0]))["on_front"]


def test_kv_heads_at_a_short_context_are_flagged(inline):
    front = search(space={"kv_ratio": {"choices": [1, 2]}}).front()
    assert any("KV heads were searched at a context of" in warning for warning in front.warnings)


def test_a_space_that_runs_out_ends_cleanly(inline):
    found = search(space={"kind": "aspect", "depth": [2, 3]}, run={"trials": 50, "sampler": "tpe"})
    assert found.state == "finished" and 2 <= len(found.trials()) < 10
    assert "ran out" in found.front().warnings[0]


@pytest.mark.parametrize("after", [1, 7, 18])
def test_an_interrupted_search_keeps_its_results_and_goes_on(inline, after):
    inline.interrupt_after = after
    with pytest.raises(KeyboardInterrupt) as interruption:
        search()
    assert "nas resume toy" in interruption.value.__notes__[0]
    summary = nas.load("toy").summary()
    assert summary["state"] == "interrupted" and not summary["counts"]["running"]
    found = nas.resume("toy", progress=False)
    assert found.state == "finished" and found.summary()["counts"]["complete"] == 8
    keys = [(each.objective.name, each.shape.id, each.seed) for job in inline.jobs for each in job.requests]
    assert len(keys) == len(set(keys))
    assert stored_front() == recomputed_front(found)


def test_names(inline):
    first = search().trials().to_dict()
    inline.jobs.clear()
    assert search().trials().to_dict() == first and not inline.jobs
    with pytest.raises(nas.BadInput, match=r"'toy' is taken .*seed was 0, and is 1"):
        search(seed=1)
    with pytest.raises(nas.BadInput, match="nas resume toy --trials 11"):
        search(run={"trials": 11})
    assert len(nas.resume("toy", trials=11, progress=False).trials()) == len(search().trials()) == 11
    assert search(name=None).name != search(name=None).name


def test_measurements_are_reused_only_under_the_same_conditions(inline):
    listed = {"kind": "list", "shapes": [uniform(depth).to_dict() for depth in (1, 2, 3)]}
    values = search(space=listed).front().to_pandas()["quality"]
    inline.jobs.clear()
    again = search(name="again", space=listed).front()
    assert not inline.jobs and again.reused == 15 and list(again.to_pandas()["quality"]) == list(values)
    search(name="served", space=listed, serving={"batch": 2})
    assert not inline.measured("quality") and len(inline.measured("slowness")) == 3
    search(name="longer", space=listed, proxy={"tokens": "65k"})
    assert len(inline.measured("quality")) == 9
    assert nas.search(toy_spec(name="fresh", space=listed), fresh=True, progress=False).front().reused == 0
    assert len(inline.measured("quality")) == 18
    nas.delete("toy")
    assert nas.load("again").front().to_dict() == again.to_dict()


@pytest.mark.parametrize(
    ("run", "words"),
    [({"compute": "0.05s"}, "run.compute"), ({"time": "2s"}, "run.time"), ({"patience": 3}, "hypervolume")],
)
def test_stopping(inline, here, run, words):
    spec = toy_spec(run={"trials": 400} | run)
    (here / "toy.py").write_text(
        PLUGIN.replace("    noise =", "    __import__('time').sleep(0.005)\n    noise =")
    )
    summary = nas.search(spec, progress=False).summary()
    assert summary["state"] == "finished" and words in summary["reason"]
    assert sum(summary["counts"].values()) < 400 and not summary["counts"]["queued"]


@pytest.mark.parametrize(("completed", "stalled"), [([0, 1, 2, 3], True), ([9, 1, 2, 3], False)])
def test_patience_goes_by_when_trials_completed(inline, completed, stalled):
    """Trial 1 is far the best. If it was promoted late, the front has only just improved."""
    search(
        objectives=["quality"], space={"kind": "list", "shapes": [uniform(n).to_dict() for n in (1, 2, 3, 4)]}
    )
    columns = {"quality": np.array([1.0, 3, 4, 5]), COMPLETED: np.array(completed, float)}
    with Store(None).snapshot("toy") as snapshot:
        table = MetricTable(snapshot.estimator, columns.__getitem__)
    run = nas.Spec().changed({"run.patience": 2})
    writer = SimpleNamespace(
        search=SimpleNamespace(trials=[], trials_wanted=9, compute=0), seconds=0, table=lambda: table
    )
    assert Stopping(SimpleNamespace(spec=run, proxy_plan=None), writer).stop_starting(0) == stalled


def test_a_baseline_gives_the_budget_and_the_fixed_parts(inline):
    spec = {
        "baseline": "gpt2",
        "objectives": ["kv_cache", "flops"],
        "limits": ["depth < 12"],
        "space": {"schedule": {"choices": ["uniform", "hourglass"]}},
        "run": {"trials": 10, "sampler": "random"},
    }
    found = nas.search(spec, progress=False)
    baseline, *others = found.trials()
    assert baseline.shape == nas.load_shape("gpt2") and baseline.state == "complete" and not baseline.on_front
    assert {(each.shape.family, each.shape.vocab, each.shape.tied) for each in others} == {
        ("gpt2", 50257, True)
    }
    assert all(0.97 * 124_439_808 <= each.params.total <= 124_439_808 for each in others)
    front = found.front()
    gain = front[0].against_baseline["kv_cache"]
    assert gain.verdict == "better"
    assert gain.share == pytest.approx(front[0].shape.kv_values_per_token / (2 * 12 * 768) - 1)
    stock = {trial.id: trial for trial in others if trial.stock}
    assert 0 < len(stock) < len(others) == 9
    costs = {id: [trial.metrics[name].value for name in spec["objectives"]] for id, trial in stock.items()}
    assert front.best_stock.id in brute_force_front(costs)
    assert not inline.jobs


def test_a_dry_run_stores_nothing(inline, here):
    (here / "spec.json").write_text(json.dumps({"space": {"kind": "aspect"}}))
    forecast = cli_json("search", "spec.json", "--dry-run")
    assert forecast["space"]["all_counted"] and forecast["trials"] <= forecast["space"]["shapes"] + 1
    assert forecast["phases"]["searching"]["seconds"] > 0 and forecast["phases"]["confirming"]["seconds"] > 0
    assert "Confirming" in cli("search", "spec.json", "--dry-run").stdout
    assert [path.name for path in here.iterdir()] == ["spec.json"]


def test_a_dry_run_shows_what_is_read(inline, here):
    save(here / "set" / "a.jsonl", json.dumps({"text": prose(30_000)}))
    save(here / "set" / "README.md", prose(30_000, seed=1))
    save(here / "spec.toml", 'objectives = ["kv_cache"]')
    arguments, note = ("search", "spec.toml", "--dry-run", "--data"), "the data set's metadata: README.md."
    assert note in cli(*arguments, "set").stdout
    whole, picked = cli_json(*arguments, "set"), cli_json(*arguments, "set/*.jsonl")
    assert whole["corpus"] == picked["corpus"] and 20_000 < whole["corpus"]["train_tokens"] < 35_000
    assert (whole["notes"], picked["notes"]) == ([f"Skipped, as {note}"], [])


def test_a_baseline_above_the_cap_is_only_for_comparison(inline):
    spec = {"baseline": "gpt2", "objectives": ["params"], "objective": {"params": {"goal": "max"}}}
    front = nas.search(spec, budget="60M", trials=3, progress=False).front()
    assert front[0].params.total <= 60_000_000 and front[0].against_baseline["params"].verdict == "worse"
    assert "above the budget" in front.warnings[0]


def test_an_outside_trainer_gets_equal_flops_as_tokens(inline):
    @nas.objective(expensive=True, fidelity=True)
    def spent(candidate):
        return candidate.tokens * candidate.proxy_shape.flops_per_token(candidate.proxy.context)

    listed = {"kind": "list", "shapes": [uniform(depth).to_dict() for depth in range(1, 19)]}
    trials = nas.search(
        {"objectives": [spent], "space": listed, "proxy": {"equal": "flops"}}, progress=False
    ).trials()
    assert [trial.metrics["spent"].value for trial in trials] == pytest.approx(
        [trials[0].metrics["spent"].value] * 18, rel=1e-4
    )
