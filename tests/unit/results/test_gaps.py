"""What users see of a gap at full size, on a search whose figures are set by hand."""

import csv
import io
import re

import pytest
from gaps import DISAGREEMENT, ODD_NAME, TOKENS, TRIALS, written
from searching import cli, cli_json

import nas
from nas.export.card import Card, Row, render
from nas.pareto.estimate import Estimate
from nas.pareto.gap import difference, format_gap, format_tokens_needed
from nas.scaling.estimator import LossEstimator
from nas.scaling.savings import savings_at_full_size
from nas.shape import PRESETS
from nas.shape.shrinking import Shrinking


@pytest.fixture
def search(here):
    written("some")
    return nas.load("some")


@pytest.mark.parametrize(
    ("gap", "extra", "words"),
    [
        (1, 35.2, "35% more tokens"),
        (1, 99.7, "2.0x the tokens"),
        (1, 110, "2.1x the tokens"),
        (3, 2400, "25x the tokens"),
        (-1, -20, "20% fewer tokens"),
        (0.01, 0.2, "the same tokens"),
        (9, None, "over 100x the tokens"),
        (-9, None, "under 1% of the tokens"),
    ],
)
def test_extra_tokens_in_words(gap, extra, words):
    assert format_tokens_needed(gap, extra) == words


def test_an_end_that_rounds_to_zero_keeps_its_side():
    assert format_gap(0.5, 0.01, 1) == "+0.50% (+0.0 to +1.0)"
    assert format_gap(0.5, -0.01, 1) == "+0.50% (-0.0 to +1.0)"


def test_the_front_has_each_gap_with_its_sources_and_its_tokens(search):
    text = cli("front", "some").stdout
    table = text.split("\n\n")[1]
    assert max(map(len, table.splitlines())) <= 104
    assert re.search(
        r" \+0.80% \(-0.1 to \+1.2\) +prior \+1.00%.*\n.* 35% more tokens \(tie\) +proxy -0.20%", table
    )
    assert re.search(r" -0.50% \(-0.9 to -0.1\) +prior -0.30%.*\n.* 20% fewer tokens +\+33", table)
    assert "2.1x the tokens" in table and "over 100x the tokens" in table and ODD_NAME in table
    assert "tied" not in table and "All shapes: tied embeddings." in text and "after 100B tokens" in text
    assert "Recommended: the baseline" in text
    limited = cli("front", "some", "--where", "depth<15").stdout
    assert "1.50% above the baseline's (+0.9 to +2.1), which is worse" in limited


def test_a_gap_ties_with_the_baseline_if_its_interval_holds_zero(search):
    trials = search.trials()
    against = [trial.against_baseline["drop"] for trial in trials[1:]]
    assert [found.verdict for found in against] == ["better", "tie", "worse", "worse"]
    assert [(found.change, found.low, found.high) for found in against] == [row[1] for row in TRIALS[1:]]
    assert trials[0].ties["drop"] == [3] and 1 in trials[2].ties["drop"]
    mirrored = search.compare(1, 2).metrics["drop"]
    assert (mirrored.low, mirrored.high, mirrored.verdict) == (0.1, 0.9, "worse")


def test_no_share_is_taken_of_a_value_in_percent(search):
    rows = {
        row["metric"]: row for row in cli_json("compare", "some", "--trial", 4, "--against", 2)["metrics"]
    }
    assert set(rows) == {"fit", "wait", "held", "drop"}
    assert (rows["drop"]["change"], rows["drop"]["share"]) == (2, None) and rows["wait"]["share"] < 0
    assert any("too wide: drop" in warning for warning in search.compare(4, 2).warnings)
    assert not any("too wide" in warning for warning in search.compare(4).warnings)
    ours, theirs = (Estimate(value, "%", None, None, 1, "exact", {}) for value in (60, 50))
    assert difference(ours, theirs, "max") == nas.Difference(10, None, None, None, "better")


def test_one_trial_shows_its_name_its_gap_and_its_warnings(search):
    text = cli("show", "some", "--trial", 3).stdout
    assert f"{ODD_NAME} (18 x 768" in text and DISAGREEMENT in text and "which is a tie" in text
    assert "with 35% more tokens. The prior alone says +1.00%, and the proxies alone -0.20%." in text
    assert "Even 100x the tokens" in cli("compare", "some", "--trial", 5).stdout
    assert "+1.50% (+0.9 to +2.1)" in cli("trials", "some").stdout


def test_json_and_csv_have_the_name_and_the_further_values(search):
    trial = cli_json("trials", "some")["trials"][2]
    assert (trial["name"], trial["warnings"]) == (ODD_NAME, [DISAGREEMENT])
    rows = list(csv.DictReader(io.StringIO(cli("trials", "some", "--format", "csv").stdout)))
    wanted = {"name": ODD_NAME, "drop": "0.8", "drop_low": "-0.1", "drop.extra_tokens": "35.0"}
    assert wanted.items() <= rows[2].items() and "drop.prior_low" not in rows[2]
    assert rows[4]["drop.extra_tokens"] == rows[1]["drop.proxy"] == ""


def test_warnings_about_proxies_come_only_with_a_front_that_they_rank(search):
    assert search.front().warnings == [f"{DISAGREEMENT} (trial 3)"]
    by_proxy = " ".join(search.front(objectives="fit,held").warnings)
    assert "biased toward shallow shapes" in by_proxy and "loss_gap" not in by_proxy
    written("plain", objectives=("fit", "held"), with_gap=False)
    assert sum("search loss_gap" in warning for warning in nas.load("plain").front().warnings) == 1


def test_the_gate_takes_a_gap_as_a_ratio_of_losses(search):
    assert search.check("drop<0%").verdict == "pass"
    assert search.check("drop<=0% and depth<35").findings[1]["reason"].endswith("It is the baseline.")
    assert search.check("drop<=0.5% and depth<20").verdict == "inconclusive"
    for name, shift in (("before", -1), ("after", -0.5)):
        written(name, objectives=("drop",), shift=shift)
    # The best loss goes from 98.5% of the baseline's to 99%, though its gap loses a third.
    assert (
        "is 0.51% ±0.57% worse (-1.5% to -1%)"
        in nas.load("after").check(against="before").findings[2]["reason"]
    )


def test_the_card_says_what_the_gap_means(search):
    metrics = search.trial(4).metrics.items()
    rows = [Row(name, got.value, got.unit, got.source, got.low, got.high) for name, got in metrics]
    card = render(Card("some", rows), search.shape(4), [], has_weights=False)
    assert "drop: At full size its loss is 1.50% above" in card and "2.1x the tokens" in card
    assert "| drop | 1.5% | 0.9% to 2.1% | predicted |" in card and "drop.prior" not in card


def test_savings_need_no_ladder(search):
    answer = cli_json("savings", "some", "--trial", 4)
    full_size = answer["full_size"]
    assert answer["loss"] is None
    assert answer["savings"] == [row | {"loss": None} for row in full_size["savings"]]
    assert (full_size["tokens"], full_size["gap"]) == (TOKENS, {"value": 1.5, "low": 0.9, "high": 2.1})
    assert 1 < full_size["factor"]["low"] < full_size["factor"]["value"] < full_size["factor"]["high"]
    flops, kv_cache, params = answer["savings"]
    assert all(row["low"] < row["share"] < row["high"] for row in (flops, kv_cache, params))
    assert kv_cache["reference_cost"] == search.trial(1).metrics["held"].value
    assert (
        kv_cache["cost"] > search.trial(4).metrics["held"].value and params["share"] < 0 < kv_cache["share"]
    )
    assert cli("savings", "some", "--trial", 4).stdout.startswith("At full size, after 100B tokens")
    assert search.savings(4, 2).full_size.gap[0] == pytest.approx(100 * (101.5 / 99.5 - 1))
    assert search.savings(2).full_size.factor[2] < 1


def test_savings_that_cannot_be_given_say_why(search):
    written("plain", objectives=("fit", "held"), with_gap=False)
    written("far", shift=500)
    for arguments, words in (
        (["plain", "--trial", 2], "search or track loss_gap"),
        (["some", "--loss", 2], "only a search with a [ladder]"),
        (["far", "--trial", 2], "no change of size by up to 100 times"),
    ):
        result = cli("savings", *arguments)
        assert result.exit_code == 2 and words in " ".join(result.stderr.split())


def test_a_smaller_copy_saves_nothing_at_equal_loss():
    large, serving = PRESETS["llama-3.1-70b"], nas.Serving(context=8192)
    small = Shrinking(0.25, large.vocab, 8192)(large)
    (gap,) = LossEstimator(large, 10**13, 8192).gaps([small])
    found = savings_at_full_size(small, large, (gap.value, gap.low, 900), 10**13, serving)
    assert found.factor[0] == pytest.approx(4, rel=0.05)
    assert [saving.share for saving in found.costs.values()] == pytest.approx([0, 0, 0], abs=0.06)
    assert found.factor[2] == 100 and "cut off" in found.warnings[0]
