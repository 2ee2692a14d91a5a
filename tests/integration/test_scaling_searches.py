"""Fitting a law to stored searches."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from searching import cli, cli_json, toy_spec

import nas
from nas.scaling.searches import runs_of

TRAINER = """
import nas


@nas.objective(unit="nats", expensive=True, fidelity=True, serving=False)
def trainer(candidate):
    shape = candidate.proxy_shape
    return 1 + 20 * shape.params.total**-0.3 + 20 * candidate.tokens**-0.35 + 0.3 * shape.depth**-0.6
"""


def search(name, budget, trials=6, **proxy):
    Path("trainer.py").write_text(TRAINER)
    spec = {
        "name": name,
        "plugins": ["trainer.py"],
        "objectives": ["loss", "kv_cache"],
        "objective": {"loss": {"use": "trainer"}},
        "budget": {"params": budget},
        "model": {"vocab": 1000},
        "proxy": {"tokens": "256k", "rungs": 2} | proxy,
        "run": {"trials": trials, "sampler": "random"},
    }
    return nas.search(spec, progress=False)


def test_searches_of_two_sizes_predict_a_third(inline):
    small, _ = search("small", "300k"), search("larger", "1M")
    summary = cli_json("fit", "small", "larger", "small", "--to", "law.json")
    assert (summary["rows"], summary["models"]) == (len(inline.measured("loss")), 12)
    # The proxies have the tokenizer's vocabulary, not the target's.
    assert summary["range"]["params"][0] == min(
        each.params.total - 2 * (1000 - 256) * each.shape.d_model for each in small.trials()
    )
    (row,) = nas.predict("law.json", [{"depth": 8, "width": 144, "params": 2e6, "tokens": 5e5}])
    assert row["loss"] == pytest.approx(1 + 20 * 2e6**-0.3 + 20 * 5e5**-0.35 + 0.3 * 8**-0.6, rel=0.01)
    assert nas.fit(small).models == 6


def test_searches_that_cannot_be_fitted_are_refused(inline):
    search("few", "300k", trials=2)
    search("other", "300k", trials=2, context=64)
    search("by flops", "300k", trials=2, equal="flops")
    nas.search(toy_spec(run={"trials": 2}), progress=False)
    for names, cause in {
        ("few",): "the search 'few': too little data",
        ("few", "other"): "differ in context",
        ("by flops",): "how many tokens",
        ("toy",): "has measured no loss",
        ("fwe",): "fwe is not a file, and unknown search 'fwe'",
        ("few", "runs.csv"): "give one file, or the names of searches",
    }.items():
        result = cli("fit", *names)
        assert result.exit_code == 2
        assert cause in result.stderr


def test_scaled_proxies_and_ladder_steps_are_read_from_the_measurements():
    def measurement(metric, width, value, state="ok"):
        proxy = {"depth": 4, "width": width, "params": 100 * width**2, "non_embedding": 48 * width**2}
        given = {"metric": metric, "state": state, "value": value, "source": "proxy", "seed": 0}
        return given | {"tokens": 50_000, "details": {"proxy": proxy, "tokens": 49_152}, "conditions": {}}

    def metric(name, role, kind):
        return name, {"name": name, "objective": name.split("@")[0], "role": role, "kind": kind}

    metrics = dict(
        [
            metric("recall", None, "direct"),
            metric("nll", "quality", "direct"),
            metric("nll@step1", "quality", "step"),
            metric("nll@step2", "quality", "step"),
            metric("nll@target", "quality", "derived"),
            metric("flops@step1", "size", "step"),
        ]
    )
    stored = SimpleNamespace(
        name="big",
        summary=lambda: {"name": "big", "spec": nas.Spec().to_dict(), "metrics": metrics},
        trials=lambda: [SimpleNamespace(id=1, shape=nas.load_shape("gpt2"))],
        measurements=lambda _: [
            measurement("nll", 32, 2.5),
            measurement("nll@step1", 64, 2.25),
            measurement("nll@step2", 96, None, "infeasible"),
            measurement("nll@target", 32, 1.5),
            measurement("flops@step1", 64, 1e6),
            measurement("recall", 32, 0.5),
        ],
    )
    rows = runs_of([stored])
    assert rows.values.tolist() == [[4, 32, 102_400, 49_152], [4, 64, 409_600, 49_152]]
    assert rows.losses.tolist() == [2.5, 2.25]
