from nas import BadInput, Budget, Choice, Knob, Range

from .width_schedule import WidthSchedule


class MixtureOfExperts(WidthSchedule):
    """Top-k routed experts in every layer, with width schedules. d_ff is that of one expert."""

    ff_ratios = Range(0.25, 4.0, log=True)

    def knobs(self, budget: Budget) -> dict[str, Knob]:
        if budget.model["family"] != "llama":
            raise BadInput('the moe space needs model.family = "llama"')
        return super().knobs(budget) | {"experts": Choice([4, 8, 16]), "active_experts": Choice([2])}
