import math
import subprocess
import sys
from dataclasses import replace
from itertools import islice

import optuna
import pytest
from sampling import KV, LATENCY, LOSS, advanced, best, complete, drawn, listed, problem, run, truth

from nas.sampler import Criterion, Observed, Promote, ShapeSampler, Strategy
from nas.sampler.acquisition import Acquisition
from nas.sampler.candidate_pool import CandidatePool
from nas.sampler.gp import Surrogate
from nas.sampler.sampler import OBSERVED
from nas.sampler.study import DefaultStudy, StockStudy

QUICK_SAMPLERS = ["auto", "tpe", "nsga2", "random", "grid"]


@pytest.mark.parametrize("sampler", QUICK_SAMPLERS)
def test_a_small_search_finishes_some_shapes_and_stops_others(sampler):
    trials = run(problem(), 16, sampler)
    assert len(trials) == 16
    assert 2 <= len(complete(trials)) <= 10
    assert best(complete(trials)) < best(trials) + 0.01


@pytest.mark.parametrize("sampler", QUICK_SAMPLERS)
def test_a_list_is_tried_in_full_and_then_the_search_ends(sampler):
    trials = run(listed(14), 50, sampler)
    assert {trial.shape for trial in trials} == {draw.shape for draw in drawn()[:14]}
    assert complete(trials)


@pytest.mark.parametrize("sampler", QUICK_SAMPLERS)
def test_knobs_that_build_nothing_cost_nothing(sampler):
    pool = drawn()[:12]
    picky = replace(
        problem(size=12),
        build=lambda values: next((shape for known, shape in pool if known == values), None),
    )
    assert len(run(picky, 20, sampler)) == 12


@pytest.mark.parametrize("sampler", QUICK_SAMPLERS)
def test_a_fresh_strategy_carries_on(sampler):
    first = run(problem(), 12, sampler)
    resumed = run(problem(), 16, sampler, trials=first)
    assert len({trial.shape for trial in resumed}) == 16


def test_optunas_gaussian_process_goes_past_its_random_start_with_a_limit():
    limited = problem([LOSS, replace(LATENCY, high=0.6, searched=False)], rungs=[1])
    trials = run(limited, 12, "gp", workers=1)
    assert {trial.state for trial in trials} == {"complete", "infeasible"}
    assert len(trials) == 12


def test_stock_samplers_are_told_of_limits_as_constraints():
    limited = problem([LOSS, replace(LATENCY, high=0.6, searched=False)], rungs=[1])
    trials = run(limited, 10, "random")
    stock = StockStudy(Acquisition(limited, CandidatePool(limited), 0), "random", resumed=0)
    stock.propose(trials, 1)
    told = stock.study.get_trials(states=[optuna.trial.TrialState.COMPLETE])
    broken = {str(trial.params): trial.constraints["limits"] > 0 for trial in told}
    assert set(broken.values()) == {True, False}
    assert broken == {str(trial.values): trial.state == "infeasible" for trial in trials}


def test_the_default_sampler_chooses_from_what_its_study_holds():
    single = listed(60, criteria=[LOSS], rungs=[1])
    others = [advanced(single, Observed(None, shape, None, "running")) for _, shape in drawn()[60:90]]
    default = DefaultStudy(Acquisition(single, CandidatePool(single), 0))
    (informed,) = default.propose(others, 1)
    study = default.study
    assert type(study.sampler) is ShapeSampler
    assert [trial.user_attrs.get(OBSERVED) for trial in study.trials] == [*others, None]

    # What is written to the study alone changes the next choice.
    study.ask().set_user_attr(OBSERVED, Observed(0, informed.shape, informed.values, "running"))
    assert study.sampler.suggest_shape(study.ask()) != informed.shape
    assert default.propose([], 1)[0].shape != informed.shape
    assert not any(trial.user_attrs[OBSERVED] for trial in study.trials[: len(others)])


def test_a_step_fits_the_model_once_and_within_ask_unless_a_trial_waits(monkeypatch):
    events = []

    def logged(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: events.append(name) or method(*args))

    logged(Surrogate, "predict")
    logged(ShapeSampler, "sample_relative")
    logged(Strategy, "step")
    run(problem(), 10)
    steps = {tuple(step.split()) for step in " ".join(events).split("step")}
    assert steps == {(), ("sample_relative", "predict"), ("predict", "sample_relative"), ("predict",)}


def test_the_same_seed_gives_the_same_search():
    assert run(problem(), 8, seed=3) == run(problem(), 8, seed=3)


def test_the_pool_is_topped_up():
    rest = iter(drawn()[2:9])
    growing = replace(problem(size=2), more=lambda count: list(islice(rest, 2)), build=lambda values: None)
    strategy = Strategy(growing, "random", 0)
    tried = [Observed(id, shape, values, "running") for id, (values, shape) in enumerate(drawn()[:8])]
    assert strategy.step(tried, 5) == drawn()[8]


@pytest.mark.parametrize("sampler", ["auto", "tpe"])
@pytest.mark.parametrize("rungs", [(1,), (1, 4, 16)])
@pytest.mark.parametrize(
    "criteria",
    [
        [LOSS],
        [Criterion("zero", "expensive", fidelity=True)],
        [LATENCY, Criterion("score", "expensive", "max")],
        [
            LOSS,
            LATENCY,
            KV,
            Criterion("score", "expensive", "max", fidelity=True),
            Criterion("zero", "expensive"),
            Criterion("narrowest", "instant", "max"),
        ],
    ],
    ids=lambda criteria: "+".join(criterion.name for criterion in criteria),
)
def test_any_mix_of_criteria(criteria, rungs, sampler):
    trials = run(problem(criteria, rungs), 8, sampler)
    assert len(trials) == 8
    assert complete(trials)


def test_with_nothing_expensive_the_front_comes_first():
    trials = run(listed(60, criteria=[KV, Criterion("loss", "instant")], rungs=[1]), 20)
    points = {(truth(shape)["kv"], truth(shape)["loss"]) for _, shape in drawn()[:60]}
    front = {p for p in points if not any(q != p and q[0] <= p[0] and q[1] <= p[1] for q in points)}
    assert {(truth(t.shape)["kv"], truth(t.shape)["loss"]) for t in trials[: len(front)]} == front


@pytest.mark.parametrize("criterion", [LOSS, Criterion("score", "expensive", "max", fidelity=True)])
def test_one_objective_finds_the_best_shape_and_trains_few_in_full(criterion):
    trials = run(problem([criterion]), 16)
    assert best(complete(trials)) < 1.505
    assert len(complete(trials)) <= 7


def test_a_limit_on_latency_is_learned():
    limited = problem([LOSS, replace(LATENCY, high=0.33, searched=False)])
    assert sum(truth(shape)["latency"] > 0.33 for _, shape in drawn()) > 90
    trials = run(limited, 12)
    assert sum(trial.state == "infeasible" for trial in trials) <= 5
    assert best(complete(trials)) < 1.56


def test_a_limit_on_loss_is_not_judged_by_short_runs():
    trials = run(problem([replace(LOSS, high=1.54), KV]), 12)
    assert min(trial.readings["loss"][0][0] for trial in trials) > 2
    assert complete(trials)


def test_a_region_that_fails_is_left():
    trials = run(problem([LOSS], rungs=[1]), 20, fails=lambda shape: shape.depth > 3)
    assert sum(shape.depth > 3 for _, shape in drawn()) > 70
    assert sum(trial.state == "failed" for trial in trials) <= 7


def test_a_search_in_which_everything_fails_ends():
    assert [trial.state for trial in run(problem(), 6, fails=lambda shape: True)] == ["failed"] * 6


def test_running_trials_send_workers_elsewhere():
    known = [
        advanced(problem(rungs=[1]), Observed(None, shape, None, "running")) for _, shape in drawn()[:30]
    ]
    trials = run(problem(rungs=[1]), 4, workers=4, others=known)
    assert len({trial.shape.depth for trial in trials}) >= 3


def test_other_searches_warm_the_model_up():
    single = listed(60, criteria=[LOSS], rungs=[1])
    others = [advanced(single, Observed(None, shape, None, "running")) for _, shape in drawn()[60:90]]
    for seed in range(2):
        assert best(run(single, 1, seed=seed, others=others)) < 1.505 < best(run(single, 1, seed=seed))


def test_promotion_follows_the_predicted_final_loss():
    rungs = problem([LOSS])
    by_depth = {}
    for _, shape in drawn():
        by_depth.setdefault(shape.depth, []).append(shape)

    def reversing(id, shape, reached):
        """The shallow lead at the first rung and trail at the last."""
        tilt = 0.05 * math.log(shape.depth)
        curve = [2 + tilt, 1.7, 1.5 - tilt][: reached + 1]
        readings = {"loss": {rung: [value] for rung, value in enumerate(curve)}}
        return Observed(id, shape, None, "waiting" if reached < 2 else "complete", reached, readings)

    others = [reversing(None, by_depth[depth][copy], 2) for depth in (2, 3, 5, 7) for copy in (0, 1)]
    trials = [reversing(0, by_depth[2][2], 0), reversing(1, by_depth[7][2], 0)]
    assert Strategy(rungs, "auto", 0).step([*others, *trials], 0) == Promote(1)


def test_a_long_history_still_gives_a_new_shape(monkeypatch):
    for name in ("BEST", "NEWEST", "EVENLY_SPACED"):
        monkeypatch.setattr(f"nas.sampler.gp.{name}", 4)
    trials = run(problem(), 20)
    assert len(trials) == 20
    assert best(complete(trials)) < best(trials) + 0.01


def test_it_loads_neither_torch_nor_ray_nor_the_store():
    code = "import sys, nas.sampler; print({'torch', 'ray', 'nas.store'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
