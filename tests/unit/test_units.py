import pytest
from hypothesis import given
from hypothesis import strategies as st

from nas.errors import BadInput
from nas.hashing import digest
from nas.units import format_count, parse_count, parse_duration, parse_fraction, parse_quantity


@pytest.mark.parametrize(
    "text", ["125M", "125m", "1.25e8", "125_000_000", "125,000,000", " 125 M", 1.25e8, "0.125B"]
)
def test_every_spelling_of_a_count(text):
    assert parse_count(text) == 125_000_000


@pytest.mark.parametrize(
    "text", ["1,25", "1.2.3", "125MB", "1.5", "", "M", "nan", "inf", "1e999", True, "0,125", "9" * 99]
)
def test_what_is_no_count(text):
    with pytest.raises(BadInput):
        parse_count(text)


@given(st.integers(1, 10**15))
def test_counts_read_back(count):
    assert parse_count(f"{count:,}") == parse_count(f"{count:_}") == count
    assert parse_quantity(format_count(count).replace("P", "e15"), "") == pytest.approx(count, rel=0.006)


@pytest.mark.parametrize(
    ("text", "unit", "value"),
    [
        ("5ms", "ms", 5),
        ("500us", "ms", 0.5),
        ("0.02 s", "ms", 20),
        ("2MiB", "bytes", 2**21),
        ("2MB", "bytes", 2e6),
        ("1GB", "MB", 1000),
        ("1B", "params", 1e9),
        ("1B", "bytes", 1),
        ("1.5 nats", "nats", 1.5),
        ("80%", "", 0.8),
    ],
)
def test_quantities(text, unit, value):
    assert parse_quantity(text, unit) == value


@pytest.mark.parametrize(
    ("text", "unit"), [("5MiB", "ms"), ("5ms", "bytes"), ("5ms", "nats"), ("2M", "bytes"), ("5m", "ms")]
)
def test_a_unit_of_another_kind_is_refused(text, unit):
    with pytest.raises(BadInput, match="cannot be converted"):
        parse_quantity(text, unit)


def test_shares_and_durations():
    assert parse_fraction("3%") == parse_fraction(0.03) == 0.03
    assert parse_duration("8h") == parse_duration("480m") == parse_duration(28_800)
    with pytest.raises(BadInput, match="3%"):
        parse_fraction(3)


def test_stored_hashes_never_change():
    assert digest({"b": [1, 2.5], "a": None}) == "e57f5d37865437a8"
