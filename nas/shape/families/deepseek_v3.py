from typing import Any

from nas.shape.families.base import Config, ShapeFields
from nas.shape.families.shared_experts import SharedExperts
from nas.shape.parts.latent import LatentAttentionPart

_LATENT_KEYS = {
    "head_dim": "qk_nope_head_dim",
    "rope_dim": "qk_rope_head_dim",
    "v_dim": "v_head_dim",
    "kv_rank": "kv_lora_rank",
}


class DeepseekV3(SharedExperts):
    """With no experts it is a plain Llama with latent attention, so it is that shape's stock class."""

    model_type, class_name = "deepseek_v3", "DeepseekV3ForCausalLM"
    defaults = {
        **SharedExperts.defaults,
        "vocab_size": 129280,
        "max_position_embeddings": 4096,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "kv_lora_rank": 512,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "n_shared_experts": 1,
        "first_k_dense_replace": 3,
        "n_group": 8,
        "topk_group": 4,
    }
    uncountable: tuple[str, ...] = ("attention_bias",)
    superseded = ("head_dim", "qk_head_dim")
    attention_part = LatentAttentionPart
    tensor_names = SharedExperts.tensor_names | {
        "attention.down": ["self_attn.{queries}_proj", "self_attn.kv_a_proj_with_mqa"],
        "attention.q_norm": ["self_attn.q_a_layernorm"],
        "attention.q_up": ["self_attn.q_b_proj"],
        "attention.kv_norm": ["self_attn.kv_a_layernorm"],
        "attention.kv_up": ["self_attn.kv_b_proj"],
    }

    def attention(self, config: Config) -> dict[str, Any]:
        sizes = {name: config.size(key) for name, key in _LATENT_KEYS.items()}
        return sizes | {
            "heads": config.size("num_attention_heads"),
            "q_rank": config.optional_size("q_lora_rank"),
        }

    def write(self, shape: ShapeFields) -> dict[str, Any]:
        keys, layer = super().write(shape), shape.layers[0]
        del keys["head_dim"]
        latent = {key: getattr(layer, name) for name, key in _LATENT_KEYS.items()}
        return keys | latent | {"q_lora_rank": layer.q_rank}

    def settings(self, shape: ShapeFields, context: int) -> dict[str, Any]:
        return super().settings(shape, context) | {"rope_interleave": False}

    def holds(self, shape: ShapeFields) -> bool:
        """It routes otherwise than a plain shape does."""
        return (shape.model_type is not None or shape.layers[-1].experts == 1) and super().holds(shape)
