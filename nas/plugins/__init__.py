"""What plug-ins are written against, and how they are found."""

from nas.plugins.budget import Budget
from nas.plugins.candidate import Candidate
from nas.plugins.decorators import objective, space
from nas.plugins.knobs import Choice, Knob, Range
from nas.plugins.objectives import Measurement, Objective
from nas.plugins.spaces import Draw, Space, draw_shapes

__all__ = [
    "Budget",
    "Candidate",
    "Choice",
    "Draw",
    "Knob",
    "Measurement",
    "Objective",
    "Range",
    "Space",
    "draw_shapes",
    "objective",
    "space",
]
