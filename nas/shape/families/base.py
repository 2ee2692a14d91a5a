"""The interface of an imported family, and checked access to a config's values."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any, Literal, Protocol, TypeVar

from nas.errors import BadInput
from nas.shape.layer import MAX_LAYERS, Layer, check_size
from nas.shape.parts.attention import AttentionPart
from nas.shape.parts.base import Part, Traits
from nas.shape.parts.feed_forward import FeedForwardPart

T = TypeVar("T")
Windowed = Literal["never", "all", "any"]  # which layers may have a family's one window

# For each entry of `layer_types`, the key that says how many tokens such a layer caches.
WINDOW_KEYS = {
    "full_attention": None,
    "attention": None,
    "sliding_attention": "sliding_window",
    "chunked_attention": "attention_chunk_size",
}


class ShapeFields(Protocol):
    """What a family reads of a Shape. Shape imports the families, so they cannot import it."""

    @property
    def family(self) -> str: ...
    @property
    def d_model(self) -> int: ...
    @property
    def layers(self) -> tuple[Layer, ...]: ...
    @property
    def positions(self) -> int: ...
    @property
    def rope_base(self) -> float: ...
    @property
    def qkv_bias(self) -> bool: ...
    @property
    def qk_norm(self) -> bool: ...
    @property
    def model_type(self) -> str | None: ...


class Config(dict[str, Any]):
    """A `config.json` with the family's defaults filled in. The methods raise BadInput for a bad value."""

    def __init__(self, values: Mapping[str, Any], aliases: Mapping[str, str]) -> None:
        self._spelling = {key: alias for alias, key in aliases.items() if alias in values}
        super().__init__({**values, **{key: values[alias] for key, alias in self._spelling.items()}})

    def size(self, key: str, least: int = 1) -> int:
        check_size(self._spelling.get(key, key), self.get(key), least)
        return int(self[key])

    def optional_size(self, key: str) -> int | None:
        return None if self.get(key) is None else self.size(key)

    def depth(self, key: str) -> int:
        if (depth := self.size(key)) > MAX_LAYERS:
            key = self._spelling.get(key, key)
            raise BadInput(f"{key} is {depth:,}, and a shape has at most {MAX_LAYERS:,} layers")
        return depth

    def flag(self, key: str) -> bool:
        if not isinstance(value := self[key], bool):
            raise BadInput(f"{key} must be true or false, not {value!r}")
        return value


def listed_types(key: str, names: object, depth: int | None, known: Mapping[str, T]) -> list[T]:
    """What each layer's type stands for, in the config's list `key`. Without a `depth`, the list gives it."""
    if not isinstance(names, list) or len(names) != (depth or len(names)) or len(names) > MAX_LAYERS:
        raise BadInput(f"{key} must list a type for each of the {depth or 'at most 1,024'} layers")
    if others := [name for name in map(str, names) if name not in known]:
        raise BadInput(f"cannot count {others[0]!r} in {key}; known: {', '.join(known)}")
    return [known[name] for name in names]


class ImportedFamily(ABC):
    """One `model_type` of transformers."""

    model_type: str
    class_name: str
    defaults: Mapping[str, Any] = {}  # what transformers takes for a key that is left out
    aliases: Mapping[str, str] = {}  # other spellings of keys, which take precedence
    uncountable: tuple[str, ...] = ()  # switches for weights that a shape cannot hold
    rope_key = "rope_theta"  # where RoPE's base is, unless it is among RoPE's other parameters
    required: tuple[str, ...] = ()  # switches for weights that its shapes always have
    superseded: tuple[str, ...] = ()  # keys for sizes, which `write` gives in another way

    # The shapes that the class holds. A flag is its value, or the config's key for it.
    family: Literal["llama", "gpt2"] = "llama"
    qkv_bias: bool | str = False
    qk_norm: bool | str = False
    traits = Traits()
    attention_part: type[Part] = AttentionPart
    # Each way in which runs of equal feed-forward networks may follow each other.
    feed_forwards: tuple[tuple[type[Part], ...], ...] = ((FeedForwardPart,),)
    windowed: Windowed = "never"
    heads_divide_width = False

    # A checkpoint's names for the Decoder's modules. A joined matrix has one for each piece.
    tensor_names: Mapping[str, list[str]] = {}
    layer_prefix, head_name = "model.layers", "lm_head"
    transposed = False  # whether the layers' matrices are stored as (inputs, outputs)
    gain_offset = 0  # what the class adds to the stored gains of its norms

    @abstractmethod
    def read(self, config: Config) -> dict[str, Any]:
        """The config's shape, as `Shape.from_dict` takes it."""

    @abstractmethod
    def write(self, shape: ShapeFields) -> dict[str, Any]:
        """The config's keys for a shape's sizes, besides those that all families share."""

    def settings(self, shape: ShapeFields, context: int) -> dict[str, Any]:
        """Its other keys, if there is no config to carry them over from."""
        return {}

    def refitted(self, config: Config, shape: ShapeFields) -> dict[str, Any]:
        """New values for the settings of a config that do not suit its new sizes."""
        return {}

    def extra_tensors(self, layer: Layer) -> Iterator[tuple[str, tuple[int, ...]]]:
        """The names and sizes of a layer's tensors of zeros that a checkpoint has, and a Decoder has not."""
        return iter(())

    def windows(self, config: Config, depth: int) -> list[int | None]:
        """Each layer's window, as transformers' cache has it. That obeys these keys in every family."""
        names = config["layer_types"] if "layer_types" in config else self.layer_types(config, depth)
        keys = listed_types("layer_types", names, depth, WINDOW_KEYS)
        return [
            self._window(config, name, key) if key else None for name, key in zip(names, keys, strict=True)
        ]

    def layer_types(self, config: Config, depth: int) -> list[str]:
        """Those of a config that lists none."""
        limited = (name for name, key in WINDOW_KEYS.items() if key and self.window_size(config, key))
        return [next(limited, "full_attention")] * depth

    def window_size(self, config: Config, key: str) -> int | None:
        """The value of one of the keys for a window, if it is in force."""
        return config.optional_size(key)

    def _window(self, config: Config, layer_type: str, key: str) -> int:
        if (window := self.window_size(config, key)) is None:
            raise BadInput(f"layer_types has {layer_type}, but {key} is not set, or is switched off")
        return window

    def holds(self, shape: ShapeFields) -> bool:
        """Whether the class can be exactly this shape. One with no `model_type` must have equal layers."""
        alike = shape.model_type is not None or shape.layers == shape.layers[:1] * len(shape.layers)
        return alike and shape.family == self.family and self.objection(shape) is None

    def objection(self, shape: ShapeFields) -> str | None:
        """Why the class cannot have these sizes, or None if it can."""
        layers = [layer for layer, _ in groupby(shape.layers)]
        for name in ("qkv_bias", "qk_norm"):
            if isinstance(own := getattr(self, name), bool) and own != getattr(shape, name):
                return f"its {name} is always {str(own).lower()}"
        if any(layer.width != shape.d_model for layer in layers):
            return "all its layers are d_model wide"
        return self.layers_objection(layers)

    def layers_objection(self, layers: list[Layer]) -> str | None:
        first = layers[0]
        if any(layer.mixer or type(layer.attention) is not self.attention_part for layer in layers):
            return "it has another kind of attention"
        if len({_head_sizes(layer) for layer in layers}) > 1:
            return "all its layers have the same heads"
        if self.heads_divide_width and first.width % first.heads:
            return f"its heads must divide its width, and {first.heads} do not divide {first.width}"
        windows = {layer.window for layer in layers}
        if self.windowed == "never" and windows != {None}:
            return "it has no sliding_window"
        if len(windows - {None} if self.windowed == "any" else windows) > 1:
            return "its layers have one sliding_window"
        runs = tuple(type(part) for part, _ in groupby(layer.feed_forward for layer in layers))
        if runs not in self.feed_forwards:
            return "it has no such feed-forward networks"
        return self.shared_objection(layers[-1])

    def shared_objection(self, layer: Layer) -> str | None:
        return "it has no shared experts" if layer.shared_d_ff else None


def _head_sizes(layer: Layer) -> tuple[int | None, ...]:
    latent = layer.kv_rank, layer.q_rank, layer.rope_dim, layer.v_dim
    return layer.heads, layer.kv_heads, layer.head_dim, *latent
