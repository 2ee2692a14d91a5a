"""Knobs as Optuna sees them."""

import math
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
    total = 0.0
    for name, knob in knobs.items():
        if one[name] == other[name]:
            continue
        if isinstance(knob, Range):
            scale = math.log if knob.log else float
            span = scale(knob.high) - scale(knob.low)
            total += ((scale(float(one[name])) - scale(float(other[name]))) / span) ** 2
        else:
            total += 1
    return total
