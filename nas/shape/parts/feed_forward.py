"""A dense feed-forward network: SwiGLU, or in the gpt2 family GELU with biases."""

import math
from dataclasses import dataclass

from nas.shape.parts.base import Part, Site, Sizes


@dataclass(frozen=True)
class FeedForwardPart(Part):
    d_ff: int

    def matrix_params(self, site: Site) -> int:
        inputs = 2 * site.width if site.gated else site.width
        return self.d_ff * (inputs + site.writes)

    def matrices(self, site: Site) -> list[tuple[int, int]]:
        return [(site.width, 2 * self.d_ff if site.gated else self.d_ff), (self.d_ff, site.writes)]

    def params(self, site: Site) -> int:
        return self.matrix_params(site) + (self.d_ff + site.writes if site.gpt2 else 0)

    def idle_params(self, site: Site) -> int:
        """The parameters that a token does not go through."""
        return 0

    def flops(self, site: Site, context: int) -> int:
        return 2 * self.matrix_params(site)

    def sharded(self, devices: int) -> Sizes:
        return {"d_ff": math.ceil(self.d_ff / devices)}

    def shrunk(self, width: int, new_width: int, stretch: float) -> Sizes:
        """A proxy's sizes at `new_width`, with `stretch` times the ratio of d_ff to width."""
        d_ff = stretch * self.d_ff * new_width / width
        multiple = 8 if d_ff >= 512 else 1
        return {"d_ff": multiple * max(1, round(d_ff / multiple))}
