"""Qwen3-Next and Qwen3.5: most layers are Gated DeltaNet, and the others gated attention."""

from typing import Any

from nas.shape.families.base import Config
from nas.shape.families.hybrid import Hybrid
from nas.shape.families.llama import periodic_types
from nas.shape.families.mixtral import read_experts
from nas.shape.families.qwen3_moe import is_routed
from nas.shape.layer import Layer
from nas.shape.parts.base import Sizes, Traits

_MIXER_KEYS = {
    "heads": "linear_num_value_heads",
    "kv_heads": "linear_num_key_heads",
    "head_dim": "linear_value_head_dim",
    "state_dim": "linear_key_head_dim",
    "conv_kernel": "linear_conv_kernel_dim",
}


class Qwen35(Hybrid):
    model_type, class_name = "qwen3_5_text", "Qwen3_5ForCausalLM"
    defaults = {
        **Hybrid.defaults,
        "vocab_size": 248320,
        "intermediate_size": 12288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "full_attention_interval": 4,
        **dict(zip(_MIXER_KEYS.values(), (32, 16, 128, 128, 4), strict=True)),
    }
    uncountable = ("attention_bias",)
    qk_norm, traits = True, Traits(shared_gate=True)
    mixers = {"linear_attention": "delta_net", "full_attention": "gated_attention"}
    mixer_sizes = _MIXER_KEYS

    def layer_types(self, config: Config, depth: int) -> list[str]:
        return periodic_types(depth, config.size("full_attention_interval"), "linear_attention")


class Qwen3Next(Qwen35):
    model_type, class_name = "qwen3_next", "Qwen3NextForCausalLM"
    defaults = Qwen35.defaults | {
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 48,
        "num_key_value_heads": 2,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "decoder_sparse_step": 1,
    }

    def feed_forward(self, config: Config, index: int) -> Sizes:
        return _experts(config) if is_routed(config, index) else super().feed_forward(config, index)

    def own_keys(self, layers: tuple[Layer, ...]) -> dict[str, Any]:
        dense = [index for index, layer in enumerate(layers) if layer.experts == 1]
        keys: dict[str, Any] = {"mlp_only_layers": dense, "decoder_sparse_step": 1}
        for layer in set(layers):
            if layer.experts == 1:
                keys["intermediate_size"] = layer.d_ff
            else:
                keys |= {"num_experts": layer.experts, "num_experts_per_tok": layer.active_experts}
                keys |= {
                    "moe_intermediate_size": layer.d_ff,
                    "shared_expert_intermediate_size": layer.shared_d_ff,
                }
        return keys


class Qwen35Moe(Qwen3Next):
    model_type, class_name = "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"
    defaults = Qwen3Next.defaults | {
        "vocab_size": 248320,
        "num_hidden_layers": 40,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    }

    def feed_forward(self, config: Config, index: int) -> Sizes:
        return _experts(config)

    def layers_objection(self, layers: list[Layer]) -> str | None:
        is_dense = any(layer.experts == 1 for layer in layers)
        return "all its layers are routed" if is_dense else super().layers_objection(layers)


def _experts(config: Config) -> Sizes:
    routed = read_experts(config, "num_experts", "moe_intermediate_size")
    return routed | {"shared_d_ff": config.size("shared_expert_intermediate_size")}
