"""GPT-NeoX and Pythia: GPT-2's layers, with RoPE."""

from typing import Any

from nas.shape.families.base import Config, ShapeFields
from nas.shape.families.gpt2 import ungrouped_objection
from nas.shape.families.llama import LlamaLike
from nas.shape.layer import Layer
from nas.shape.parts.base import EPSILON, Traits


class GPTNeoX(LlamaLike):
    model_type, class_name = "gpt_neox", "GPTNeoXForCausalLM"
    defaults = {
        **LlamaLike.defaults,
        "vocab_size": 50432,
        "hidden_size": 6144,
        "intermediate_size": 24576,
        "num_hidden_layers": 44,
        "num_attention_heads": 64,
        "rotary_emb_base": 1e4,
    }
    rope_key = "rotary_emb_base"
    required = ("attention_bias",)
    family, traits = "gpt2", Traits(rotary=True)
    tensor_names = LlamaLike.tensor_names | {
        "embedding": ["gpt_neox.embed_in"],
        "norm": ["gpt_neox.final_layer_norm"],
        "attention.qkv": ["attention.query_key_value"],
        "attention.out": ["attention.dense"],
        "ff.up": ["mlp.dense_h_to_4h"],
        "ff.down": ["mlp.dense_4h_to_h"],
    }
    layer_prefix, head_name = "gpt_neox.layers", "embed_out"

    def attention(self, config: Config) -> dict[str, Any]:
        return {"heads": config.size("num_attention_heads")}

    def write(self, shape: ShapeFields) -> dict[str, Any]:
        keys = super().write(shape)
        del keys["num_key_value_heads"], keys["head_dim"]
        return keys

    def settings(self, shape: ShapeFields, context: int) -> dict[str, Any]:
        return {
            "max_position_embeddings": context,
            "layer_norm_eps": EPSILON,
            "rotary_emb_base": shape.rope_base,
        }

    def layers_objection(self, layers: list[Layer]) -> str | None:
        return ungrouped_objection(layers[0]) or super().layers_objection(layers)
