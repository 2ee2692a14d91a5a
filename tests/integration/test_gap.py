"""Searches on the loss at full size, with a trainer whose results and run times are known."""

from dataclasses import replace
from pathlib import Path

import pytest
from known_trainer import BASELINE, DEEP, SHAPES, TOKENS, TRAINER, WIDE, WIDEST, search, spec
from shapes import uniform

import nas
from nas.scaling.estimator import LossEstimator


def gaps(found, name="loss_gap"):
    by_shape = {trial.shape: trial.metrics[name] for trial in found.trials() if name in trial.metrics}
    return [by_shape.get(shape) for shape in SHAPES]


def values(found, name="loss_gap"):
    return [gap.value for gap in gaps(found, name)]


PRIOR = LossEstimator(BASELINE, TOKENS, 1024).mean(SHAPES).tolist()
FULL_SIZE_RUNS = {"tokens": TOKENS, "context": 1024, "seeds": 2}
PREFERS_WIDE = {"loss": {"use": "trainer", "best": 1 / 200}}


def test_with_no_plan_nothing_is_trained_and_the_gap_is_the_priors(inline, database):
    found = search(proxy={"plan": "none"})
    assert not inline.jobs and values(found) == PRIOR == values(found, "loss_gap.prior")
    baseline, *others = gaps(found)
    assert (baseline.value, baseline.low, baseline.high) == (0, 0, 0)
    assert all(
        gap.source == "predicted" and gap.unit == "%" and gap.low < gap.value < gap.high for gap in others
    )
    assert gaps(found, "loss_gap.extra_tokens")[-1].value > 50
    assert any("from the prior alone" in note for note in found.front().warnings)


@pytest.mark.parametrize("objectives", [["loss_gap"], ["kv_cache"], ["loss_gap", "kv_cache"]])
@pytest.mark.parametrize("sampler", ["auto", "tpe"])
def test_a_limit_on_the_gap_decides_the_front(inline, objectives, sampler):
    bound = round((PRIOR[1] + PRIOR[3]) / 2, 2)
    found = search(
        proxy={"plan": "none"},
        objectives=objectives,
        limits=[f"loss_gap <= {bound}%"],
        run={"sampler": sampler},
    )
    assert {trial.shape for trial in found.trials()} == {BASELINE, DEEP, WIDE}
    if objectives == ["kv_cache"]:
        assert found.pick().shape == WIDE


def test_a_shape_whose_whole_interval_breaks_the_limit_is_not_trained(inline):
    deep, widest = LossEstimator(BASELINE, TOKENS, 1024).gaps([DEEP, WIDEST])
    assert deep.low < 0.4 < min(deep.value, widest.low)
    search(proxy={"params": "100k", "tokens": "1M", "seeds": 1}, limits=["loss_gap <= 0.4%"])
    trained = {request.shape for request in inline.measured("loss")}
    assert WIDEST not in trained and {BASELINE, DEEP} <= trained


def test_tiny_proxies_are_shown_beside_the_prior_and_hardly_move_it(inline):
    found = search(proxy={"params": "50k", "tokens": "256k"}, objective=PREFERS_WIDE)
    assert values(found, "loss_gap.proxy")[-1] < -0.5 < 1 < PRIOR[-1]
    assert values(found) == pytest.approx(PRIOR, abs=0.25 * PRIOR[-1])
    assert any("disagree" in note for note in found.front().warnings)


def test_runs_at_full_size_win_and_serve_a_later_search(inline):
    found, scope = search(name="full", proxy=FULL_SIZE_RUNS, objective=PREFERS_WIDE), {}
    exec(TRAINER.partition("@nas")[0], scope)
    losses = [scope["loss_of"](shape, TOKENS, 1 / 200) for shape in SHAPES]
    truth = [100 * (loss / losses[0] - 1) for loss in losses]
    assert values(found) == pytest.approx(truth, abs=0.3) and truth[-1] < -1

    later = search(proxy={"plan": "none"}, prior={"searches": ["full"]}, limits=["loss_gap <= 5%"])
    assert values(later) == pytest.approx(values(found), abs=1e-3)
    assert any("the runs of 'full'" in note for note in later.front().warnings)
    with pytest.raises(nas.BadInput, match=r"prior\.searches: .*'fuller'"):
        search(name="never", proxy={"plan": "none"}, prior={"searches": ["fuller"]})
    assert "never" not in [stored.name for stored in nas.searches()]


def test_a_diverged_run_is_left_out_and_named(inline):
    settings = spec(proxy=FULL_SIZE_RUNS, objective=PREFERS_WIDE, run={"confirm": "all"})
    clean = nas.search(settings, progress=False)
    Path("trainer.py").write_text(
        TRAINER.rstrip() + " * (3 if (proxy.depth, candidate.seed) == (24, 1) else 1)\n"
    )
    found = nas.search(settings, progress=False)
    for name in ("loss_gap", "loss_gap.proxy"):
        assert values(found, name) == pytest.approx(values(clean, name), abs=0.2)
    assert [trial.shape for trial in found.trials() if "diverged" in " ".join(trial.warnings)] == [BASELINE]


def test_a_proxy_that_rounding_made_too_large_is_named_in_a_comparison(inline):
    grouped = replace(
        BASELINE, layers=tuple(replace(layer, heads=32, kv_heads=1) for layer in BASELINE.layers)
    )
    shapes = [shape.to_dict() for shape in (BASELINE, grouped)]
    found = search(space={"kind": "list", "shapes": shapes}, proxy={"params": "20k", "tokens": "256k"})
    assert (
        found.trial(2).proxy_shape.params.non_embedding > 2 * found.trial(1).proxy_shape.params.non_embedding
    )
    assert any(note.startswith("Trial 2: Rounding") for note in found.compare(2).warnings)


def test_a_limit_is_not_blamed_when_the_shapes_that_meet_it_lack_a_value(inline):
    found = search(proxy={"plan": "none"}, budget={"tokens": "30T"})
    with pytest.raises(nas.NoMatch, match=r"meets depth <= 4, but no such trial has .*extra_tokens"):
        found.pick(best="loss_gap.extra_tokens", where="depth <= 4")


def test_shapes_whose_gap_will_stay_unsure_do_not_crowd_out_stock_ones(inline):
    settings = {
        "objectives": ["loss_gap", "flops", "kv_cache"],
        "proxy": {"plan": "none"},
        "run": {"trials": 8},
    }
    found = nas.search(settings, baseline="smollm2-135m", tokens="600B", progress=False)
    stock = [trial.metrics["loss_gap"].value for trial in found.front() if trial.stock and not trial.baseline]
    assert len(stock) >= 3 and min(stock) < 0.7


def test_the_ladder_and_the_gap_agree(inline):
    ladder = {"params": ["200k", "800k", "3.2M"], "tokens": ["1M", "4M"]}
    found = search(proxy={"params": "200k", "tokens": "1M", "seeds": 1}, ladder=ladder)
    at_target = values(found, "loss@target")
    assert [100 * (loss / at_target[0] - 1) for loss in at_target] == pytest.approx(values(found), abs=1e-3)


@pytest.mark.parametrize("flops", [2e9, 5e9, 2e10, 2e11, 2e12])
def test_an_automatic_plan_keeps_to_its_compute_however_fast_the_trainer_is(inline, pace, flops):
    pace["flops"] = flops
    found = search(run={"compute": "2h"})
    assert 0.85 < found.summary()["compute_seconds"] / 7200 < 1.15
    runs = [request for job in inline.jobs for request in job.requests]
    assert any(request.seed == 1 for request in runs)
    assert len({request.fidelity for request in runs}) > 1 or flops == 2e9
    # A run alone at its fidelity would show nothing.
    for fidelity in {request.fidelity for request in runs}:
        shapes = [request.shape for request in runs if request.fidelity == fidelity]
        assert BASELINE in shapes and len(set(shapes)) > 1


@pytest.mark.parametrize("compute", ["1h", "2h", "5h", "24h"])
def test_compute_goes_first_to_what_the_prior_knows_least_about(inline, pace, compute):
    """Both shapes are as deep as the baseline, so their runs cost about the same."""
    layers = [uniform(8, width, 4 * width, width // 64).layers for width in (640, 192, 576)]
    hourglass, thinner = replace(BASELINE, layers=sum(layers, ())), uniform(24, 448, 2400, 7)
    shapes = [BASELINE, replace(BASELINE, d_model=448, layers=thinner.layers), hourglass]
    search(space={"kind": "list", "shapes": [shape.to_dict() for shape in shapes]}, run={"compute": compute})
    runs = [request for job in inline.jobs for request in job.requests]
    larger = [run.shape for run in runs if run.fidelity != runs[0].fidelity and run.shape != BASELINE]
    assert larger[0] == hourglass


def test_an_interrupted_refinement_goes_on_within_the_same_compute(inline, pace):
    inline.interrupt_after = 12
    with pytest.raises(KeyboardInterrupt):
        search(name="cut", run={"compute": "2h"})
    assert nas.load("cut").front()
    found = nas.resume("cut", progress=False)
    runs = [(job.requests[0].shape, job.requests[0].fidelity, job.requests[0].seed) for job in inline.jobs]
    assert len(runs) == len(set(runs)) > 12 and found.summary()["compute_seconds"] < 1.15 * 7200


def test_results_say_when_the_gap_rests_on_the_prior(inline):
    def notes(**proxy):
        return " ".join(search(proxy=proxy).front().notes)

    assert "loss_gap rests on the prior" in notes(params="100k", tokens="1M", seeds=1)
    assert "rests on the prior" not in notes(**FULL_SIZE_RUNS)


def test_the_losses_behind_a_gap_cannot_be_replaced(inline):
    found = search(proxy={"params": "100k", "tokens": "1M", "seeds": 1})
    before = values(found, "loss")
    with pytest.raises(nas.BadInput, match="its loss_gap rests on them"):
        found.evaluate("loss", options={"best": 1 / 200}, replace=True, progress=False)
    assert values(found, "loss") == before
