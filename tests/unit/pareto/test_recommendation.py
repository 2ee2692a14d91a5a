"""The rule that recommends a shape. Points are a gap in %, a latency and a cache."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nas.pareto.recommendation import Axis, Baseline, format_chance, recommend

AXES = [Axis("loss_gap", is_gap=True), Axis("latency"), Axis("kv_cache")]
BASELINE = (0.0, 10.0, 100.0)


def chosen(front, chances=None, allowed=True, with_baseline=True):
    """Unless `chances` says otherwise, a point that is no worse is 90% sure to be so."""
    front = [tuple(map(float, point)) for point in front]

    def chance(row):
        return (chances or {}).get(front[row], 0.9 if front[row][0] <= 0 else 0.2)

    row = front.index(BASELINE) if BASELINE in front else None
    baseline = Baseline(BASELINE, row, allowed, chance, gains=lambda _: True)
    row, reason = recommend(front, AXES, baseline if with_baseline else None)
    assert reason.endswith(".") and ". " not in reason
    return front[row], reason


def test_it_is_the_fastest_shape_that_is_likely_no_worse():
    front = [(-1, 9.5, 100), (-0.3, 8, 50), (0.4, 5, 40)]
    assert chosen(front) == (
        (-0.3, 8, 50),
        "It has the least latency of the shapes that are likely to match the baseline's loss at no higher "
        "cost (90% chance), with 20% less latency and 50% less kv_cache.",
    )
    assert chosen(front, {(-0.3, 8, 50): 0.55})[0] == (-1, 9.5, 100)


def test_if_none_is_likely_the_reason_says_so():
    point, reason = chosen([(-0.2, 9, 100), (-0.1, 8, 50)], {(-0.2, 9, 100): 0.6, (-0.1, 8, 50): 0.55})
    assert point == (-0.2, 9, 100) and "likeliest" in reason and "60% chance" in reason


@pytest.mark.parametrize(
    ("front", "words"),
    [
        ([BASELINE, (0.5, 5, 50)], "no other shape is likely to match its loss"),
        ([BASELINE, (-0.2, 20, 200)], "0.2% less loss, 100% more latency and 100% more kv_cache"),
    ],
)
def test_the_baseline_is_kept_if_nothing_is_better(front, words):
    point, reason = chosen(front)
    assert point == BASELINE and reason.startswith("Keep the baseline: ") and words in reason


def test_a_small_cost_is_paid_for_a_large_gain():
    point, reason = chosen([BASELINE, (-0.2, 10.2, 50)])
    assert point == (-0.2, 10.2, 50) and "2% more latency and 50% less kv_cache" in reason


def test_limits_that_exclude_the_baseline():
    assert chosen([(-0.2, 8, 300), (1, 5, 50)], allowed=False)[0] == (-0.2, 8, 300)
    point, reason = chosen([(0.4, 8, 80), (1, 5, 50)], allowed=False)
    assert point == (0.4, 8, 80) and reason.startswith("Keep the baseline if") and "20% chance" in reason


def test_with_no_baseline_a_little_loss_is_traded():
    front = [(0, 20, 100), (0.4, 10, 50), (0.6, 5, 25)]
    assert chosen(front, with_baseline=False) == (
        (0.4, 10, 50),
        "Its loss is within 0.5% of the best shape's, with 50% less latency and 50% less kv_cache.",
    )


def test_a_maximised_objective_is_worded_its_way():
    axes = [Axis("accuracy", -1), Axis("throughput", -1)]
    baseline = Baseline((-0.8, -100.0), None, True, lambda _: 1, lambda _: True)
    row, reason = recommend([(-0.9, -110.0), (-0.8, -150.0), (-0.7, -300.0)], axes, baseline)
    assert row == 1 and "the most throughput" in reason and "50% more throughput" in reason


POINTS = st.tuples(st.integers(-20, 20).map(lambda n: n / 10), st.integers(5, 15), st.integers(50, 150))


@given(st.lists(POINTS, max_size=8, unique=True), st.sampled_from([(50, 0.01, 1), (-3, 1e4, 1e6)]), st.data())
def test_neither_an_extreme_nor_the_order_moves_it(others, extreme, data):
    front = list({BASELINE, *others})
    assert chosen(data.draw(st.permutations([*front, extreme])))[0] == chosen(front)[0]


@given(st.lists(POINTS, max_size=8, unique=True))
def test_it_never_has_more_loss_than_an_allowed_baseline(others):
    assert chosen(list({BASELINE, *others}))[0][0] <= 0


def test_the_tails_of_a_chance_are_not_spelled_out():
    assert list(map(format_chance, (0.001, 0.666, 0.999))) == ["under 5%", "67%", "over 95%"]
