"""The interface of a layer's parts."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

EPSILON = 1e-5  # of every norm, in the model and in its exports

Sizes = dict[str, Any]  # new values for fields of a Layer


class Traits(NamedTuple):
    """The weights that a model family has beyond a plain Llama's or GPT-2's, or lacks.

    Attributes:
        pre_norms, post_norms: Each sublayer's input is normalised; its output is.
        wide_qk_norm: `qk_norm` covers all heads at once, and not each head.
        out_bias: With `qkv_bias`, attention's output has a bias too.
        sinks: Each head has a learned score that takes attention away from the tokens.
        expert_bias: The router and the experts have biases.
        shared_gate: The shared experts have a learned gate.
        gated: The feed-forward networks have a gate, unless the family is gpt2.
        rotary: A gpt2 shape has RoPE in place of learned positions.
    """

    pre_norms: bool = True
    post_norms: bool = False
    wide_qk_norm: bool = False
    out_bias: bool = False
    sinks: bool = False
    expert_bias: bool = False
    shared_gate: bool = False
    gated: bool = True
    rotary: bool = False


class Site(NamedTuple):
    """Where a layer sits in a shape: all that its parts depend on besides their own sizes.

    Of the layer's `width` coordinates, attention reads the first `reads`, and the feed-forward
    network writes the first `writes`. The gpt2 family has biases and no gate.
    """

    width: int
    reads: int
    writes: int
    gpt2: bool = False
    qkv_bias: bool = False
    qk_norm: bool = False
    traits: Traits = Traits()

    @property
    def gated(self) -> bool:
        return self.traits.gated and not self.gpt2

    @property
    def out_bias(self) -> bool:
        return self.gpt2 or (self.qkv_bias and self.traits.out_bias)


class Part(ABC):
    """A sublayer as a frozen dataclass, whose `__post_init__` raises BadInput if its sizes conflict.

    A kind of attention extends `AttentionPart`, and a kind of feed-forward network `FeedForwardPart`.
    """

    gpt2_error: ClassVar[str | None] = None  # the message, if a gpt2 shape cannot have this part

    @abstractmethod
    def params(self, site: Site) -> int:
        """Weights and biases, without those of norms."""

    @abstractmethod
    def flops(self, site: Site, context: int) -> int:
        """Forward FLOPs for one token at the end of `context` tokens."""

    @abstractmethod
    def matrices(self, site: Site) -> list[tuple[int, int]]:
        """The inputs and outputs of each matrix product, fused as serving runtimes fuse them."""

    @abstractmethod
    def sharded(self, devices: int) -> Sizes:
        """The sizes of the largest shard under tensor parallelism."""

    def unread_params(self, site: Site, batch: int) -> float:
        """The expected number of parameters that a decoding step of `batch` tokens does not read."""
        return 0

    def summary(self) -> str | None:
        """A few words for the shape's summary, if the part is worth a mention."""
        return None
