from typing import Any

from nas.shape.families.base import Config
from nas.shape.families.llama import LlamaLike, periodic_types, window_keys
from nas.shape.families.mixtral import Mixtral
from nas.shape.layer import Layer
from nas.shape.parts.base import Traits


class GptOss(Mixtral):
    model_type, class_name = "gpt_oss", "GptOssForCausalLM"
    defaults = Mixtral.defaults | {
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "head_dim": 64,
        "sliding_window": 128,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "rope_theta": 1.5e5,
        "attention_bias": True,
    }
    qkv_bias, windowed = "attention_bias", "any"
    traits = Traits(out_bias=True, sinks=True, expert_bias=True)
    # A name without {expert} is that of one tensor for all experts, whose matrices are transposed.
    tensor_names = LlamaLike.tensor_names | {
        "attention.sinks": ["self_attn.sinks"],
        "ff.router": ["mlp.router"],
        "ff.up.experts": ["mlp.experts.gate_up_proj"],
        "ff.up_bias": ["mlp.experts.gate_up_proj_bias"],
        "ff.down.experts": ["mlp.experts.down_proj"],
        "ff.down_bias": ["mlp.experts.down_proj_bias"],
    }

    def layer_types(self, config: Config, depth: int) -> list[str]:
        return periodic_types(depth, 2)

    def own_keys(self, layers: tuple[Layer, ...]) -> dict[str, Any]:
        own_spelling = {"experts_per_token": layers[0].active_experts}
        return super().own_keys(layers) | window_keys(layers, self.defaults["sliding_window"]) | own_spelling
