"""Nemotron-H and Nemotron 3: each layer is Mamba-2, attention or a feed-forward network, and only that."""

from typing import Any

from nas.shape.families.base import Config, ShapeFields, listed_types
from nas.shape.families.hybrid import Hybrid
from nas.shape.families.mixtral import read_experts
from nas.shape.layer import Layer
from nas.shape.parts.base import Traits

_LETTERS = {"M": "mamba", "*": "attention", "E": "moe", "-": "mlp"}
_BLOCKS = {"linear_attention": "mamba", "full_attention": "attention"} | {
    name: name for name in _LETTERS.values()
}
_MIXER_KEYS = {
    "heads": "mamba_num_heads",
    "kv_heads": "n_groups",
    "head_dim": "mamba_head_dim",
    "state_dim": "ssm_state_size",
    "conv_kernel": "conv_kernel",
}


class NemotronH(Hybrid):
    model_type, class_name = "nemotron_h", "NemotronHForCausalLM"
    defaults = {
        **Hybrid.defaults,
        "vocab_size": 131072,
        "intermediate_size": 21504,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 4096,
        "hybrid_override_pattern": "ME*-",
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 7688,
        "moe_shared_expert_intermediate_size": 7688,
        **dict(zip(_MIXER_KEYS.values(), (128, 8, 64, 128, 4), strict=True)),
    }
    aliases = {
        "layer_types": "layers_block_type",
        "num_local_experts": "n_routed_experts",
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_conv_bias": "use_conv_bias",
    }
    uncountable, required = ("use_bias", "mlp_bias", "moe_latent_size"), ("use_conv_bias",)
    superseded = ("layers_block_type",)
    traits = Traits(gated=False)
    mixers = {"mamba": "mamba", "attention": "attention", "mlp": "none"}
    mixer_sizes = _MIXER_KEYS

    def read(self, config: Config) -> dict[str, Any]:
        return super().read(config) | {"tied": False}  # the class ignores tie_word_embeddings

    def layers(self, config: Config, width: int) -> list[Layer]:
        if "layers_block_type" in config:
            blocks = listed_types("layers_block_type", config["layers_block_type"], None, _BLOCKS)
        else:
            letters = list(str(config["hybrid_override_pattern"]))
            blocks = listed_types("hybrid_override_pattern", letters, None, _LETTERS)
        return [self._layer(config, width, block) for block in blocks]

    def _layer(self, config: Config, width: int, block: str) -> Layer:
        if block in ("mamba", "attention"):
            sizes = self.mixer(config) if block == "mamba" else self.attention(config)
            return Layer(width, 0, mixer=block, **sizes)
        network: dict[str, Any] = self.feed_forward(config, 0)
        if block == "moe":
            network = read_experts(config, "n_routed_experts", "moe_intermediate_size")
            network["shared_d_ff"] = config.size("moe_shared_expert_intermediate_size")
        return Layer(width, heads=1, mixer="none", **network)

    def mixer_keys(self, layer: Layer) -> dict[str, Any]:
        if layer.mixer == "mamba":
            return super().mixer_keys(layer)
        if layer.experts == 1:
            return {"intermediate_size": layer.d_ff}
        return {
            "n_routed_experts": layer.experts,
            "num_experts_per_tok": layer.active_experts,
            "moe_intermediate_size": layer.d_ff,
            "moe_shared_expert_intermediate_size": layer.shared_d_ff,
        }

    def write(self, shape: ShapeFields) -> dict[str, Any]:
        keys, letters = super().write(shape), {block: letter for letter, block in _LETTERS.items()}
        types = zip(keys.pop("layer_types"), shape.layers, strict=True)
        return keys | {
            "hybrid_override_pattern": "".join(
                "E" if layer.experts > 1 else letters[name] for name, layer in types
            ),
            "intermediate_size": keys["intermediate_size"] or shape.d_model,
        }
