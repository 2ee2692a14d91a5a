"""Criteria that bring a prior, or a model of their own."""

import math
from dataclasses import replace

import numpy as np
import pytest
from sampling import LOSS, best, drawn, listed, run, truth

from nas.sampler import Criterion, Forecast, Observed, Strategy
from nas.sampler.gp import Surrogate
from nas.sampler.priors import PriorFeature, loss_prior

SCORE = Criterion("score", "expensive", "max", fidelity=True)


def log_loss(shapes):
    return np.array([math.log(truth(shape)["loss"]) for shape in shapes])


def gaps(shapes):
    return Forecast(100 * (np.exp(log_loss(shapes)) / 1.52 - 1), np.full(len(shapes), 0.3))


def predicted(criterion, data, shapes):
    surrogate = Surrogate(listed(60, criteria=[criterion], rungs=[1]), shapes)
    queries = [*data, *(Observed(None, shape, None, "waiting") for shape in shapes)]
    return surrogate.predict(data, queries, [criterion])


@pytest.mark.parametrize("criterion", [LOSS, SCORE])
def test_the_first_proposal_follows_the_prior(criterion):
    informed = listed(60, criteria=[replace(criterion, prior=log_loss)])
    assert best(run(informed, 1)) == min(truth(shape)["loss"] for _, shape in drawn()[:60])


@pytest.mark.parametrize("criterion", [LOSS, SCORE])
def test_a_prior_that_is_upside_down_is_overcome(criterion):
    misled = listed(60, criteria=[replace(criterion, prior=lambda shapes: -log_loss(shapes))], rungs=[1])
    trials = run(misled, 8, workers=1)
    assert best(trials[:1]) > 1.6
    assert best(trials) < 1.505


def test_a_shapes_prior_does_not_depend_on_which_others_are_asked_for_with_it():
    shapes = [shape for _, shape in drawn()[:30]]
    together, singly = (PriorFeature(loss_prior(), shapes[:10], rising=True) for _ in range(2))
    assert together(shapes) == pytest.approx([singly([shape])[0] for shape in shapes])


def test_a_criterions_own_model_speaks_for_tried_shapes_too_and_for_its_limits():
    gap, shapes = Criterion("gap", "expensive", high=0, predict=gaps), [shape for _, shape in drawn()[:60]]
    tried = Observed(0, shapes[0], None, "complete", 0, {"gap": {0: [99.0]}})
    posterior, feasible = predicted(gap, [tried], shapes)
    mean, sd, _ = gaps([shapes[0], *shapes])
    assert mean.min() < 0 < mean.max()
    assert posterior.mean[:, 0] == pytest.approx(mean)
    assert posterior.sd[:, 0] == pytest.approx(sd)
    assert feasible == pytest.approx([math.erfc(value / 0.3 / 2**0.5) / 2 for value in mean])


def test_an_error_that_will_last_counts_against_a_shape_but_not_in_its_limits():
    def unsure(shapes):
        return gaps(shapes)._replace(lasting_sd=2.0)

    shapes = [shape for _, shape in drawn()[:60]]
    (sure, within), (cautious, same) = (
        predicted(Criterion("gap", "expensive", high=0, predict=predict), [], shapes)
        for predict in (gaps, unsure)
    )
    assert cautious.mean == pytest.approx(sure.mean + 1) and same == pytest.approx(within)


def test_an_instant_gap_is_exact_and_no_logarithm_even_if_all_are_positive():
    shapes = [shape for _, shape in drawn()[:60] if gaps([shape])[0] > 0]
    posterior, _ = predicted(Criterion("gap", "instant", predict=gaps), [], shapes)
    assert posterior.mean[:, 0] == pytest.approx(gaps(shapes)[0])
    assert not posterior.sd.any()


def test_a_search_keeps_to_the_limit_on_a_predicted_criterion():
    def upside_down(shapes):
        return Forecast(-gaps(shapes).mean, gaps(shapes).sd)

    limit = Criterion("gap", "expensive", searched=False, high=-5, predict=upside_down)
    limited = listed(60, criteria=[replace(LOSS, prior=log_loss), limit], rungs=[1])
    assert gaps([Strategy(limited, "auto", 0).step([], 10).shape])[0] > 4.5
