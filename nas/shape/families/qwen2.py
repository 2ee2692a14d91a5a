from typing import Any

from nas.shape.families.base import Config
from nas.shape.families.llama import LlamaLike, listed_windows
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
    }
    qkv_bias = True

    def windows(self, config: Config, depth: int) -> list[int | None]:
        if not config.flag("use_sliding_window"):
            return [None] * depth
        if "layer_types" in config:
            return listed_windows(config, depth)
        window, first = config.optional_size("sliding_window"), config.size("max_window_layers", least=0)
        return [window if index >= first else None for index in range(depth)]

    def own_keys(self, layer: Layer) -> dict[str, Any]:
        sliding = layer.window is not None
        return {"sliding_window": layer.window, "use_sliding_window": sliding, "max_window_layers": 0}
