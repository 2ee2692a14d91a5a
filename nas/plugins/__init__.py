"""The contracts that plug-ins implement, and the registry that finds them."""

from nas.plugins.knobs import Choice, Knob, Range
from nas.plugins.objectives import Candidate, Measurement, Objective
from nas.plugins.registry import objective, runtime, space
from nas.plugins.runtimes import Runtime
from nas.plugins.spaces import Budget, Draw, Space, draw_shapes

__all__ = [
    "Budget",
    "Candidate",
    "Choice",
    "Draw",
    "Knob",
    "Measurement",
    "Objective",
    "Range",
    "Runtime",
    "Space",
    "draw_shapes",
    "objective",
    "runtime",
    "space",
]
