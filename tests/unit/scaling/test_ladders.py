"""Savings at equal loss and forecasts from ladders, on curves whose answer is known."""

from itertools import product

import numpy as np
import pytest

from nas.errors import BadInput
from nas.scaling import Point, Size, Target, extrapolate_ladder, savings_at_equal_loss

SIZES = (1, 3, 9, 27)


def ladder(flops=1.0, kv_cache=1.0, exponent=0.25, sizes=SIZES, noise=0.0, seeds=2, rng=None):
    """A family that needs these multiples of the costs for any loss."""
    rng = rng or np.random.default_rng(0)
    return [
        Size(
            ((1.5 + 1.5 * size**-exponent) * (1 + noise * rng.normal(size=seeds))).tolist(),
            {"flops": 1e6 * flops * size, "kv_cache": 1e3 * kv_cache * size**0.6},
        )
        for size in sizes
    ]


def test_known_savings_are_found():
    found = savings_at_equal_loss(ladder(0.78, 0.85, sizes=(2, 5, 12, 40)), ladder(), loss=2.5)
    assert {name: each.share for name, each in found.costs.items()} == pytest.approx(
        {"flops": 0.22, "kv_cache": 0.15}, abs=0.005
    )
    assert found.costs["flops"].reference_cost == pytest.approx(1e6 * 1.5**4, rel=0.01)
    assert not found.warnings


@pytest.mark.parametrize("loss", [2.3, 2.7])
def test_with_other_exponents_the_saving_depends_on_the_loss(loss):
    found = savings_at_equal_loss(ladder(1.3, exponent=0.3), ladder(), loss).costs["flops"]
    assert found.share == pytest.approx(1 - 1.3 * (1.5 / (loss - 1.5)) ** (1 / 0.3 - 1 / 0.25), abs=0.01)


@pytest.mark.parametrize(("seeds", "sizes"), [(1, SIZES), (3, SIZES[:3])])
def test_the_intervals_of_savings_hold_the_truth(seeds, sizes):
    held, widths, rng = [], [], np.random.default_rng(1)
    for _ in range(40):
        ours, theirs = (ladder(each, sizes=sizes, noise=0.004, seeds=seeds, rng=rng) for each in (0.78, 1))
        flops = [[Size(each.losses, {"flops": each.costs["flops"]}) for each in x] for x in (ours, theirs)]
        found = savings_at_equal_loss(*flops).costs["flops"]
        held.append(found.low <= 0.22 <= found.high)
        widths.append(found.high - found.low)
    assert np.mean(held) >= 0.85
    assert np.mean(widths) < 0.12


def test_a_loss_that_a_ladder_did_not_reach_is_refused():
    with pytest.raises(BadInput, match="not both cover 2"):
        savings_at_equal_loss(ladder(0.78), ladder(), 2.0)


def test_a_cost_without_a_curve_is_exact_or_left_out():
    ours, theirs = (
        [Size(rung.losses, {"fixed": fixed, "falling": 1 / rung.costs["flops"]}) for rung in ladder()]
        for fixed in (30, 40)
    )
    found = savings_at_equal_loss(ours, theirs)
    assert found.costs == {"fixed": (0.25, 0.25, 0.25, 30, 40)}
    assert "falling is left out" in found.warnings[0]


@pytest.mark.parametrize(
    ("family", "cause"),
    [
        (ladder(sizes=[1]), "1 of the 2 rungs"),
        (ladder(flops=0), "above zero"),
        ([Size([], {}), *ladder()], "needs a loss"),
        (ladder(sizes=[100, 300]), "not both cover"),
    ],
)
def test_ladders_that_cannot_be_compared_are_refused(family, cause):
    with pytest.raises(BadInput, match=cause):
        savings_at_equal_loss(family, ladder())


# Factors on the terms in size and in tokens: `deep` trails in short runs, and leads in long ones.
FACTORS = {"usual": (1, 1), "deep": (0.92, 1.15), "wide": (1.1, 0.95)}


def truth(name, params, tokens):
    size, length = FACTORS[name]
    return 1 + 0.5 * size * (params / 1e5) ** -0.25 + 0.5 * length * (tokens / 1e6) ** -0.45


def points(noise=0.0, seed=0, sizes=(5e4, 1.5e5, 4.5e5), lengths=(2.5e5, 1e6, 4e6)):
    rng = np.random.default_rng(seed)
    return [Point(*run, truth(*run) * (1 + noise * rng.normal())) for run in product(FACTORS, sizes, lengths)]


def targets(params=4e6, tokens=8e7):
    return dict.fromkeys(FACTORS, Target(params, tokens))


def test_a_ladder_finds_an_order_that_its_runs_do_not_show():
    assert truth("deep", 1.5e5, 1e6) > truth("usual", 1.5e5, 1e6)
    found = extrapolate_ladder(points(), targets())
    assert found.candidates.keys() == targets().keys()
    for name, each in found.candidates.items():
        assert each.loss == pytest.approx(truth(name, 4e6, 8e7), rel=0.01)
    assert sorted(FACTORS, key=lambda name: found.candidates[name].loss) == ["deep", "usual", "wide"]
    assert not found.warnings


def test_the_intervals_of_forecasts_hold_the_truth():
    losses = []
    for seed in range(10):
        found = extrapolate_ladder(points(0.005, seed, (5e4, 2e5), (5e5, 2e6)), targets()).candidates
        for name in ("deep", "wide"):
            real, each = truth(name, 4e6, 8e7), found[name]
            losses.append(each.low <= real <= each.high)
    assert np.mean(losses) >= 0.85


def test_a_far_target_gets_warnings_and_wider_intervals():
    near, far = (extrapolate_ladder(points(), each) for each in (targets(), targets(1e9, 2e12)))
    assert "far beyond the ladder" in far.warnings[0]
    assert "2,000 tokens per parameter" in far.warnings[1]
    near_reach, far_reach = (x.candidates["deep"].high / x.candidates["deep"].low for x in (near, far))
    assert far_reach > near_reach


@pytest.mark.parametrize(
    ("runs", "cause"),
    [
        (points()[:9], "has a target but no run"),
        (points(sizes=[1e5]), "two sizes"),
        ([*points(), Point("deep", 1e5, 1e6, float("nan"))], "above zero"),
    ],
)
def test_a_ladder_that_cannot_tell_is_refused(runs, cause):
    with pytest.raises(BadInput, match=cause):
        extrapolate_ladder(runs, targets())
