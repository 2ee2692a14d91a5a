from nas import Budget, Choice, Knob, Range
from nas.shape import SCHEDULES

from .aspect import Aspect


class WidthSchedule(Aspect):
    """Depth, width and d_ff, with layers that are uniform, hourglass, diamond, growing or narrowing."""

    def knobs(self, budget: Budget) -> dict[str, Knob]:
        return super().knobs(budget) | {
            "schedule": Choice(["uniform"] if budget.stock_only else SCHEDULES, allowed=SCHEDULES),
            "turn": Range(0.25, 0.8),
            "ratio": Range(0.3, 0.8),
            "resize": Choice(["carry"], allowed=["carry", "pad"]),
        }
