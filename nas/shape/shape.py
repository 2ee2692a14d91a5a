"""One architecture, layer by layer."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from functools import cached_property
from typing import Any, Literal, get_args

from nas.errors import BadInput, unknown
from nas.hashing import digest
from nas.shape import counts
from nas.units import DTYPE_BYTES

Family = Literal["llama", "gpt2"]
Resize = Literal["carry", "pad"]

MAX_LAYERS = 1024
MAX_SIZE = 2**24
GPT2_POSITIONS = 1024
# The model and its exports share these: the norms' epsilon, and the weight of the experts' balancing loss.
EPSILON, BALANCE_WEIGHT = 1e-5, 0.01


def check_size(name: str, value: object, least: int = 1) -> None:
    if type(value) is not int or not least <= value <= MAX_SIZE:
        raise BadInput(f"{name} must be a whole number from {least} to {MAX_SIZE:,}, not {value!r}")


def _arguments(cls: Any, data: object, what: str) -> dict[str, Any]:
    """The constructor arguments in a JSON object, where null means left out."""
    if not isinstance(data, Mapping):
        raise BadInput(f"a {what} must be a JSON object, not {type(data).__name__}")
    known = {field.name: field for field in fields(cls)}
    for key in data:
        if key not in known:
            raise unknown(f"{what} key", key, known)
    given = {key: value for key, value in data.items() if value is not None}
    if missing := [name for name, field in known.items() if field.default is MISSING and name not in given]:
        raise BadInput(f"a {what} needs {' and '.join(missing)}")
    return given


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
        check_size("width", width)
        check_size("heads", heads)
        if head_dim is None and width % heads:
            raise BadInput(f"{heads} heads do not divide width {width}; change one, or give head_dim")
        vars(self).update(
            width=width,
            d_ff=d_ff,
            heads=heads,
            kv_heads=heads if kv_heads is None else kv_heads,
            head_dim=width // heads if head_dim is None else head_dim,
            experts=experts,
            active_experts=active_experts,
            window=window,
        )
        for name in ("d_ff", "kv_heads", "head_dim", "experts", "active_experts"):
            check_size(name, getattr(self, name))
        if window is not None:
            check_size("window", window)
        if heads % self.kv_heads:
            raise BadInput(f"{self.kv_heads} KV heads do not divide {heads} heads")
        if self.head_dim % 2:
            raise BadInput(f"the head size must be even, not {self.head_dim}")
        if active_experts > experts:
            raise BadInput(f"active_experts ({active_experts}) is more than experts ({experts})")

    def cached_tokens(self, context: int) -> int:
        """How many of `context` tokens this layer attends to and keeps."""
        return min(context, self.window or context)

    def to_dict(self) -> dict[str, Any]:
        """The JSON form: the five sizes, and whatever else is not at its default."""
        return _without_defaults(self)


@dataclass(frozen=True, kw_only=True)
class Shape:
    """A decoder-only transformer. `d_model` is the width of the embedding and the unembedding.

    `positions` is the number of learned positions (gpt2 only; 1,024 if left out). `resize` says what
    becomes of the coordinates that a narrow layer leaves out: they are carried forward, or dropped
    and later padded with zeros.
    """

    family: Family = "llama"
    vocab: int
    d_model: int
    tied: bool = False
    layers: tuple[Layer, ...]
    positions: int = 0
    rope_base: float = 10_000.0
    qkv_bias: bool = False
    qk_norm: bool = False
    resize: Resize = "carry"

    def __post_init__(self) -> None:
        vars(self)["layers"] = tuple(self.layers)
        self._check_fields()
        vars(self)["rope_base"] = float(self.rope_base)
        if self.family == "gpt2":
            vars(self)["positions"] = self.positions or GPT2_POSITIONS
            if self.qkv_bias or self.qk_norm or self.rope_base != Shape.rope_base:
                raise BadInput("qkv_bias, qk_norm and rope_base belong to the llama family, not gpt2")
            if any(layer.experts > 1 for layer in self.layers):
                raise BadInput("experts belong to the llama family, not gpt2")
        elif self.positions:
            raise BadInput("positions belongs to the gpt2 family; llama learns none")
        if self.resize == "pad" and min(self.layers[0].width, self.layers[-1].width) < self.d_model:
            raise BadInput(
                f"with zero-padding, the first and last layers must be at least d_model ({self.d_model}) "
                "wide, or part of the embedding would be dead"
            )

    def _check_fields(self) -> None:
        for name, choices in (("family", get_args(Family)), ("resize", get_args(Resize))):
            if getattr(self, name) not in choices:
                raise unknown(name, getattr(self, name), choices)
        check_size("vocab", self.vocab)
        check_size("d_model", self.d_model)
        check_size("positions", self.positions, least=0)
        for name in ("tied", "qkv_bias", "qk_norm"):
            if not isinstance(getattr(self, name), bool):
                raise BadInput(f"{name} must be true or false, not {getattr(self, name)!r}")
        if type(self.rope_base) not in (int, float) or not 1 < self.rope_base < math.inf:
            raise BadInput(f"rope_base must be a number above 1, not {self.rope_base!r}")
        if not 1 <= len(self.layers) <= MAX_LAYERS:
            raise BadInput(f"a shape has from 1 to {MAX_LAYERS:,} layers, not {len(self.layers):,}")

    @classmethod
    def from_dict(cls, data: object) -> "Shape":
        """Read the JSON form, refusing anything that is not a valid shape."""
        arguments = _arguments(cls, data, "shape")
        if not isinstance(arguments["layers"], list | tuple):
            raise BadInput("layers must be a list, with one object for each layer")
        layers = []
        for number, layer in enumerate(arguments["layers"], 1):
            try:
                layers.append(Layer(**_arguments(Layer, layer, "layer")))
            except BadInput as error:
                raise BadInput(f"layer {number}: {error}") from None
        arguments["layers"] = tuple(layers)
        return cls(**arguments)

    def to_dict(self) -> dict[str, Any]:
        """The JSON form. Optional fields at their defaults are left out, so new ones change no id."""
        basics = {"family": self.family, "vocab": self.vocab, "d_model": self.d_model, "tied": self.tied}
        return basics | _without_defaults(self) | {"layers": [layer.to_dict() for layer in self.layers]}

    @cached_property
    def id(self) -> str:
        """A hash of the JSON form."""
        return digest(self.to_dict())

    @property
    def depth(self) -> int:
        """The number of layers."""
        return len(self.layers)

    @property
    def widths(self) -> tuple[int, ...]:
        """Each layer's width."""
        return tuple(layer.width for layer in self.layers)

    @property
    def mean_width(self) -> float:
        """The mean over layers."""
        return sum(self.widths) / self.depth

    @property
    def aspect_ratio(self) -> float:
        """Mean width over depth."""
        return self.mean_width / self.depth

    @cached_property
    def spans(self) -> tuple[tuple[int, int], ...]:
        """For each layer, how many coordinates its QKV reads and its feed-forward output writes."""
        return counts.live_spans(self.d_model, self.widths, carry=self.resize == "carry")

    @cached_property
    def params(self) -> counts.Params:
        """Exact counts, without weights that could never affect the output."""
        return counts.count_params(self)

    def flops_per_token(self, context: int) -> int:
        """Forward FLOPs for one token that attends to `context` tokens."""
        return counts.count_flops(self, context)

    @property
    def kv_values_per_token(self) -> int:
        """The keys and values that one token adds to the cache, over all layers."""
        return sum(2 * layer.kv_heads * layer.head_dim for layer in self.layers)

    def kv_bytes(self, context: int, batch: int = 1, dtype: str = "bfloat16") -> int:
        """The size of a full KV cache."""
        values = sum(2 * each.kv_heads * each.head_dim * each.cached_tokens(context) for each in self.layers)
        return values * batch * DTYPE_BYTES[dtype]

    @cached_property
    def stock_type(self) -> str | None:
        """The `model_type` of the transformers class that can hold this shape, if there is one."""
        layer = self.layers[0]
        if len(set(self.layers)) > 1 or layer.width != self.d_model:
            return None
        if self.family == "gpt2":
            plain = layer.kv_heads == layer.heads and layer.heads * layer.head_dim == layer.width
            return "gpt2" if plain and layer.window is None else None
        if layer.experts > 1:
            return None if self.qkv_bias else "qwen3_moe" if self.qk_norm else "mixtral"
        if self.qkv_bias or self.qk_norm:
            return None if self.qkv_bias and self.qk_norm else "qwen2" if self.qkv_bias else "qwen3"
        return "mistral" if layer.window or layer.width % layer.heads else "llama"

    @property
    def stock(self) -> bool:
        """Whether stock model classes can hold this shape; the others need custom code."""
        return self.stock_type is not None


def _without_defaults(value: Layer | Shape) -> dict[str, Any]:
    own = vars(value)
    return {name: own[name] for name, default in _DEFAULTS[type(value)] if own[name] != default}


_DEFAULTS = {cls: [(field.name, field.default) for field in fields(cls)] for cls in (Layer, Shape)}
