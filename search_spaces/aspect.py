from collections.abc import Mapping
from typing import Any

from nas import Budget, Knob, Layer, Range, Shape

from ._parts import expert_ff_ratios, expert_knobs, typed_routed_layer
from ._sizing import common_knobs, conventional, size_knobs
from ._solver import solve


class Aspect:
    """Uniform models that differ in depth, width and d_ff."""

    ff_ratios = Range(1.0, 6.0, log=True)

    def knobs(self, budget: Budget) -> dict[str, Knob]:
        routed = self._routed_layer(budget)
        knobs = size_knobs(budget, self._ff_ratios(budget), routed is not None) | common_knobs(budget)
        return knobs | (expert_knobs(budget, routed) if routed else {})

    def build(self, values: Mapping[str, Any], budget: Budget) -> Shape | None:
        return solve(values, budget, self._ff_ratios(budget) if "ff_ratio" in values else None)

    def baseline(self, budget: Budget) -> Shape | None:
        return conventional(budget)

    def _routed_layer(self, budget: Budget) -> Layer | None:
        """The baseline's, if the shapes have its experts."""
        return typed_routed_layer(budget)

    def _ff_ratios(self, budget: Budget) -> Range:
        """Dense shapes that stand beside routed ones need their own ratios within the range."""
        if (routed := self._routed_layer(budget)) is None:
            return self.ff_ratios
        ratios, stated = expert_ff_ratios(routed), budget.knobs.get("experts")
        return (
            Range(ratios.low, max(ratios.high, self.ff_ratios.high), log=True)
            if stated and 1 in stated
            else ratios
        )
