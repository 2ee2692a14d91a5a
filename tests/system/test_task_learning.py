"""Which shapes learn the generated tasks. benchmarks/task_evidence.py has the long forms."""

import pytest
from nas_objectives.induction import induction
from nas_objectives.multi_hop import multi_hop
from nas_objectives.recall import recall
from shapes import uniform

from nas.testing import candidate


def measure(objective, shape, seed=0, **options):
    return objective(candidate(objective, shape, options=options, seed=seed))


def test_induction_fails_with_one_layer_and_succeeds_with_two():
    one, two = (measure(induction, uniform(depth=depth), length=8, steps=150).value for depth in (1, 2))
    assert one < 0.4
    assert two > 0.9


def two_hops(depth, seed=0, **options):
    return measure(multi_hop, uniform(depth=depth), seed, hops=2, steps=400, **options)


def test_two_narrow_layers_make_one_hop_but_not_two():
    first, second = two_hops(2).details["by_hops"]
    assert second < 0.3 < first


@pytest.mark.parametrize(("depth", "scratchpad"), [(5, False), (2, True)])
def test_depth_or_a_scratchpad_makes_the_second_hop(depth, scratchpad):
    # So short a run can stay on a plateau, and which seeds do varies with the processor.
    assert any(two_hops(depth, seed, scratchpad=scratchpad).value > 0.6 for seed in range(4))


def test_recall_needs_capacity():
    small, large = (
        measure(recall, uniform(depth=1, width=width, d_ff=2 * width), facts=1024, steps=150, batch=256)
        for width in (8, 48)
    )
    assert small.value < 0.5
    assert large.value > 0.9
    assert small.metrics["bits"] < large.metrics["bits"] <= 1024 * 4
