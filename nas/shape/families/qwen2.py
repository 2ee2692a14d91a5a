from typing import Any

from nas.shape.families.base import Config
from nas.shape.families.llama import LlamaLike, window_keys
from nas.shape.layer import Layer


class Qwen2(LlamaLike):
    model_type, class_name = "qwen2", "Qwen2ForCausalLM"
    defaults = {
        **LlamaLike.defaults,
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
        "max_position_embeddings": 32768,
    }
    qkv_bias: bool | str = True
    windowed = "any"

    def layer_types(self, config: Config, depth: int) -> list[str]:
        sliding = self.window_size(config, "sliding_window")
        first = config.size("max_window_layers", least=0) if sliding else depth
        return ["sliding_attention" if index >= first else "full_attention" for index in range(depth)]

    def window_size(self, config: Config, key: str) -> int | None:
        return switched_window_size(config, key)

    def own_keys(self, layers: tuple[Layer, ...]) -> dict[str, Any]:
        keys = window_keys(layers)
        if len(set(keys["layer_types"])) == 1:
            del keys["layer_types"]
        return keys | {"use_sliding_window": keys["sliding_window"] is not None, "max_window_layers": 0}


def switched_window_size(config: Config, key: str) -> int | None:
    """In Qwen's families, `sliding_window` counts only with `use_sliding_window`."""
    if key == "sliding_window" and not config.flag("use_sliding_window"):
        return None
    return config.optional_size(key)
