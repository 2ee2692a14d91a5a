"""A front in the terminal, in a notebook and on an export's card."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from databases import add, opened
from gaps import DISAGREEMENT, ODD_NAME, written
from searching import cli

import nas
from nas.results.layout import figure


@pytest.fixture
def search(here):
    written("some")
    return nas.load("some")


def test_heads_are_printed_only_where_they_vary(search):
    assert "9 heads, 3 KV heads" in cli("front", "some").stdout
    writer = opened("plain")
    for loss, latency in ((2, 2), (3, 1)):
        add(writer, loss=[loss - 0.01, loss + 0.01], latency=[latency, latency])
    writer.close("finished", None)
    assert "heads" not in cli("front", "plain").stdout


def test_a_lopsided_interval_is_given_by_its_ends(search):
    def shown(low, high):
        estimate = nas.Estimate(27, "ms", low, high, 1, "predicted", {})
        return figure(replace(search.trial(1), metrics={"wait": estimate}), "wait")

    assert (shown(25, 29.2), shown(12, 65)) == ("27.0 ±2.1 ms", "27 ms (12 to 65)")


def test_ties_are_labelled(here):
    writer = opened("tied")
    for loss, latency in ((2, 3), (2.001, 2), (2.002, 1)):
        add(writer, loss=[loss - 0.01, loss + 0.01], latency=[latency, latency])
    writer.close("finished", None)
    assert "loss tied with trials 2 and 3" in cli("front", "tied").stdout


def test_notes_on_trials_that_are_not_chosen_are_only_counted(search):
    text = cli("front", "some").stdout
    assert DISAGREEMENT not in text and "To read 1 lesser note: nas trials some" in text
    assert DISAGREEMENT in cli("trials", "some").stdout
    assert (
        search.pick("depth==18").id == 3
        and DISAGREEMENT in cli("pick", "some", "--where", "depth==18").stderr
    )


def test_the_reason_and_the_chance_are_in_the_results(search):
    front, better = search.front(), search.trial(2)
    assert front.recommended.baseline and front.reason.startswith("Keep the baseline")
    assert front.reason == search.pick().why == front.to_dict()["reason"]
    assert better.chance == pytest.approx(0.98, abs=0.01) and better.why is None
    assert search.compare().trial.id == 2
    deep = search.pick("depth>=35")
    assert deep.id == 2 and "over 95% chance" in deep.why


def test_a_notebook_shows_a_table_in_which_names_stay_text(search):
    html = search.front()._repr_html_()
    assert html.count("<tr>") == 1 + len(search.front()) and "Keep the baseline" in html
    assert "&lt;i&gt;=wide" in html and "<i>" not in html
    assert "nearest miss" in search.front("depth>99")._repr_html_()


def test_a_plot_has_the_members_with_their_intervals(search):
    front = search.front()
    traces = {trace.name: trace for trace in front.plot().data}
    members = [trial for trial in front if not trial.baseline]
    assert list(traces["Front"].y) == [trial.metrics["drop"].value for trial in members]
    assert list(traces["Front"].x) == [trial.metrics["wait"].value for trial in members]
    assert traces["Front"].error_y.array[0] == pytest.approx(0.4) and traces["Recommended"].y == (0,)
    assert ODD_NAME not in "".join(traces["Front"].hovertext)
    assert list(front.plot("depth", "held").data[0].x) == [trial.shape.depth for trial in members]
    with pytest.raises(nas.BadInput, match="'wait'"):
        front.plot("wai")
    with pytest.raises(nas.BadInput, match="no complete trial"):
        opened("empty").close("finished", None) or nas.load("empty").front().plot()


def test_a_dataframe_has_every_size(search):
    row = search.trials().to_pandas().iloc[0]
    sizes = {"depth": 30, "d_model": 576, "width": 576, "d_ff": 1536, "heads": 9, "kv_heads": 3}
    sizes |= {"head_dim": 64, "vocab": 49152, "tied": True, "params": 134_515_008}
    assert {name: row[name] for name in sizes} == sizes


def test_the_card_hands_a_shape_to_a_training_team(search):
    search.export("model", 2, config_only=True)
    card = Path("model/README.md").read_text()
    assert re.search(r"\| Shape \| 40 x 576.*\| 30 x 576", card)
    assert "| drop | -0.50% (-0.9 to -0.1) |" in card and "over 95%" in card
    assert re.search(r"\| held \| .*MiB \| .*MiB \| \+33.3% \| exact \|", card)
    flops = 3 * search.shape(2).flops_per_token(search.spec.contexts[0]) * 10**11
    assert f"| Training FLOPs | {flops:.2e} |" in card and "| Hours of one h100 |" in card
    assert not re.search(r"shrinking|fingerprint|reference_value|drop\.prior|\w = \d", card)


def test_keeping_the_baseline_names_the_nearest_alternative(search):
    """Trial 2 is surely better in loss, but costs more. Of the others, trial 3 is the likeliest match."""
    text = cli("front", "some").stdout
    assert "The nearest alternative is trial 3, " in text and "wait -39.9%" in text
    assert text.endswith("To hand the alternative to your trainer: nas export some --trial 3 --to model\n")
    assert "alternative" not in cli("front", "some", "--objectives", "drop").stdout


def test_a_notebook_shows_a_gap_that_is_only_tracked(here):
    written("tracked", objectives=("fit", "wait"))
    assert "+0.80% (-0.1 to +1.2)" in nas.load("tracked").front()._repr_html_()


def test_a_joint_pick_has_only_its_own_notes(search):
    written("other", shift=5)
    front = search.front(["depth<=18"], "drop", joint="other")
    assert any(DISAGREEMENT in note for note in front.notes)
    assert not any(DISAGREEMENT in note for note in front.notes_for(search.trial(4)))


def test_the_card_gives_the_change_in_a_size_that_was_not_searched(here):
    written("some", objectives=("drop", "wait"))
    nas.load("some").export("model", 2, config_only=True)
    assert re.search(r"\| held \| .*MiB \| .*MiB \| \+33.3% \|", Path("model/README.md").read_text())
