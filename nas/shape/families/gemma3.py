from collections.abc import Mapping
from typing import Any

from nas.shape.families.base import Config, ShapeFields
from nas.shape.families.gemma2 import Gemma2
from nas.shape.families.llama import periodic_types, rope_theta
from nas.shape.layer import Layer


class Gemma3(Gemma2):
    """A shape's `rope_base` is that of the global layers."""

    model_type, class_name = "gemma3_text", "Gemma3ForCausalLM"
    defaults = Gemma2.defaults | {
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "sliding_window_pattern": 6,
    }
    superseded = ("sliding_window_pattern", "_sliding_window_pattern")
    qk_norm = True

    def layer_types(self, config: Config, depth: int) -> list[str]:
        return periodic_types(depth, config.size("sliding_window_pattern"))

    def rope_base(self, config: Config) -> Any:
        by_type = config.get("rope_parameters")
        own = rope_theta(by_type.get("full_attention")) if isinstance(by_type, Mapping) else None
        return rope_theta(config.get("rope_scaling")) or own or config["rope_theta"]

    def own_keys(self, layers: tuple[Layer, ...]) -> dict[str, Any]:
        """Older readers know only the period."""
        keys = super().own_keys(layers)
        period = [*keys["layer_types"], "full_attention"].index("full_attention") + 1
        is_periodic = keys["layer_types"] == periodic_types(len(layers), period)
        return keys | ({"sliding_window_pattern": period} if is_periodic else {})

    def settings(self, shape: ShapeFields, context: int) -> dict[str, Any]:
        settings = super().settings(shape, context)
        del settings["rope_parameters"]  # here they would be by layer type, and `rope_theta` says as much
        return settings
