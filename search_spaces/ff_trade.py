from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nas import Budget, Choice, Knob, Range, Shape
from nas.shape import MAX_LAYERS

from ._parts import expert_knobs, typed_routed_layer
from ._sizing import common_knobs, conventional, depth_knob
from ._solver import solve


class FFTrade:
    """Width and attention stay fixed, and d_ff pays for depth (Petty et al., arXiv 2310.19956)."""

    def knobs(self, budget: Budget) -> dict[str, Knob]:
        usual = budget.baseline or conventional(budget)
        width = usual.d_model if usual is not None else 16
        stated = budget.knobs.get("width", Choice([width]))
        narrowest = stated.low if isinstance(stated, Range) else stated.options[0]
        # Attention alone takes over 2 w^2 weights a layer; depths that leave no d_ff build nothing.
        deepest = budget.params // (2 * max(float(narrowest), 1) ** 2)
        depth = Range(1, int(min(max(deepest, 1), MAX_LAYERS)), log=True)
        common = common_knobs(replace(budget, knobs={**budget.knobs, "width": stated}))
        knobs = {"depth": depth, "width": Choice([width]), **common}
        if routed := typed_routed_layer(budget):  # whose attention is too small a part to bound the depth
            knobs |= {"depth": depth_knob(budget, routed=True), **expert_knobs(budget, routed)}
        return knobs

    def build(self, values: Mapping[str, Any], budget: Budget) -> Shape | None:
        width = max(values["width"], 1)
        active = max(values.get("active_experts", 1) + values.get("shared_experts", 0), 1)
        return solve(values, budget, Range(0.0, min(budget.params / width**2, 2**22 / width / active)))

    def baseline(self, budget: Budget) -> Shape | None:
        return conventional(budget)
