"""One architecture, layer by layer, and its exact counts, which are sums over the layers' parts."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import cached_property, lru_cache
from itertools import accumulate, groupby
from typing import Any, Literal, TypeVar, get_args

from nas.arguments import check_fields, checked, plain
from nas.errors import BadInput, brief, unknown
from nas.hashing import digest
from nas.shape.families import FAMILIES, MODEL_TYPES, STOCK_FAMILIES
from nas.shape.layer import MAX_LAYERS, Layer, check_size, without_defaults
from nas.shape.parts.base import Site, Traits
from nas.units import cache_value_bytes, dtype_bytes

Family = Literal["llama", "gpt2"]
Resize = Literal["carry", "pad"]
Width = TypeVar("Width", bound=float)

GPT2_POSITIONS = 1024
_CHOICES = {"family": get_args(Family), "resize": get_args(Resize)}


@dataclass(frozen=True)
class Params:
    """Parameters by part. `idle` are those of the experts that a token does not go through."""

    embedding: int
    attention: int
    feed_forward: int
    norms: int
    idle: int

    @property
    def non_embedding(self) -> int:
        """Without the embedding, the unembedding and learned positions."""
        return self.attention + self.feed_forward + self.norms

    @property
    def total(self) -> int:
        """With tied weights counted once."""
        return self.embedding + self.non_embedding

    @property
    def active(self) -> int:
        """Those that a token goes through."""
        return self.total - self.idle

    def to_dict(self) -> dict[str, int]:
        """The three counts above."""
        return {"total": self.total, "non_embedding": self.non_embedding, "active": self.active}


@dataclass(frozen=True, kw_only=True)
class Shape:
    """A decoder-only transformer. `d_model` is the width of the embedding and the unembedding.

    `positions` is the number of learned positions (gpt2 only; 1,024 if left out). `resize` says what
    becomes of the coordinates that a narrow layer leaves out: they are carried forward, or dropped
    and later padded with zeros. `model_type` is set where the sizes alone do not tell transformers'
    class, as for `gemma3_text`, whose layers have further norms.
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
    model_type: str | None = field(default=None, repr=False)  # a repr may be part of a fingerprint

    def __post_init__(self) -> None:
        if not self._has_usual_types():
            vars(self).update({name: plain(value) for name, value in vars(self).items()})
            check_fields(self, "layers")
        self._check_fields()
        vars(self)["rope_base"] = float(self.rope_base)
        if self.family == "gpt2":
            rotary = self.traits.rotary
            vars(self)["positions"] = 0 if rotary else self.positions or GPT2_POSITIONS
            if self.qkv_bias or self.qk_norm or not (rotary or self.rope_base == Shape.rope_base):
                raise BadInput("qkv_bias, qk_norm and rope_base belong to the llama family, not gpt2")
            for layer in self.layers:
                if error := layer.attention.gpt2_error or layer.feed_forward.gpt2_error:
                    raise BadInput(error)
        elif self.positions:
            raise BadInput("positions belongs to the gpt2 family; llama learns none")
        if self.resize == "pad" and min(self.layers[0].width, self.layers[-1].width) < self.d_model:
            raise BadInput(
                f"with zero-padding, the first and last layers must be at least d_model ({self.d_model}) "
                "wide, or part of the embedding would be dead"
            )

    def _has_usual_types(self) -> bool:
        """A quick test, since a search builds shapes by the thousand."""
        if type(self.layers) is not tuple or set(map(type, self.layers)) != {Layer}:
            return False
        return set(map(type, vars(self).values())) <= {bool, int, float, str, tuple, type(None)}

    def _check_fields(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise unknown(name, getattr(self, name), choices)
        if self.model_type is not None:
            if not isinstance(self.model_type, str) or self.model_type not in MODEL_TYPES:
                raise unknown("model_type", self.model_type, MODEL_TYPES)
            if self.family != (family := FAMILIES[self.model_type].family):
                raise BadInput(f"{self.model_type} belongs to the {family} family, not {self.family}")
        check_size("vocab", self.vocab)
        check_size("d_model", self.d_model)
        check_size("positions", self.positions, least=0)
        for name in ("tied", "qkv_bias", "qk_norm"):
            if not isinstance(getattr(self, name), bool):
                raise BadInput(f"{name} must be true or false, not {brief(getattr(self, name))}")
        if type(self.rope_base) not in (int, float) or not 1 < self.rope_base <= sys.float_info.max:
            raise BadInput(f"rope_base must be a number above 1, not {brief(self.rope_base)}")
        if not 1 <= len(self.layers) <= MAX_LAYERS:
            raise BadInput(f"a shape has from 1 to {MAX_LAYERS:,} layers, not {len(self.layers):,}")

    @classmethod
    def from_dict(cls, data: object) -> "Shape":
        """Read the JSON form, refusing anything that is not a valid shape."""
        arguments = _arguments(cls, data, "shape")
        if not isinstance(plain(arguments["layers"]), list | tuple):
            raise BadInput("layers must be a list, with one object for each layer")
        layers = []
        for number, layer in enumerate(arguments["layers"], 1):
            try:
                layers.append(
                    layer if isinstance(layer, Layer) else Layer(**_arguments(Layer, layer, "layer"))
                )
            except BadInput as error:
                raise BadInput(f"layer {number}: {error}") from None
        arguments["layers"] = tuple(layers)
        return cls(**arguments)

    def to_dict(self) -> dict[str, Any]:
        """The JSON form. Optional fields at their defaults are left out, so new ones change no id."""
        basics = {"family": self.family, "vocab": self.vocab, "d_model": self.d_model, "tied": self.tied}
        return basics | without_defaults(self) | {"layers": [layer.to_dict() for layer in self.layers]}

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
        return tuple([layer.width for layer in self.layers])

    @property
    def mean_width(self) -> float:
        """The mean over layers."""
        return sum(self.widths) / self.depth

    @property
    def aspect_ratio(self) -> float:
        """Mean width over depth."""
        return self.mean_width / self.depth

    @property
    def spans(self) -> tuple[tuple[int, int], ...]:
        """For each layer, how many coordinates its QKV reads and its feed-forward output writes."""
        return tuple((site.reads, site.writes) for site in self.sites)

    @property
    def traits(self) -> Traits:
        return FAMILIES[self.model_type].traits if self.model_type else Traits()

    @cached_property
    def hybrid(self) -> bool:
        """Whether it has layers that can only be counted, such as recurrent ones."""
        return any(layer.mixer for layer in self.layers)

    @cached_property
    def sites(self) -> tuple[Site, ...]:
        gpt2, carry = self.family == "gpt2", self.resize == "carry"
        return _sites(self.d_model, self.widths, carry, gpt2, self.qkv_bias, self.qk_norm, self.traits)

    @cached_property
    def params(self) -> Params:
        """Exact counts, without weights that could never affect the output."""
        per_norm = 2 if self.family == "gpt2" else 1  # LayerNorm has a bias
        attention, feed_forward, norms, idle = 0, 0, per_norm * self.d_model, 0
        for (layer, site), run in groupby(zip(self.layers, self.sites, strict=True)):
            count = len(list(run))
            attention += count * layer.attention.params(site)
            feed_forward += count * layer.feed_forward.params(site)
            norms += count * layer.norm_params(site)
            idle += count * layer.feed_forward.idle_params(site)
        embedding = self.d_model * (self.vocab * (1 if self.tied else 2) + self.positions)
        return Params(embedding, attention, feed_forward, norms, idle)

    @checked
    def flops_per_token(self, context: int) -> int:
        """Forward FLOPs for one token that attends to `context` tokens."""
        flops = 2 * self.d_model * self.vocab
        for layer, site in zip(self.layers, self.sites, strict=True):
            flops += layer.attention.flops(site, context) + layer.feed_forward.flops(site, context)
        return flops

    @property
    def kv_values_per_token(self) -> int:
        """The keys and values that one token adds to the cache, over all layers."""
        return sum(layer.attention.cache_values_per_token for layer in self.layers)

    @checked
    def kv_bytes(self, context: int, batch: int = 1, dtype: str = "bfloat16") -> int:
        """The size of a full KV cache."""
        values = 0
        for layer in self.layers:
            values += layer.attention.cache_values_per_token * layer.attention.cached_tokens(context)
        return math.ceil(values * batch * cache_value_bytes(dtype))

    @checked
    def state_bytes(self, batch: int = 1, dtype: str = "bfloat16") -> int:
        """What a hybrid keeps beside its cache, whatever the context. Recurrent states are in float32."""
        size, input_bytes = 0, dtype_bytes(dtype)
        for layer, site in zip(self.layers, self.sites, strict=True) if self.hybrid else ():
            inputs, state = layer.attention.state_values(site)
            size += inputs * input_bytes + state * dtype_bytes("float32")
        return size * batch

    @checked
    def weight_bytes_read(self, batch: int = 1, dtype: str = "bfloat16") -> float:
        """The expected bytes of weights that one decoding step reads, in the layers and the unembedding."""
        weights = float(self.params.non_embedding + self.d_model * self.vocab)
        for layer, site in zip(self.layers, self.sites, strict=True):
            weights -= layer.attention.unread_params(site, batch)
            weights -= layer.feed_forward.unread_params(site, batch)
        return weights * dtype_bytes(dtype)

    @cached_property
    def stock_type(self) -> str | None:
        """The `model_type` of the transformers class that can hold this shape, if there is one."""
        families = [FAMILIES[self.model_type]] if self.model_type else STOCK_FAMILIES
        return next((family.model_type for family in families if family.holds(self)), None)

    @property
    def stock(self) -> bool:
        """Whether stock model classes can hold this shape; the others need custom code."""
        return self.stock_type is not None

    @property
    def class_objection(self) -> str | None:
        """Why no class, stock or custom, can hold it, if its `model_type` is to blame."""
        if self.model_type is None:
            return "a hybrid needs a model_type" if self.hybrid else None
        if self.stock:
            return None
        return f"{self.model_type} cannot hold it, as {FAMILIES[self.model_type].objection(self)}"

    @checked
    def as_type(self, model_type: str) -> "Shape":
        """These sizes as a model of that type, or this shape itself if its class cannot hold them."""
        if (family := FAMILIES.get(model_type)) is None:
            raise unknown("model_type", model_type, FAMILIES)
        if model_type not in MODEL_TYPES or (family in STOCK_FAMILIES and family.holds(self)):
            return self
        return self if family.objection(self) else replace(self, family=family.family, model_type=model_type)

    def untyped(self) -> "Shape":
        """The plain Llama-style model of about this size, without its `model_type`'s traits."""
        if self.model_type is None:
            return self
        layers = self.layers
        if self.family == "gpt2":  # a gate takes a third of the weights
            layers = tuple(replace(layer, d_ff=max(1, round(layer.d_ff * 2 / 3))) for layer in layers)
        return replace(self, family="llama", model_type=None, layers=layers)


def live_spans(d_model: Width, widths: Sequence[Width], carry: bool) -> list[tuple[Width, Width]]:
    """How many of each layer's coordinates were written before it, and how many are read after it."""
    before, after = [d_model, *widths[:-1]], [*widths[1:], d_model]
    if carry:
        before, after = list(accumulate(before, max)), list(accumulate(reversed(after), max))[::-1]
    return list(zip(map(min, widths, before), map(min, widths, after), strict=True))


@lru_cache(maxsize=1024)  # a space tries many values of d_ff with the same widths
def _sites(d_model: int, widths: tuple[int, ...], carry: bool, *flags: Any) -> tuple[Site, ...]:
    spans = live_spans(d_model, widths, carry)
    return tuple(Site(width, *span, *flags) for width, span in zip(widths, spans, strict=True))


def _arguments(cls: Any, data: object, what: str) -> dict[str, Any]:
    """The constructor arguments in a JSON object, where null means left out."""
    if not isinstance(data, Mapping):
        raise BadInput(f"a {what} must be a JSON object, not {type(data).__name__}")
    known = {field.name: field.default for field in fields(cls)}
    for key in data:
        if key not in known:
            raise unknown(f"{what} key", key, known)
    given = {key: value for key, value in data.items() if value is not None}
    if missing := [name for name, default in known.items() if default is MISSING and name not in given]:
        raise BadInput(f"a {what} needs {' and '.join(missing)}")
    return given
