import math

import moocore
import numpy as np
import optuna
import pytest
from nas_search_spaces.aspect import Aspect

from nas import BadInput, Budget, Choice, NoMatch
from nas.plugins import draw_shapes
from nas.sampler import ShapeSampler, loss_prior
from nas.sampler.acquisition import ExpectedHypervolumeImprovement
from nas.sampler.gp import GaussianProcess, RungKernel, hyperprior

BUDGET = Budget(200_000)


def loss(shape):
    return 1.5 + 0.1 * math.log(shape.depth / 6) ** 2


def study_of(sampler, objective, directions, trials, **options):
    study = optuna.create_study(directions=directions, sampler=sampler)
    study.optimize(lambda trial: objective(trial, sampler.suggest_shape(trial)), n_trials=trials, **options)
    return study


def test_a_plain_study_finds_both_ends_of_the_front_and_repeats_nothing():
    sampler, shapes = ShapeSampler(Aspect(), BUDGET, known={1: lambda shape: shape.kv_bytes(1024)}), []

    def objective(trial, shape):
        shapes.append(shape)
        assert 0 <= trial.suggest_float("unrelated", 0, 1) <= 1
        return -loss(shape), shape.kv_bytes(1024)

    study = study_of(sampler, objective, ["maximize", "minimize"], 10, n_jobs=2)
    assert len(set(shapes)) == 10
    depths = {trial.params["depth"] for trial in study.best_trials}
    assert min(depths) <= 2 and max(depths) >= 5


def test_a_plain_study_learns_constraints():
    def objective(trial, shape):
        trial.set_constraint("depth", shape.depth - 3.5)
        return loss(shape)

    study = study_of(ShapeSampler(Aspect(), BUDGET), objective, ["minimize"], 8)
    assert study.best_trial.params["depth"] == 3


def test_a_space_that_runs_out_says_so():
    budget = Budget(200_000, knobs={"depth": Choice([2, 4]), "width": Choice([48])})
    with pytest.raises(NoMatch, match="all 2 shapes"):
        study_of(ShapeSampler(Aspect(), budget), lambda trial, shape: loss(shape), ["minimize"], 3)


def test_known_must_name_objectives_of_the_study():
    sampler = ShapeSampler(Aspect(), BUDGET, known={1: loss})
    with pytest.raises(BadInput, match="objectives are 0 to 0"):
        study_of(sampler, lambda trial, shape: loss(shape), ["minimize"], 1)


def test_a_plain_study_starts_from_published_runs_if_told_which_objective_is_a_loss():
    def first_shape(direction, **options):
        sampler = ShapeSampler(Aspect(), BUDGET, **options)
        return sampler.suggest_shape(optuna.create_study(direction=direction, sampler=sampler).ask())

    informed = first_shape("minimize", loss=0)
    assert first_shape("maximize", loss=0) == informed
    expected = loss_prior()([informed, *(draw.shape for draw in draw_shapes(Aspect(), BUDGET, 50))])
    assert expected[0] <= expected.min()


def test_loss_must_name_an_objective_that_is_learned():
    with pytest.raises(BadInput, match="loss is 0, which is also a key of known"):
        ShapeSampler(Aspect(), BUDGET, known={0: loss}, loss=0)
    with pytest.raises(BadInput, match="loss is 1, and the objectives are 0 to 0"):
        study_of(ShapeSampler(Aspect(), BUDGET, loss=1), lambda trial, shape: loss(shape), ["minimize"], 1)


@pytest.mark.parametrize("objectives", [1, 2, 3, 6])
def test_expected_gain_equals_the_mean_of_exact_hypervolumes(objectives):
    rng = np.random.default_rng(objectives)
    front, reference = rng.uniform(0.2, 0.8, (5, objectives)), np.full(objectives, 1.1)
    mean = rng.uniform(0.2, 0.5, (3, objectives))
    deviation = np.tile([0.2, 0.05, 0, 0, 0.05, 0][:objectives], (3, 1))
    before = moocore.hypervolume(front, ref=reference)
    exact = [
        np.mean([moocore.hypervolume(np.vstack([front, y]), ref=reference) for y in outcomes]) / before - 1
        for outcomes in rng.normal(mean, deviation, (1500, *mean.shape)).swapaxes(0, 1)
    ]
    improvement = ExpectedHypervolumeImprovement(front, reference, mean, deviation)
    assert improvement.expected == pytest.approx(exact, rel=0.1, abs=0.005)


def test_a_cheap_look_is_worth_more_the_more_it_reveals():
    gains = ExpectedHypervolumeImprovement(
        np.zeros((1, 1)), np.ones(1), np.full((3, 1), 0.1), np.full((3, 1), 0.1)
    )
    blind, some, sharp = gains.per_cost(np.array([[0, 0.05, 0.1]]), np.array([[0.1] * 3, [1.0] * 3]))
    assert blind == pytest.approx(gains.expected[0])
    assert blind < some < sharp


def test_the_kernels_gradient_is_that_of_its_values():
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.normal(size=(3, 4)).repeat(2, axis=0), [0, 1.4, 0, 2.8, 1.4, 2.8]])
    logs = rng.normal(*hyperprior(4))
    values, gradient = RungKernel(logs)(rows, eval_gradient=True)
    assert RungKernel(logs).diag(rows) == pytest.approx(values.diagonal())
    for index, nudge in enumerate(1e-6 * np.eye(len(logs))):
        change = (RungKernel(logs + nudge)(rows) - values) / 1e-6
        assert change == pytest.approx(gradient[..., index], rel=1e-3, abs=1e-4)


def test_the_surrogates_intervals_cover_new_readings():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(240, 3))
    values = np.sin(features[:, 0]) + 0.3 * features[:, 1] + rng.normal(0, 0.1, 240)
    mean, deviation, _ = GaussianProcess([1]).predict(features[:40], [0] * 40, values[:40], features[40:])
    errors = np.abs(mean - values[40:])
    assert errors.mean() < 0.15
    assert 0.8 < (errors < 1.645 * deviation).mean() < 0.98
