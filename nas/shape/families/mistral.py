from typing import Any

from nas.shape.families.llama import LlamaLike
from nas.shape.layer import Layer


class Mistral(LlamaLike):
    model_type, class_name = "mistral", "MistralForCausalLM"
    defaults = {
        **LlamaLike.defaults,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
        "max_position_embeddings": 131072,
    }
    windowed = "all"

    def own_keys(self, layers: tuple[Layer, ...]) -> dict[str, Any]:
        return {"sliding_window": layers[0].window}
