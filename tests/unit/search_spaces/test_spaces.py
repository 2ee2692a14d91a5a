import random

import pytest
from nas_search_spaces.aspect import Aspect
from nas_search_spaces.ff_trade import FFTrade
from nas_search_spaces.listed import Listed
from nas_search_spaces.moe import MixtureOfExperts
from nas_search_spaces.width_schedule import WidthSchedule
from shapes import uniform

from nas import BadInput, Budget, load_shape
from nas.plugins import draw_shapes
from nas.plugins.knobs import as_knob
from nas.plugins.spaces import resolve_knobs
from nas.shape.schedules import SCHEDULES

SPACES = [Aspect, WidthSchedule, FFTrade, MixtureOfExperts]


def budget(params=5_000_000, vocab=256, family="llama", knobs=None, **fields):
    knobs = {name: as_knob(knob) for name, knob in (knobs or {}).items()}
    return Budget(params, model={"family": family, "vocab": vocab}, knobs=knobs, **fields)


def built(space, budget, count=60):
    """What the space itself builds, before the engine's own check."""

    rng, knobs = random.Random(0), resolve_knobs(space(), budget)
    tries = (
        space().build({name: knob.draw(rng) for name, knob in knobs.items()}, budget) for _ in range(count)
    )
    shapes = [shape for shape in tries if shape is not None]
    assert shapes
    return shapes


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize(
    ("params", "vocab"),
    [(50_000, 256), (200_000, 256), (10**7, 8000), (350 * 10**6, 50257), (400 * 10**9, 128256)],
)
def test_shapes_meet_the_budget_by_construction(space, params, vocab):
    shapes = built(space, budget(params, vocab), 40)
    assert len(shapes) >= 12
    assert all(0.97 * params <= shape.params.total <= params for shape in shapes)
    baseline = space().baseline(budget(params, vocab))
    assert baseline.stock and 0.97 * params <= baseline.params.total <= params


@pytest.mark.parametrize("count", ["total", "non_embedding", "active"])
def test_each_way_of_counting(count):
    for shape in built(MixtureOfExperts, budget(count=count)):
        assert 4_850_000 <= getattr(shape.params, count) <= 5_000_000
        assert shape.params.active < shape.params.total


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_schedules_have_their_form(schedule):
    for shape in built(WidthSchedule, budget(10**8, knobs={"schedule": schedule, "depth": [8, 20]}), 20):
        widths = shape.widths
        assert {
            "uniform": set(widths) == {shape.d_model},
            "hourglass": widths[0] == widths[-1] > min(widths),
            "diamond": widths[0] == widths[-1] < max(widths),
            "growing": list(widths) == sorted(widths) and widths[0] < widths[-1],
            "narrowing": list(widths) == sorted(widths, reverse=True) and widths[0] > widths[-1],
        }[schedule]


@pytest.mark.parametrize(
    ("knobs", "holds"),
    [
        ({"depth": 6}, lambda shape, layer: shape.depth == 6),
        ({"depth": {"choices": [4, 9]}}, lambda shape, layer: shape.depth in (4, 9)),
        ({"width": [200, 300]}, lambda shape, layer: 200 <= layer.width <= 300),
        ({"d_ff": ["0.5k", "7e2"]}, lambda shape, layer: 500 <= layer.d_ff <= 700),
        ({"width": 256}, lambda shape, layer: layer.width == 256),
        ({"d_ff": [512, 700]}, lambda shape, layer: 512 <= layer.d_ff <= 700),
        ({"d_ff": 512}, lambda shape, layer: layer.d_ff == 512),
        ({"ff_ratio": 4}, lambda shape, layer: layer.d_ff == 4 * layer.width),
        ({"heads": 4}, lambda shape, layer: layer.heads == 4),
        ({"head_dim": {"choices": [16, 64]}}, lambda shape, layer: layer.head_dim in (16, 64)),
        ({"head_dim": [17, 64]}, lambda shape, layer: layer.head_dim in range(24, 65, 8)),
        ({"kv_ratio": 2}, lambda shape, layer: layer.heads == 2 * layer.kv_heads),
        ({"tied": True}, lambda shape, layer: shape.tied),
        ({"multiple": 64}, lambda shape, layer: layer.width % 64 == layer.d_ff % 64 == 0),
        ({"ff_taper": 3}, lambda shape, layer: 2.5 < shape.layers[-1].d_ff / layer.d_ff < 3.6),
    ],
)
def test_knobs_are_obeyed(knobs, holds):
    assert all(holds(shape, shape.layers[0]) for shape in built(Aspect, budget(knobs=knobs), 100))


@pytest.mark.parametrize("space", SPACES)
def test_stock_only_and_tensor_parallel(space):
    for shape in built(space, budget(10**8, stock_only=True, tensor_parallel=4)):
        assert shape.stock
        assert all(each.heads % 4 == each.kv_heads % 4 == each.d_ff % 4 == 0 for each in shape.layers)


def test_d_ff_alone_pays_for_depth():
    gpt2 = load_shape("gpt2")
    drawn = draw_shapes(FFTrade(), budget(gpt2.params.total, 50257, "gpt2", baseline=gpt2), 99)
    shapes = sorted((draw.shape for draw in drawn), key=lambda shape: shape.depth)
    assert gpt2 in shapes and shapes[0].depth == 1 and shapes[-1].layers[0].d_ff < 768
    assert {(each.width, each.heads) for shape in shapes for each in shape.layers} == {(768, 12)}
    sizes = [shape.layers[0].d_ff for shape in shapes]
    assert sizes == sorted(sizes, reverse=True)


def test_a_full_tolerance_gives_smaller_shapes_too():
    sizes = [shape.params.total for shape in built(Aspect, budget(tolerance=1.0))]
    assert min(sizes) < 1_000_000 < 4_000_000 < max(sizes) <= 5_000_000


def test_draws_are_distinct_repeatable_and_run_out():
    drawn = draw_shapes(Aspect(), budget(100_000), 500)
    assert 8 < len({draw.shape.id for draw in drawn}) == len(drawn) < 30
    assert draw_shapes(Aspect(), budget(100_000), 5) == drawn[:5]


def test_listed_shapes_are_used_as_they_are_but_never_above_a_cap():
    shapes = [uniform(1), uniform(9), uniform(1)]
    space = Listed([shape.to_dict() for shape in shapes])
    assert sorted(draw.shape.depth for draw in draw_shapes(space, budget(tolerance=1.0), 9)) == [1, 9]
    with pytest.raises(BadInput, match=r"shape 2 .* above the budget"):
        draw_shapes(space, budget(50_000, tolerance=1.0), 9)


@pytest.mark.parametrize("baseline", [None, FFTrade().baseline(Budget(100_000))])
def test_the_knobs_of_a_budget_made_by_hand_are_cast_too(baseline):
    def drawn(width):
        return draw_shapes(FFTrade(), budget(100_000, knobs={"width": width}, baseline=baseline), 20)

    assert len(drawn(48)) > 1 and drawn("48") == drawn(48)
    with pytest.raises(BadInput, match=r"space\.width: 'wide' is not a number"):
        drawn("wide")
