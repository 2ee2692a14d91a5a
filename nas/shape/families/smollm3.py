from itertools import cycle, islice
from typing import Any

from nas.errors import BadInput
from nas.shape.families.base import Config, ShapeFields
from nas.shape.families.llama import LlamaLike, window_keys
from nas.shape.layer import Layer


class SmolLM3(LlamaLike):
    """A Llama in which some layers have no RoPE."""

    model_type, class_name = "smollm3", "SmolLM3ForCausalLM"
    defaults = {
        **LlamaLike.defaults,
        "vocab_size": 128256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
        "rope_theta": 2e6,
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "no_rope_layer_interval": 4,
    }
    uncountable = ("attention_bias", "mlp_bias")
    windowed = "any"

    def layer_types(self, config: Config, depth: int) -> list[str]:
        """A window, if it is switched on, is for the layers without RoPE."""
        if not (config.flag("use_sliding_window") and config.get("sliding_window")):
            return ["full_attention"] * depth
        return ["full_attention" if rotates else "sliding_attention" for rotates in _rotates(config, depth)]

    def own_keys(self, layers: tuple[Layer, ...]) -> dict[str, Any]:
        return window_keys(layers) | {"use_sliding_window": any(layer.window for layer in layers)}

    def refitted(self, config: Config, shape: ShapeFields) -> dict[str, Any]:
        return {"no_rope_layers": _rotates(config, len(shape.layers))} if config.get("no_rope_layers") else {}


def _rotates(config: Config, depth: int) -> list[int]:
    """1 for each layer that has RoPE. A list for fewer layers is repeated."""
    if not (listed := config.get("no_rope_layers")):
        return [int((index + 1) % config.size("no_rope_layer_interval") > 0) for index in range(depth)]
    if not isinstance(listed, list):
        raise BadInput(f"no_rope_layers must be a list with 0 or 1 for each layer, not {listed!r}")
    return list(islice(cycle(listed), depth))
