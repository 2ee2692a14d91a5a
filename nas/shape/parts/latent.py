"""Multi-head latent attention (DeepSeek-V2, arXiv 2405.04434)."""

import math
from dataclasses import dataclass

from nas.errors import BadInput
from nas.shape.parts.attention import AttentionPart
from nas.shape.parts.base import Site, Sizes


@dataclass(frozen=True)
class LatentAttentionPart(AttentionPart):
    """Every head's keys and values are projections of one latent of `kv_rank` values.

    Only the latent is cached, with one key of `rotary_dim` values that carries RoPE for all heads.
    `head_dim` is the rest of a query or key. With `q_rank`, queries go through a latent too.
    """

    kv_rank: int
    q_rank: int | None
    rotary_dim: int
    v_dim: int

    gpt2_error = "latent attention belongs to the llama family, not gpt2"

    def __post_init__(self) -> None:
        if self.kv_heads != self.heads:
            raise BadInput("with kv_rank, all heads share one latent; leave out kv_heads")
        if self.rotary_dim % 2:
            raise BadInput(f"rope_dim must be even, not {self.rotary_dim}")

    @property
    def compression(self) -> float:
        return self.heads * (self.head_dim + self.v_dim) / self.cache_values_per_token

    @property
    def rope_heads(self) -> int:
        return self.heads + 1

    @property
    def rope_dim(self) -> int:
        return self.rotary_dim

    @property
    def query_size(self) -> int:
        return self.heads * (self.head_dim + self.rotary_dim)

    @property
    def cache_layout(self) -> list[tuple[int, int]]:
        return [(1, self.kv_rank + self.rotary_dim)]

    @property
    def score_flops(self) -> int:
        return 2 * (self.head_dim + self.rotary_dim + self.v_dim)

    @property
    def decoding_score_flops(self) -> int:
        """A decoder never expands the cache: it projects the query to the latent, and the result back."""
        return 2 * (2 * self.kv_rank + self.rotary_dim)

    def matrices(self, site: Site) -> list[tuple[int, int]]:
        return [
            (site.reads, (self.q_rank or self.query_size) + self.cache_values_per_token),
            *([(self.q_rank, self.query_size)] if self.q_rank else []),
            (self.kv_rank, self.heads * self.head_dim),
            (self.kv_rank, self.heads * self.v_dim),
            (self.heads * self.v_dim, site.width),
        ]

    def matrix_params(self, site: Site) -> int:
        return sum(inputs * outputs for inputs, outputs in self.matrices(site))

    def params(self, site: Site) -> int:
        """It has no biases, whatever the shape's `qkv_bias`."""
        return self.matrix_params(site)

    def norm_params(self, site: Site) -> int:
        """The latents are normalised, whatever the shape's `qk_norm`."""
        return self.kv_rank + (self.q_rank or 0)

    def sharded(self, devices: int) -> Sizes:
        """Every device keeps the whole latent."""
        return dict.fromkeys(("heads", "kv_heads"), math.ceil(self.heads / devices))

    def shrunk(self, width: int, factor: float) -> Sizes:
        """The latents keep their share of all heads' size, and the parts of a head their proportions."""
        sizes = super().shrunk(width, factor)
        head = sizes["head_dim"] / self.head_dim
        whole = head * sizes["heads"] / self.heads
        sizes["kv_rank"] = max(2, round(self.kv_rank * whole))
        sizes["rope_dim"] = 2 * max(1, round(self.rotary_dim * head / 2))
        sizes["v_dim"] = max(1, round(self.v_dim * head))
        return sizes | ({"q_rank": max(2, round(self.q_rank * whole))} if self.q_rank else {})

    def summary(self) -> str:
        return f"latent rank {self.kv_rank}"
