"""A routed feed-forward network: top-k routing among SwiGLU experts of `d_ff` each."""

import math
from dataclasses import dataclass
from functools import cached_property

from nas.errors import BadInput
from nas.shape.parts.base import Site, Sizes
from nas.shape.parts.feed_forward import FeedForwardPart

BALANCE_WEIGHT = 0.01  # of the load-balancing loss, in the trainer and in exports


@dataclass(frozen=True)
class ExpertsPart(FeedForwardPart):
    """`matrices` and `matrix_params` are those of one expert. A proxy keeps the number of experts.

    Every token goes through the shared experts, which together are one network of `shared_d_ff`.
    """

    experts: int
    active_experts: int
    shared_d_ff: int = 0

    gpt2_error = "experts belong to the llama family, not gpt2"

    def __post_init__(self) -> None:
        if self.active_experts > self.experts:
            raise BadInput(f"active_experts ({self.active_experts}) is more than experts ({self.experts})")

    @cached_property
    def shared(self) -> FeedForwardPart:
        return FeedForwardPart(self.shared_d_ff)

    def expert_params(self, site: Site) -> int:
        return self.matrix_params(site) + (2 * self.d_ff + site.writes if site.traits.expert_bias else 0)

    def params(self, site: Site) -> int:
        router_bias = self.experts if site.traits.expert_bias else 0
        return self.experts * self.expert_params(site) + router_bias + self._unrouted_weights(site)

    def idle_params(self, site: Site) -> int:
        return (self.experts - self.active_experts) * self.expert_params(site)

    def flops(self, site: Site, context: int) -> int:
        return 2 * (self.active_experts * self.matrix_params(site) + self._unrouted_weights(site))

    def _unrouted_weights(self, site: Site) -> int:
        """The router's, with a row for each expert, and the shared experts'."""
        rows = self.experts + (site.traits.shared_gate and self.shared_d_ff > 0)
        return rows * site.width + self.shared.matrix_params(site)

    def unread_params(self, site: Site, batch: int) -> float:
        unvisited = self.experts * (1 - self.active_experts / self.experts) ** batch  # if routing is even
        return unvisited * self.matrix_params(site)

    def sharded(self, devices: int) -> Sizes:
        return super().sharded(devices) | {"shared_d_ff": math.ceil(self.shared_d_ff / devices)}

    def shrunk(self, width: int, new_width: int, stretch: float) -> Sizes:
        sizes = super().shrunk(width, new_width, stretch)
        return sizes | {"shared_d_ff": math.ceil(self.shared_d_ff * sizes["d_ff"] / self.d_ff)}

    def summary(self) -> str:
        shared = f" and {self.shared_d_ff / self.d_ff:.3g} shared" if self.shared_d_ff else ""
        return f"{self.active_experts} of {self.experts} experts{shared}"
