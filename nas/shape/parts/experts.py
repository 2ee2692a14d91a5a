"""A routed feed-forward network: top-k routing among SwiGLU experts of `d_ff` each."""

from dataclasses import dataclass

from nas.errors import BadInput
from nas.shape.parts.base import Site
from nas.shape.parts.feed_forward import FeedForwardPart

BALANCE_WEIGHT = 0.01  # of the load-balancing loss, in the trainer and in exports


@dataclass(frozen=True)
class ExpertsPart(FeedForwardPart):
    """`matrices` and `matrix_params` are those of one expert. A proxy keeps the number of experts."""

    experts: int
    active_experts: int

    gpt2_error = "experts belong to the llama family, not gpt2"

    def __post_init__(self) -> None:
        if self.active_experts > self.experts:
            raise BadInput(f"active_experts ({self.active_experts}) is more than experts ({self.experts})")

    def params(self, site: Site) -> int:
        return self.experts * (self.matrix_params(site) + site.width)  # the router has a row per expert

    def idle_params(self, site: Site) -> int:
        return (self.experts - self.active_experts) * self.matrix_params(site)

    def flops(self, site: Site, context: int) -> int:
        return 2 * (self.params(site) - self.idle_params(site))

    def unread_params(self, site: Site, batch: int) -> float:
        unvisited = self.experts * (1 - self.active_experts / self.experts) ** batch  # if routing is even
        return unvisited * self.d_ff * (2 * site.width + site.writes)

    def summary(self) -> str:
        return f"{self.active_experts} of {self.experts} experts"
