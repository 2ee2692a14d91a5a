from collections.abc import Mapping
from typing import Any

from nas import Budget, Knob, Range, Shape

from ._sizing import common_knobs, conventional, size_knobs, solve


class Aspect:
    """Uniform models that differ in depth, width and d_ff."""

    ff_ratios = Range(1.0, 6.0, log=True)

    def knobs(self, budget: Budget) -> dict[str, Knob]:
        return size_knobs(budget, self.ff_ratios) | common_knobs(budget)

    def build(self, values: Mapping[str, Any], budget: Budget) -> Shape | None:
        return solve(values, budget, self.ff_ratios if "ff_ratio" in values else None)

    def baseline(self, budget: Budget) -> Shape | None:
        return conventional(budget)
