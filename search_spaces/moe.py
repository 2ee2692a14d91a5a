from nas import BadInput, Budget, Choice, Knob

from ._parts import expert_ff_ratios, expert_knobs
from .width_schedule import WidthSchedule


class MixtureOfExperts(WidthSchedule):
    """Top-k routed experts, with width schedules. d_ff is that of one expert."""

    ff_ratios = expert_ff_ratios(None)

    def knobs(self, budget: Budget) -> dict[str, Knob]:
        if budget.model["family"] != "llama":
            raise BadInput('the moe space needs model.family = "llama"')
        routed = self._routed_layer(budget)
        knobs = super().knobs(budget) | expert_knobs(budget, routed)
        if routed is not None:
            counts = (routed.experts // 2, routed.experts, 2 * routed.experts)
            knobs["experts"] = Choice([count for count in counts if count >= max(routed.active_experts, 2)])
        return knobs
