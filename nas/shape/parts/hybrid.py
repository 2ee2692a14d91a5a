"""The token mixers of hybrid models. They are counted, but no model here implements them."""

import math
from dataclasses import dataclass

from nas.errors import BadInput
from nas.shape.parts.attention import AttentionPart
from nas.shape.parts.base import Site, Sizes

NOT_SEARCHABLE = (
    "it is a hybrid with recurrent or convolutional layers, which can be counted and compared, "
    "but not searched, built or trained"
)


@dataclass(frozen=True)
class GatedAttentionPart(AttentionPart):
    """Its output has a gate, which is projected as the queries are."""

    def matrices(self, site: Site) -> list[tuple[int, int]]:
        (reads, qkv), (queries, width) = super().matrices(site)
        return [(reads, qkv + queries), (queries, width)]

    def matrix_params(self, site: Site) -> int:
        return super().matrix_params(site) + site.reads * self.heads * self.head_dim


@dataclass(frozen=True)
class NoMixerPart(AttentionPart):
    """That of a layer which is only a feed-forward network, and the base of those that cache no token."""

    state_dim: int = 0
    conv_kernel: int = 0

    def __post_init__(self) -> None:
        """Its sizes are free."""

    @property
    def cache_layout(self) -> list[tuple[int, int]]:
        return []

    def cached_tokens(self, context: int) -> int:
        return 0

    def matrices(self, site: Site) -> list[tuple[int, int]]:
        return []

    def matrix_params(self, site: Site) -> int:
        """With the convolution's kernels."""
        return sum(inputs * outputs for inputs, outputs in self.matrices(site)) + self.state_values(site)[0]

    def params(self, site: Site) -> int:
        return self.matrix_params(site)

    def norm_params(self, site: Site) -> int:
        return 0

    def sharded(self, devices: int) -> Sizes:
        return {"heads": math.ceil(self.heads / devices), "kv_heads": math.ceil(self.kv_heads / devices)}


@dataclass(frozen=True)
class ShortConvPart(NoMixerPart):
    """LFM2's gated convolution over the last `conv_kernel` tokens, in `heads * head_dim` channels."""

    def __post_init__(self) -> None:
        if not self.conv_kernel:
            raise BadInput("a conv layer needs conv_kernel")

    def matrices(self, site: Site) -> list[tuple[int, int]]:
        channels = self.heads * self.head_dim
        return [(site.reads, 3 * channels), (channels, site.width)]

    def state_values(self, site: Site) -> tuple[int, int]:
        return self.heads * self.head_dim * self.conv_kernel, 0


@dataclass(frozen=True)
class RecurrentPart(NoMixerPart):
    """Each head has a state of `state_dim` by `head_dim`. `kv_heads` groups of them share their keys.

    The queries, keys and values go through a convolution, and the output has a gate.
    """

    scalars = 0  # the inputs that a head has besides, such as its rate of decay
    state_flops = 0  # for each value of the state, to update it and to read it

    def __post_init__(self) -> None:
        if not (self.state_dim and self.conv_kernel):
            raise BadInput("a recurrent layer needs state_dim and conv_kernel")

    @property
    def conv_channels(self) -> int:
        return self.heads * self.head_dim + 2 * self.kv_heads * self.state_dim

    def matrices(self, site: Site) -> list[tuple[int, int]]:
        values = self.heads * self.head_dim
        return [(site.reads, self.conv_channels + values + self.scalars * self.heads), (values, site.width)]

    def state_values(self, site: Site) -> tuple[int, int]:
        return self.conv_channels * self.conv_kernel, self.heads * self.head_dim * self.state_dim

    def flops(self, site: Site, context: int) -> int:
        return 2 * self.matrix_params(site) + self.state_flops * self.state_values(site)[1]


@dataclass(frozen=True)
class DeltaNetPart(RecurrentPart):
    """Gated DeltaNet (Yang et al., arXiv 2412.06464). It also reads the state before it updates it."""

    scalars, state_flops = 2, 6

    def params(self, site: Site) -> int:
        return self.matrix_params(site) + 2 * self.heads  # a head's decay has a scale and a bias

    def norm_params(self, site: Site) -> int:
        return self.head_dim


@dataclass(frozen=True)
class MambaPart(RecurrentPart):
    """Mamba-2 (Dao and Gu, arXiv 2405.21060), whose convolution has a bias."""

    scalars, state_flops = 1, 4

    def params(self, site: Site) -> int:
        return self.matrix_params(site) + self.conv_channels + 3 * self.heads  # decay, step and skip

    def norm_params(self, site: Site) -> int:
        return self.heads * self.head_dim


ATTENTION_MIXERS = {"attention": AttentionPart, "gated_attention": GatedAttentionPart}
STATE_MIXERS = {"delta_net": DeltaNetPart, "mamba": MambaPart, "conv": ShortConvPart, "none": NoMixerPart}
