from typing import Any

from nas.shape.families.base import Config, ShapeFields
from nas.shape.families.llama import LlamaLike, periodic_types, window_keys
from nas.shape.layer import Layer
from nas.shape.parts.base import Traits


class Gemma2(LlamaLike):
    model_type, class_name = "gemma2", "Gemma2ForCausalLM"
    defaults = {
        **LlamaLike.defaults,
        "vocab_size": 256000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "sliding_window": 4096,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    }
    uncountable = ("attention_bias", "use_bidirectional_attention")
    traits, windowed, heads_divide_width = Traits(post_norms=True), "any", True
    tensor_names = LlamaLike.tensor_names | {
        "attention_post_norm": ["post_attention_layernorm"],
        "ff_norm": ["pre_feedforward_layernorm"],
        "ff_post_norm": ["post_feedforward_layernorm"],
    }
    gain_offset = 1

    def layer_types(self, config: Config, depth: int) -> list[str]:
        return periodic_types(depth, 2)

    def own_keys(self, layers: tuple[Layer, ...]) -> dict[str, Any]:
        return window_keys(layers, self.defaults["sliding_window"])

    def settings(self, shape: ShapeFields, context: int) -> dict[str, Any]:
        return super().settings(shape, context) | {
            "hidden_act": "gelu_pytorch_tanh",
            "query_pre_attn_scalar": shape.layers[0].head_dim,
        }
