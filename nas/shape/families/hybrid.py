"""What the hybrid families share. Their configs are read and written, but their weights are not."""

from collections.abc import Mapping
from typing import Any

from nas.shape.families.base import Config, ShapeFields, listed_types
from nas.shape.families.llama import LlamaLike
from nas.shape.layer import Layer
from nas.shape.parts.hybrid import ATTENTION_MIXERS


class Hybrid(LlamaLike):
    mixers: Mapping[str, str]  # a layer's mixer, by its name in `layer_types`
    mixer_sizes: Mapping[str, str]  # for a mixer that is not attention, the config's key for each field

    def mixer(self, config: Config) -> dict[str, Any]:
        """The fields of a layer with such a mixer."""
        return {name: config.size(key) for name, key in self.mixer_sizes.items()}

    def mixer_keys(self, layer: Layer) -> dict[str, Any]:
        """The config's keys for such a layer."""
        return {key: getattr(layer, name) for name, key in self.mixer_sizes.items()}

    def layers(self, config: Config, width: int) -> list[Layer]:
        depth, layers = config.depth("num_hidden_layers"), []
        names = config["layer_types"] if "layer_types" in config else self.layer_types(config, depth)
        for index, mixer in enumerate(listed_types("layer_types", names, depth, self.mixers)):
            sizes = self.attention(config) if mixer in ATTENTION_MIXERS else self.mixer(config)
            layers.append(Layer(width, mixer=mixer, **sizes, **self.feed_forward(config, index)))
        return layers

    def write(self, shape: ShapeFields) -> dict[str, Any]:
        keys, names = super().write(shape), {mixer: name for name, mixer in self.mixers.items()}
        # A model with no attention still needs valid sizes for it.
        keys |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 2}
        for layer in set(shape.layers):
            if layer.attention.cache_layout:
                keys |= {"num_attention_heads": layer.heads, "num_key_value_heads": layer.kv_heads}
                keys["head_dim"] = layer.head_dim
            else:
                keys |= self.mixer_keys(layer)
        return keys | {"layer_types": [names[str(layer.mixer)] for layer in shape.layers]}

    def layers_objection(self, layers: list[Layer]) -> str | None:
        mixers = {(layer.mixer, layer.attention) for layer in layers}
        networks = {layer.feed_forward for layer in layers if layer.d_ff}
        if any(mixer not in self.mixers.values() or part.window for mixer, part in mixers):
            return "it has no such mixers"
        alike = len(dict(mixers)) == len(mixers) and len(set(map(type, networks))) == len(networks)
        return None if alike else "its layers of one kind have the same sizes"
