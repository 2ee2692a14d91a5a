"""The generated tasks' data and scoring. tests/system/test_task_learning.py trains models on them."""

from itertools import pairwise

import numpy as np
import pytest
from nas_objectives._task_training import Scores
from nas_objectives._tasks import IGNORED, generator
from nas_objectives.induction import induction, items
from nas_objectives.multi_hop import Chains, multi_hop
from nas_objectives.recall import Facts, recall
from shapes import random_shape, uniform

from nas import BadInput
from nas.testing import candidate


def measure(objective, shape, seed=0, **options):
    return objective(candidate(objective, shape, options=options, seed=seed))


def rows(array):
    return set(map(tuple, array.tolist()))


@pytest.mark.parametrize("objective", [induction, multi_hop, recall])
def test_an_untrained_model_is_at_chance(objective):
    found = measure(objective, uniform(depth=1), steps=0)
    assert found.value == pytest.approx(found.details["chance"], abs=0.025)


@pytest.mark.parametrize("objective", [induction, multi_hop, recall])
@pytest.mark.parametrize("seed", range(3))
def test_any_shape_gives_a_repeatable_score_with_the_declared_metrics(objective, seed):
    small = {"facts": 64} if objective is recall else {}
    first, again = (measure(objective, random_shape(seed), steps=2, batch=2, **small) for _ in range(2))
    assert first == again
    assert first.metrics.keys() == objective.metrics.keys()


def test_induction_wants_what_followed_the_cue():
    for inputs, targets in zip(*items(generator(1), 20, symbols=9, length=5, test=False), strict=True):
        assert targets.tolist() == [IGNORED] * 5 + [dict(pairwise(inputs[:5]))[cue] for cue in inputs[5:]]


def test_induction_never_trains_on_a_tested_text():
    train, test = (
        rows(items(generator(1), 8000, symbols=8, length=4, test=side).inputs[:, :4])
        for side in (False, True)
    )
    assert not train & test
    assert len(train | test) > 0.99 * 8 * 7 * 6 * 5


def chains(**options):
    return Chains.read({**multi_hop.options, **options})


def table(inputs, symbols):
    keys, values = inputs[: 2 * symbols : 2], inputs[1 : 2 * symbols : 2] - symbols
    return dict(zip(keys.tolist(), values.tolist(), strict=True))


@pytest.mark.parametrize("scratchpad", [False, True])
def test_chains_follow_their_table_and_show_steps_only_on_a_scratchpad(scratchpad):
    for inputs, targets in zip(
        *chains(symbols=7, scratchpad=scratchpad).items(generator(1), 20, test=False), strict=True
    ):
        link = table(inputs, 7)
        for shown, wanted in zip(inputs[14:].reshape(7, 3), targets[14:].reshape(7, 3), strict=True):
            first = link[shown[0]]
            assert wanted.tolist() == [first, link[first], link[link[first]]]
            assert len({shown[0], *wanted}) == 4
            assert shown[1:].tolist() == (wanted[:2].tolist() if scratchpad else [14, 15])


def test_multi_hop_never_trains_on_a_tested_table_in_any_order():
    train, test = (
        {
            frozenset(table(row, 6).items())
            for row in chains(symbols=6, hops=2).items(generator(1), 1500, side).inputs
        }
        for side in (False, True)
    )
    assert not train & test
    assert len(train | test) == 120  # every cycle of six


def test_a_scratchpad_earns_nothing_by_copying_earlier_chains(monkeypatch):
    def copier(candidate, options, vocab, answers, train, test):
        asked = test.targets != IGNORED
        return Scores(asked, asked.cumsum(1) > 2, np.zeros(asked.shape))  # wrong in the first chain alone

    monkeypatch.setattr("nas_objectives._task_training.train_from_scratch", copier)
    assert measure(multi_hop, uniform(depth=1), hops=2, scratchpad=True).details["by_hops"] == [0, 0]
    assert measure(multi_hop, uniform(depth=1), hops=2).value == 7 / 8


def test_recall_tests_each_fact_in_the_one_phrasing_that_it_was_not_trained_in():
    facts = Facts(50, 4)
    train, test = (
        rows(np.hstack([inputs, targets[:, -1:]]))
        for inputs, targets in (facts.training(generator(1), 10_000), facts.test())
    )
    assert not train & test
    assert (len(train), len(test)) == (7 * 50, 50)
    assert {row[1:] for row in train} == {row[1:] for row in test}
    assert len({row[1:3] for row in test}) == 50


@pytest.mark.parametrize(
    ("objective", "name", "value", "cause"),
    [
        (induction, "length", 33, "from 4 to 32"),
        (induction, "length", 3, "from 4 to 32"),
        (induction, "symbols", 2, "from 8 to 4,096"),
        (induction, "steps", 1.5, "not a whole number"),
        (multi_hop, "hops", 5, "set symbols to 10"),
        (multi_hop, "scratchpad", "yes", "true or false"),
        (recall, "facts", "1B", "to 10,000,000"),
        (recall, "lr_scale", float("nan"), "cannot read"),
    ],
)
def test_bad_options_are_refused(objective, name, value, cause):
    with pytest.raises(BadInput, match=f"option {name}: .*{cause}"):
        objective.check({**objective.options, name: value})
