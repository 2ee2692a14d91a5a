"""One layer of a shape: its sizes, and the parts that they select."""

from dataclasses import dataclass, fields, replace
from functools import cache, cached_property, lru_cache
from typing import Any, ClassVar

from nas.arguments import checked, plain
from nas.errors import BadInput, brief, unknown
from nas.shape.parts.attention import AttentionPart
from nas.shape.parts.base import Site
from nas.shape.parts.experts import ExpertsPart
from nas.shape.parts.feed_forward import FeedForwardPart
from nas.shape.parts.hybrid import ATTENTION_MIXERS, STATE_MIXERS
from nas.shape.parts.latent import LatentAttentionPart

MAX_LAYERS = 1024
MAX_SIZE = 2**24
# These fields are shown even at their defaults.
BASIC_FIELDS = ("width", "d_ff", "heads", "kv_heads", "head_dim", "experts", "active_experts", "window")


def check_size(name: str, value: object, least: int = 1) -> int:
    """Return the size as Python's own int, or raise BadInput."""
    size = value if type(value) is int else plain(value)
    if type(size) is not int or not least <= size <= MAX_SIZE:
        raise BadInput(f"{name} must be a whole number from {least} to {MAX_SIZE:,}, not {brief(size)}")
    return size


@dataclass(frozen=True, init=False, repr=False)
class Layer:
    """Attention and a feed-forward network on the first `width` coordinates of the residual stream.

    With `experts`, each token goes through `active_experts` networks of `d_ff` each, and through one of
    `shared_d_ff`. With `window`, a token attends to that many tokens, itself included. With `kv_rank`,
    attention is latent: `rope_dim` and `v_dim` are a head's rotary and value sizes, and `q_rank` is
    that of the queries' latent, if any. Only a hybrid's layers have `mixer`, `state_dim` and `conv_kernel`.
    """

    width: int
    d_ff: int
    heads: int
    kv_heads: int = 0
    head_dim: int = 0
    experts: int = 1
    active_experts: int = 1
    window: int | None = None
    shared_d_ff: int = 0
    kv_rank: int | None = None
    q_rank: int | None = None
    rope_dim: int | None = None
    v_dim: int | None = None
    mixer: str | None = None
    state_dim: int | None = None
    conv_kernel: int | None = None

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
        *,
        shared_d_ff: int = 0,
        kv_rank: int | None = None,
        q_rank: int | None = None,
        rope_dim: int | None = None,
        v_dim: int | None = None,
        mixer: str | None = None,
        state_dim: int | None = None,
        conv_kernel: int | None = None,
    ) -> None:
        width = check_size("width", width)
        heads = check_size("heads", heads)
        if head_dim is None and width % heads:
            raise BadInput(f"{heads} heads do not divide width {width}; change one, or give head_dim")
        kv_heads = heads if kv_heads is None else kv_heads
        head_dim = width // heads if head_dim is None else head_dim
        if not (mixer is None or (isinstance(mixer, str) and mixer in ATTENTION_MIXERS | STATE_MIXERS)):
            raise unknown("mixer", mixer, ATTENTION_MIXERS | STATE_MIXERS)
        attention: dict[str, Any] = {
            "heads": heads,
            "kv_heads": check_size("kv_heads", kv_heads),
            "head_dim": check_size("head_dim", head_dim),
            "window": _optional_size("window", window),
            "kv_rank": _optional_size("kv_rank", kv_rank),
            "q_rank": _optional_size("q_rank", q_rank),
            "rope_dim": _optional_size("rope_dim", rope_dim),
            "v_dim": _optional_size("v_dim", v_dim),
            "mixer": mixer and str(mixer),
            "state_dim": _optional_size("state_dim", state_dim),
            "conv_kernel": _optional_size("conv_kernel", conv_kernel),
        }
        if kv_rank is not None:
            attention["rope_dim"] = attention["rope_dim"] or 2 * max(1, attention["head_dim"] // 4)
            attention["v_dim"] = attention["v_dim"] or attention["head_dim"]
        feed_forward = {
            "d_ff": check_size("d_ff", d_ff, least=0 if mixer not in (None, "none") else 1),
            "experts": check_size("experts", experts),
            "active_experts": check_size("active_experts", active_experts),
            "shared_d_ff": check_size("shared_d_ff", shared_d_ff, least=0),
        }
        vars(self).update(attention, width=width, **feed_forward)
        vars(self).update(attention=_attention(**attention), feed_forward=_feed_forward(**feed_forward))

    def __repr__(self) -> str:
        """Plug-ins' fingerprints include the repr of their constants, so a new field must not change it."""
        shown = {name: getattr(self, name) for name in BASIC_FIELDS} | self.to_dict()
        return f"Layer({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    @checked
    def cached_tokens(self, context: int) -> int:
        """How many of `context` tokens this layer attends to and keeps."""
        return self.attention.cached_tokens(context)

    @property
    def active_d_ff(self) -> int:
        """That of all the feed-forward networks that a token goes through, together."""
        return self.d_ff * self.active_experts + self.shared_d_ff

    @property
    def kind(self) -> tuple[int | None, ...]:
        """What sets the layer apart besides its sizes: local or global, dense or routed, and so on."""
        return self.window, self.experts, self.active_experts, self.shared_d_ff > 0, self.kv_rank is not None

    def norm_params(self, site: Site) -> int:
        """Those of all its norms."""
        traits = site.traits
        before = (site.reads if self.mixer != "none" else 0) + (site.width if self.d_ff else 0)
        gains = (before if traits.pre_norms else 0) + (site.width + site.writes if traits.post_norms else 0)
        return gains * (2 if site.gpt2 else 1) + self.attention.norm_params(site)  # LayerNorm has a bias

    def to_dict(self) -> dict[str, Any]:
        """The JSON form: the five sizes, and whatever else is not at its default."""
        return dict(self._stated)

    @cached_property
    def _stated(self) -> dict[str, Any]:
        """Many shapes share one layer."""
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


# For sizes that have been checked: the layers of a config are nearly all alike.
cached_layer = lru_cache(maxsize=256)(Layer)


def _optional_size(name: str, value: object) -> int | None:
    return None if value is None else check_size(name, value)


# A search builds shapes by the thousand from far fewer parts, so parts are cached.
@lru_cache(maxsize=4096)
def _attention(
    heads: int, kv_heads: int, head_dim: int, window: int | None, mixer: str | None, **more: Any
) -> AttentionPart:
    def own(kind: str, *names: str) -> list[Any]:
        if extra := [name for name, size in more.items() if size and name not in names]:
            raise BadInput(f"{extra[0]} does not apply to {kind}")
        return [more[name] for name in names]

    sizes = heads, kv_heads, head_dim, window
    if mixer in STATE_MIXERS:
        state = own(f"the mixer {mixer}", "state_dim", "conv_kernel")
        return STATE_MIXERS[mixer](*sizes, *(size or 0 for size in state))
    if more["kv_rank"] and mixer is None:
        return LatentAttentionPart(*sizes, *own("latent attention", "kv_rank", "q_rank", "rope_dim", "v_dim"))
    return ATTENTION_MIXERS[mixer or "attention"](*sizes, *own("attention without a latent (kv_rank)"))


@lru_cache(maxsize=4096)
def _feed_forward(d_ff: int, experts: int, active_experts: int, shared_d_ff: int) -> FeedForwardPart:
    if experts == active_experts == 1:
        if shared_d_ff:
            raise BadInput("shared_d_ff needs routed experts beside it; set experts, or add it to d_ff")
        return FeedForwardPart(d_ff)
    return ExpertsPart(check_size("d_ff", d_ff), experts, active_experts, shared_d_ff)


def without_defaults(value: Any) -> dict[str, Any]:
    """The fields of a dataclass that are not at their defaults."""
    own = vars(value)
    return {name: own[name] for name, default in _defaults(value.__class__) if own[name] != default}


@cache
def _defaults(cls: Any) -> list[tuple[str, Any]]:
    return [(field.name, field.default) for field in fields(cls)]
