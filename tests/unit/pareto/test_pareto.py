import math
import random
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st
from searching import brute_force_front

from nas.pareto.dominance import best, hypervolume_gain, undominated
from nas.pareto.estimate import Estimate, Noise, pooled

grids = st.integers(1, 6).flatmap(lambda k: st.lists(st.tuples(*[st.integers(-3, 3)] * k), max_size=25))


@given(grids)
def test_the_front_equals_a_brute_force_one(points):
    assert set(undominated(points)) == brute_force_front(dict(enumerate(points)))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("size", [2, 3])
def test_some_weights_reach_every_point_of_a_hollow_front(seed, size):
    rng = random.Random(seed)
    rays = [[rng.random() for _ in range(size)] for _ in range(15)]
    front = [
        [value / math.hypot(*ray) for value in ray] for ray in rays
    ]  # a weighted sum finds only its ends
    lows, highs = ([end(column) for column in zip(*front, strict=True)] for end in (min, max))
    for index, point in enumerate(front):
        weights = [
            1 / ((value - low) / (high - low) + 1e-3)
            for value, low, high in zip(point, lows, highs, strict=True)
        ]
        assert best(front, weights, front) == index


def test_the_score_ignores_units_and_follows_the_weights():
    front = [[1, 900], [2, 200], [3, 100]]
    assert best(front, [1, 1], front) == 1
    assert best(front, [1, 0], front) == 0
    assert best(front, [1, 50], front) == 2


def test_hypervolume_gain():
    assert hypervolume_gain([[0, 1], [1, 0], [1, 1]], last=1) == 0
    assert hypervolume_gain([[0, 1], [1, 0], [0, 0]], last=1) == pytest.approx(1 - 0.21 / 1.21)
    assert hypervolume_gain([[2], [1]], last=1) > 0.9


def test_intervals_hold_the_truth_nine_times_in_ten():
    rng, held = random.Random(0), []
    for _ in range(1500):
        groups = [[rng.gauss(mean, 0.1) for _ in range(3)] for mean in (0, 5)]
        held.append(abs(fmean(groups[0])) <= pooled(groups).of_mean(3).margin)
    assert fmean(held) == pytest.approx(0.9, abs=0.025)


def test_ties_use_the_noise_of_both():
    def estimate(value, error):
        return Estimate(value, "", None, None, 1, "proxy", {}, error=error)

    noisy = Noise(0.01, 100)
    close = estimate(1, noisy).against(estimate(1.02, noisy))
    assert close.verdict == "tie" and close.low < close.change < 0 < close.high
    assert estimate(1, noisy).against(estimate(1.03, noisy), "max").verdict == "worse"
    exact = estimate(1, Noise()).against(estimate(1.0001, Noise()))
    assert (exact.verdict, exact.low) == ("better", None)
