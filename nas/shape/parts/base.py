"""The interface of a layer's parts."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

EPSILON = 1e-5  # of every norm, in the model and in its exports

Sizes = dict[str, int]  # new values for fields of a Layer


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
