"""How long a proxy run takes."""

from dataclasses import dataclass

from nas.shape import Shape


@dataclass(frozen=True)
class Speed:
    flops: float
    context: int

    def seconds(self, proxy: Shape, tokens: int) -> float:
        return 3 * proxy.flops_per_token(self.context) * tokens / self.flops
