"""The automatic plan: the proxies' sizes, lengths, context and batch that a search's compute affords."""

from dataclasses import dataclass

from nas.engine.plan.speed import Speed
from nas.shape import Shape


@dataclass(frozen=True)
class ProxyPlan:
    """`compute` is the workers' seconds in all, and `detectable_gap` is in % of the loss."""

    compute: float
    speed: Speed
    detectable_gap: float | None

    def seconds(self, proxy: Shape, tokens: int) -> float:
        """A worker's expected time for one run."""
        return self.speed.seconds(proxy, tokens)
