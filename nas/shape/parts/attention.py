"""Grouped-query attention, optionally over a sliding window."""

import math
from dataclasses import dataclass
from functools import cached_property

from nas.errors import BadInput
from nas.shape.parts.base import Part, Site, Sizes

_MIN_PROXY_HEAD_DIM = 8


@dataclass(frozen=True)
class AttentionPart(Part):
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise BadInput(f"{self.kv_heads} KV heads do not divide {self.heads} heads")
        if self.head_dim % 2:
            raise BadInput(f"the head size must be even, not {self.head_dim}")

    @property
    def kv_ratio(self) -> int:
        """Query heads per KV head."""
        return self.heads // self.kv_heads

    @property
    def compression(self) -> float:
        """The keys and values of all heads, over what is cached in their place."""
        return self.kv_ratio

    @property
    def rope_heads(self) -> int:
        """The number of vectors per token that RoPE rotates, each of length `rope_dim`."""
        return self.heads + self.kv_heads

    @property
    def rope_dim(self) -> int:
        return self.head_dim

    @property
    def cache_layout(self) -> list[tuple[int, int]]:
        """The heads and head size of each cached tensor: here, the keys and the values."""
        return [(self.kv_heads, self.head_dim)] * 2

    @cached_property
    def cache_values_per_token(self) -> int:
        return sum(heads * size for heads, size in self.cache_layout)

    def cached_tokens(self, context: int) -> int:
        return min(context, self.window or context)

    def state_values(self, site: Site) -> tuple[int, int]:
        """What a sequence keeps whatever its length: a convolution's inputs, and a recurrent state."""
        return 0, 0

    @property
    def score_flops(self) -> int:
        """The FLOPs for one head to attend to one token."""
        return 4 * self.head_dim

    @property
    def decoding_score_flops(self) -> int:
        """The same, if that token is read from the cache."""
        return self.score_flops

    def matrix_params(self, site: Site) -> int:
        return self.head_dim * (site.reads * (self.heads + 2 * self.kv_heads) + self.heads * site.width)

    def matrices(self, site: Site) -> list[tuple[int, int]]:
        queries = self.heads * self.head_dim
        return [(site.reads, queries + self.cache_values_per_token), (queries, site.width)]

    def params(self, site: Site) -> int:
        qkv_bias = (self.heads + 2 * self.kv_heads) * self.head_dim if site.gpt2 or site.qkv_bias else 0
        sinks = self.heads if site.traits.sinks else 0
        return self.matrix_params(site) + qkv_bias + (site.width if site.out_bias else 0) + sinks

    def qk_norm_sizes(self, site: Site) -> tuple[int, int]:
        """Those of the norms of the queries and of the keys, if there are any."""
        wide = site.traits.wide_qk_norm
        return self.head_dim * (self.heads if wide else 1), self.head_dim * (self.kv_heads if wide else 1)

    def norm_params(self, site: Site) -> int:
        """Those of the norms inside the part."""
        return sum(self.qk_norm_sizes(site)) if site.qk_norm else 0

    def flops(self, site: Site, context: int) -> int:
        return 2 * self.matrix_params(site) + self.cached_tokens(context) * self.heads * self.score_flops

    def sharded(self, devices: int) -> Sizes:
        """Heads are never split, so KV heads may be replicated."""
        kv_heads = math.ceil(self.kv_heads / devices)
        return {"heads": kv_heads * math.ceil(self.heads / devices / kv_heads), "kv_heads": kv_heads}

    def shrunk(self, width: int, factor: float) -> Sizes:
        """A proxy's sizes at about `factor` times the layer's `width`, including its new width.

        The number of heads and their size share the factor, and the KV ratio is kept.
        """
        ratio, queries = self.kv_ratio, self.heads * self.head_dim
        ideal = max(self.head_dim * factor**0.5, min(self.head_dim, _MIN_PROXY_HEAD_DIM))
        step = 8 if ideal >= 32 else 2  # fused attention on a GPU needs multiples of 8

        def heads_of(size: int) -> int:
            return ratio * max(1, round(queries * factor / size / ratio))

        def error(size: int) -> float:
            total = heads_of(size) * size
            return abs(math.log(total / (queries * factor))) + 0.15 * abs(math.log(size / ideal))

        size = min(range(max(step, min(self.head_dim, 4)), math.ceil(2 * ideal) + 1, step), key=error)
        heads = heads_of(size)
        width = max(2, round(heads * size * width / queries))
        return {"width": width, "heads": heads, "kv_heads": heads // ratio, "head_dim": size}
