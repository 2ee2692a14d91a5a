from typing import Any

from nas.shape.families.base import Config
from nas.shape.families.llama import LlamaLike, listed_windows
from nas.shape.layer import Layer


class Mistral(LlamaLike):
    model_type, class_name = "mistral", "MistralForCausalLM"
    defaults = {
        **LlamaLike.defaults,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }

    def windows(self, config: Config, depth: int) -> list[int | None]:
        if "layer_types" in config:
            return listed_windows(config, depth)
        return [config.optional_size("sliding_window")] * depth

    def own_keys(self, layer: Layer) -> dict[str, Any]:
        return {"sliding_window": layer.window}
