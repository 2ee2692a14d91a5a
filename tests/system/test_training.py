"""Both recipes train every kind of shape to the end."""

import math

import pytest
from corpora import counting
from shapes import random_shape

from nas import Proxy
from nas.training import batches, train


@pytest.mark.parametrize("recipe", ["muon", "adamw"])
@pytest.mark.parametrize("seed", range(10))
def test_every_kind_of_shape_comes_close_to_the_entropy_of_the_text(seed, recipe, monkeypatch):
    monkeypatch.setattr(batches, "RAMP", ((4, 4), (6, 2)))
    shape = random_shape(seed)
    _, report = train(
        shape, counting(shape.vocab), Proxy(context=8, batch_tokens=256, recipe=recipe), 12_000, seed
    )
    assert math.log(2) - 0.01 < report.loss < math.log(2) + 0.25
    assert not report.unstable
