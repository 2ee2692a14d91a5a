"""Knobs as Optuna sees them."""

import math
import random
from collections.abc import Mapping

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from nas.plugins import Choice, Knob, Range
from nas.plugins.knobs import Value

GRID_POINTS = 7
GRID_CELLS = 5_000
NUDGE = 0.12


def distribution(knob: Knob) -> BaseDistribution:
    if isinstance(knob, Choice):
        return CategoricalDistribution(knob.options)
    if knob.whole:
        return IntDistribution(int(knob.low), int(knob.high), log=knob.log)
    return FloatDistribution(knob.low, knob.high, log=knob.log)


def grid(knobs: Mapping[str, Knob]) -> dict[str, list[Value]]:
    """Every choice and evenly spaced points of every range, the longest thinned until the grid is small."""
    axes = {name: _axis(knob) for name, knob in knobs.items()}
    while math.prod(map(len, axes.values())) > GRID_CELLS:
        longest = max(axes, key=lambda name: len(axes[name]))
        axes[longest] = axes[longest][::2]
    return axes


def _axis(knob: Knob) -> list[Value]:
    if isinstance(knob, Choice):
        return list(knob.options)
    if knob.options is not None and len(knob.options) <= 4 * GRID_POINTS:
        return list(knob.options)
    return list(dict.fromkeys(knob.at(step / (GRID_POINTS - 1)) for step in range(GRID_POINTS)))


def distance(knobs: Mapping[str, Knob], one: Mapping[str, Value], other: Mapping[str, Value]) -> float:
    """The squared distance between two settings, where a whole range or another choice counts 1."""
    return sum(
        (_share(knob, one[name]) - _share(knob, other[name])) ** 2
        if isinstance(knob, Range)
        else one[name] != other[name]
        for name, knob in knobs.items()
    )


def nudged(knobs: Mapping[str, Knob], values: Mapping[str, Value], rng: random.Random) -> dict[str, Value]:
    """A setting near `values`: every range moves a little, and now and then a choice is drawn again."""
    near: dict[str, Value] = {}
    for name, knob in knobs.items():
        if isinstance(knob, Range):
            near[name] = knob.at(rng.gauss(_share(knob, values[name]), NUDGE))
        else:
            near[name] = knob.draw(rng) if rng.random() < 2 * NUDGE else values[name]
    return near


def _share(knob: Range, value: Value) -> float:
    scale = math.log if knob.log else float
    return (scale(float(value)) - scale(knob.low)) / (scale(knob.high) - scale(knob.low) or 1)
