"""Conditions: how they are read, and what they come to against a baseline."""

import math
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nas.errors import BadInput
from nas.pareto.where import parse_conditions

UNITS = {"latency": "ms", "weights": "bytes", "cache": "bytes", "gap": "%", "depth": ""}
BASELINE = {"latency": 10, "weights": 3e9, "cache": 1e9, "gap": 0, "depth": 30}


def limit(text, baseline=BASELINE):
    (condition,) = parse_conditions(text)
    return condition.limit(lambda name: UNITS.get(name, "ms"), baseline.get)


@given(
    st.lists(
        st.tuples(
            st.lists(
                st.sampled_from(["loss", "latency@laptop", "loss.perplexity", "bandwidth"]),
                min_size=1,
                max_size=3,
            ).map(tuple),
            st.sampled_from(["<=", "<", ">", ">=", "==", "!="]),
            st.floats(-1e6, 1e6).map(lambda value: round(value, 3)),
            st.sampled_from(["", " "]),
        ),
        min_size=1,
        max_size=4,
    )
)
def test_conditions_read_back(parts):
    texts = [f"{f'{gap}+{gap}'.join(names)}{gap}{op}{gap}{value}ms" for names, op, value, gap in parts]
    parsed = parse_conditions(" and ".join(texts))
    limits = [condition.limit(lambda _: "ms") for condition in parsed]
    assert [(one.names, one.operator, one.threshold) for one in limits] == [part[:3] for part in parts]
    assert parse_conditions(map(str, parsed)) == parsed


BOUNDS = st.lists(
    st.sampled_from(["baseline", "*", "/", "+", "-", " ", "0", "0.8", "1e99", "%", "ms", "GB", "(", "nan"]),
    max_size=6,
).map("".join)


@given(st.text(max_size=40) | BOUNDS.map("latency<={}".format))
def test_any_text_is_a_condition_or_bad_input(text):
    with suppress(BadInput):
        for condition in parse_conditions(text):
            assert math.isfinite(condition.limit(lambda _: "ms", lambda _: 10).threshold)


@pytest.mark.parametrize(
    ("text", "threshold"),
    [
        ("latency <= 0.8 * baseline", 8),
        ("latency<=baseline*0.8", 8),
        ("latency ≤ 80% * Baseline", 8),
        ("latency <= baseline - 20%", 8),
        ("latency <= baseline / 4", 2.5),
        ("latency <= baseline + 500us", 10.5),
        ("latency <= 0.7 * baseline", 7),
        ("latency < baseline", 10),
        ("gap <= baseline + 0.5%", 0.5),
        ("depth >= baseline - 2", 28),
        ("weights + cache <= 6GB", 6e9),
        ("weights+cache <= 0.5 * baseline", 2e9),
    ],
)
def test_thresholds(text, threshold):
    assert limit(text).threshold == threshold


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("latency + cache <= 5", "latency is in ms, cache is in bytes"),
        ("latency <= baseline + 2MB", "cannot be converted"),
        ("latency <= 0 * baseline", "above zero"),
        ("latency <= baseline / 0", "above zero"),
        ("latency <= baseline * baseline", "baseline"),
        ("latency <= 0.8 baseline", r"like 0.8 \* baseline"),
        ("weights - cache <= 1GB", "cannot read"),
    ],
)
def test_a_mistake_is_named(text, words):
    with pytest.raises(BadInput, match=words):
        limit(text)


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os').system('x')<1",
        "loss<1 or depth>2",
        "1<loss<2",
        "loss=<2",
        "loss<1+1",
        "loss<baseline.__class__",
        "loss<2**baseline",
    ],
)
def test_conditions_are_never_evaluated(text):
    with pytest.raises(BadInput):
        limit(text)


def test_without_the_baselines_value_nothing_meets_or_breaks_a_limit():
    unknown = limit("latency <= 0.8 * baseline", {})
    assert not (unknown.is_known or unknown.holds(1) or unknown.is_broken(1e9))
    assert not limit("latency != baseline", {}).holds(1)


def test_a_miss_gives_the_threshold_in_its_unit():
    assert limit("latency<=0.8*baseline").describe_miss(9) == "latency is 9 ms, not <= 0.8*baseline (8 ms)"
