"""One layer of a shape: its sizes, and the parts that they select."""

from dataclasses import dataclass, fields, replace
from functools import cache, lru_cache
from typing import Any, ClassVar

from nas.arguments import checked, plain
from nas.errors import BadInput, brief
from nas.shape.parts.attention import AttentionPart
from nas.shape.parts.experts import ExpertsPart
from nas.shape.parts.feed_forward import FeedForwardPart

MAX_LAYERS = 1024
MAX_SIZE = 2**24


def check_size(name: str, value: object, least: int = 1) -> int:
    """Return the size as Python's own int, or raise BadInput."""
    size = value if type(value) is int else plain(value)
    if type(size) is not int or not least <= size <= MAX_SIZE:
        raise BadInput(f"{name} must be a whole number from {least} to {MAX_SIZE:,}, not {brief(size)}")
    return size


@dataclass(frozen=True, init=False)
class Layer:
    """Attention and a feed-forward network on the first `width` coordinates of the residual stream.

    With `experts`, each token goes through `active_experts` networks of `d_ff` each. With `window`,
    a token attends to that many tokens, itself included.
    """

    width: int
    d_ff: int
    heads: int
    kv_heads: int = 0
    head_dim: int = 0
    experts: int = 1
    active_experts: int = 1
    window: int | None = None
    # A further field needs repr=False, because plug-ins' fingerprints include the repr of their constants.

    # Each instance has its own parts. ClassVar only keeps them out of the dataclass's fields.
    attention: ClassVar[AttentionPart]
    feed_forward: ClassVar[FeedForwardPart]

    def __init__(
        self,
        width: int,
        d_ff: int,
        heads: int,
        kv_heads: int | None = None,
        head_dim: int | None = None,
        experts: int = 1,
        active_experts: int = 1,
        window: int | None = None,
    ) -> None:
        width = check_size("width", width)
        heads = check_size("heads", heads)
        if head_dim is None and width % heads:
            raise BadInput(f"{heads} heads do not divide width {width}; change one, or give head_dim")
        kv_heads = heads if kv_heads is None else kv_heads
        head_dim = width // heads if head_dim is None else head_dim
        d_ff = check_size("d_ff", d_ff)
        kv_heads = check_size("kv_heads", kv_heads)
        head_dim = check_size("head_dim", head_dim)
        experts = check_size("experts", experts)
        active_experts = check_size("active_experts", active_experts)
        if window is not None:
            window = check_size("window", window)
        vars(self).update(
            width=width,
            d_ff=d_ff,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            experts=experts,
            active_experts=active_experts,
            window=window,
            attention=_attention(heads, kv_heads, head_dim, window),
            feed_forward=_feed_forward(d_ff, experts, active_experts),
        )

    @checked
    def cached_tokens(self, context: int) -> int:
        """How many of `context` tokens this layer attends to and keeps."""
        return self.attention.cached_tokens(context)

    @property
    def kind(self) -> tuple[int | None, int, int]:
        """What sets the layer apart besides its sizes: local or global, and dense or routed."""
        return self.window, self.experts, self.active_experts

    def to_dict(self) -> dict[str, Any]:
        """The JSON form: the five sizes, and whatever else is not at its default."""
        return without_defaults(self)

    def divides_by(self, devices: int) -> bool:
        """Whether tensor parallelism splits the layer evenly."""
        shard = self.attention.sharded(devices) | self.feed_forward.sharded(devices)
        return all(size * devices == getattr(self, name) for name, size in shard.items())

    @checked
    def sharded(self, devices: int) -> "Layer":
        """The largest shard under tensor parallelism."""
        check_size("devices", devices)
        return replace(self, **self.attention.sharded(devices), **self.feed_forward.sharded(devices))

    def shrunk(self, factor: float, stretch: float) -> "Layer":
        """A proxy's layer: about `factor` times as wide, with `stretch` times the ratio of d_ff to width."""
        sizes = self.attention.shrunk(self.width, factor)
        return replace(self, **sizes, **self.feed_forward.shrunk(self.width, sizes["width"], stretch))


# A search builds shapes by the thousand from far fewer parts, so parts are cached.
@lru_cache(maxsize=4096)
def _attention(heads: int, kv_heads: int, head_dim: int, window: int | None) -> AttentionPart:
    return AttentionPart(heads, kv_heads, head_dim, window)


@lru_cache(maxsize=4096)
def _feed_forward(d_ff: int, experts: int, active_experts: int) -> FeedForwardPart:
    if experts == active_experts == 1:
        return FeedForwardPart(d_ff)
    return ExpertsPart(d_ff, experts, active_experts)


def without_defaults(value: Any) -> dict[str, Any]:
    """The fields of a dataclass that are not at their defaults."""
    own = vars(value)
    return {name: own[name] for name, default in _defaults(value.__class__) if own[name] != default}


@cache
def _defaults(cls: Any) -> list[tuple[str, Any]]:
    return [(field.name, field.default) for field in fields(cls)]
