"""GLM-4.5."""

from typing import Any

from nas.shape.families.base import Config
from nas.shape.families.shared_experts import SharedExperts


class Glm4Moe(SharedExperts):
    model_type, class_name = "glm4_moe", "Glm4MoeForCausalLM"
    defaults = {
        **SharedExperts.defaults,
        "vocab_size": 151552,
        "max_position_embeddings": 131072,
        "intermediate_size": 10944,
        "num_hidden_layers": 46,
        "num_attention_heads": 96,
        "num_key_value_heads": 8,
        "moe_intermediate_size": 1408,
        "n_routed_experts": 128,
        "num_experts_per_tok": 8,
        "n_shared_experts": 1,
        "first_k_dense_replace": 1,
        "attention_bias": False,
        "use_qk_norm": False,
    }
    qkv_bias, qk_norm = "attention_bias", "use_qk_norm"

    def attention(self, config: Config) -> dict[str, Any]:
        """The default heads do not divide the default width, and the class rounds down."""
        sizes = super().attention(config)
        return sizes | {"head_dim": sizes["head_dim"] or config.size("hidden_size") // sizes["heads"]}
