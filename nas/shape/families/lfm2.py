"""LFM2: most layers mix tokens by a short convolution."""

from typing import Any

from nas.errors import BadInput
from nas.shape.families.base import Config
from nas.shape.families.hybrid import Hybrid
from nas.shape.layer import Layer, check_size
from nas.shape.parts.base import Sizes


class Lfm2(Hybrid):
    model_type, class_name = "lfm2", "Lfm2ForCausalLM"
    defaults = {
        **Hybrid.defaults,
        "vocab_size": 65536,
        "hidden_size": 2560,
        "intermediate_size": 12288,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
        "rope_theta": 1e6,
        "max_position_embeddings": 128000,
        "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
    }
    aliases = {"tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size"}
    uncountable = ("conv_bias",)
    qk_norm = True
    mixers = {"conv": "conv", "full_attention": "attention"}
    # Each channel is convolved alone, as if it were a head.
    mixer_sizes = {"heads": "hidden_size", "conv_kernel": "conv_L_cache"}

    def layer_types(self, config: Config, depth: int) -> list[str]:
        if not isinstance(full := config.get("full_attn_idxs", list(range(depth))), list):
            raise BadInput(f"full_attn_idxs must be a list of layer numbers, not {full!r}")
        return ["full_attention" if index in full else "conv" for index in range(depth)]

    def mixer_keys(self, layer: Layer) -> dict[str, Any]:
        return {"conv_L_cache": layer.conv_kernel}

    def feed_forward(self, config: Config, index: int) -> Sizes:
        d_ff = config.size("intermediate_size")
        if config.flag("block_auto_adjust_ff_dim"):
            d_ff, multiplier = 2 * d_ff // 3, config["block_ffn_dim_multiplier"]
            if type(multiplier) not in (int, float) or not 0 < multiplier < 2**10:
                raise BadInput(f"block_ffn_dim_multiplier must be a number, not {multiplier!r:.40}")
            d_ff = int(multiplier * d_ff)
            d_ff += -d_ff % config.size("block_multiple_of")
        return {"d_ff": check_size("d_ff", d_ff)}

    def own_keys(self, layers: tuple[Layer, ...]) -> dict[str, Any]:
        return {"block_auto_adjust_ff_dim": False}
