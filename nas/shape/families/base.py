"""The interface of an imported family, and checked access to a config's values."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Protocol

from nas.errors import BadInput
from nas.shape.layer import MAX_LAYERS, Layer, check_size
from nas.shape.parts.attention import AttentionPart
from nas.shape.parts.base import Part
from nas.shape.parts.feed_forward import FeedForwardPart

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


class ImportedFamily(ABC):
    """One `model_type` of transformers."""

    model_type: str
    class_name: str
    defaults: Mapping[str, Any] = {}  # what transformers takes for a key that is left out
    aliases: Mapping[str, str] = {}  # other spellings of keys, which take precedence
    uncountable: tuple[str, ...] = ()  # switches for weights that a shape cannot hold

    # The shapes that the class holds.
    family, qkv_bias, qk_norm = "llama", False, False
    parts: tuple[type[Part], type[Part]] = (AttentionPart, FeedForwardPart)

    # A checkpoint's names for the Decoder's modules. A joined matrix has one for each piece.
    tensor_names: Mapping[str, list[str]] = {}
    layer_prefix = "model.layers"
    transposed = False  # whether the layers' matrices are stored as (inputs, outputs)

    @abstractmethod
    def read(self, config: Config) -> dict[str, Any]:
        """The config's shape, as `Shape.from_dict` takes it."""

    @abstractmethod
    def write(self, shape: ShapeFields, context: int) -> dict[str, Any]:
        """The config's keys for a shape, besides those that all families share."""

    def windows(self, config: Config, depth: int) -> list[int | None]:
        """Each layer's window, as transformers' cache has it. That obeys these keys in every family."""
        names = config["layer_types"] if "layer_types" in config else self.layer_types(config, depth)
        if not isinstance(names, list) or len(names) != depth:
            raise BadInput(f"layer_types must list a type for each of the {depth} layers")
        return [self._window(config, str(name)) for name in names]

    def layer_types(self, config: Config, depth: int) -> list[str]:
        """Those of a config that lists none."""
        limited = (name for name, key in WINDOW_KEYS.items() if key and self.window_size(config, key))
        return [next(limited, "full_attention")] * depth

    def window_size(self, config: Config, key: str) -> int | None:
        """The value of one of the keys for a window, if it is in force."""
        return config.optional_size(key)

    def _window(self, config: Config, layer_type: str) -> int | None:
        if layer_type not in WINDOW_KEYS:
            raise BadInput(f"cannot count {layer_type!r} in layer_types; known: {', '.join(WINDOW_KEYS)}")
        if (key := WINDOW_KEYS[layer_type]) is None:
            return None
        if (window := self.window_size(config, key)) is None:
            raise BadInput(f"layer_types has {layer_type}, but {key} is not set, or is switched off")
        return window

    def holds(self, shape: ShapeFields) -> bool:
        """Whether the class can be exactly this shape. Most need all layers to be equal."""
        layer = shape.layers[0]
        return (
            layer.width == shape.d_model
            and (shape.family, shape.qkv_bias, shape.qk_norm) == (self.family, self.qkv_bias, self.qk_norm)
            and (type(layer.attention), type(layer.feed_forward)) == self.parts
            and shape.layers == (layer,) * len(shape.layers)
        )
