from nas import Budget, Choice, Knob, Layer, Range
from nas.shape import SCHEDULES

from ._parts import followed_layer
from .aspect import Aspect


class WidthSchedule(Aspect):
    """Depth, width and d_ff, with layers that are uniform, hourglass, diamond, growing or narrowing."""

    def knobs(self, budget: Budget) -> dict[str, Knob]:
        sample = budget.shape(256, [Layer(width, 1024, width // 64) for width in (512, 256, 512)])
        uniform = budget.stock_only or any(runtime.objection(sample) for runtime in budget.runtimes)
        # A schedule would lose what sets the baseline's family apart.
        uniform = uniform or bool(budget.baseline and budget.baseline.model_type)
        return super().knobs(budget) | {
            "schedule": Choice(["uniform"] if uniform else SCHEDULES, allowed=SCHEDULES),
            "turn": Range(0.25, 0.8),
            "ratio": Range(0.3, 0.8),
            "resize": Choice(["carry"], allowed=["carry", "pad"]),
        }

    def _routed_layer(self, budget: Budget) -> Layer | None:
        layer = followed_layer(budget)
        return layer if layer and layer.experts > 1 else None
