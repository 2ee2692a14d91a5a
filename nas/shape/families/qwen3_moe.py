from typing import Any

from nas.errors import BadInput
from nas.shape.families.base import Config, ShapeFields
from nas.shape.families.llama import LlamaLike
from nas.shape.families.mixtral import Mixtral, read_experts
from nas.shape.families.qwen2 import Qwen2, switched_window_size
from nas.shape.layer import Layer
from nas.shape.parts.base import Sizes
from nas.shape.parts.experts import ExpertsPart
from nas.shape.parts.feed_forward import FeedForwardPart

EXPERT_TENSORS = {
    "ff.router": ["mlp.gate"],
    "ff.up.experts": ["mlp.experts.{expert}.gate_proj", "mlp.experts.{expert}.up_proj"],
    "ff.down.experts": ["mlp.experts.{expert}.down_proj"],
}


class Qwen3Moe(Mixtral):
    model_type, class_name = "qwen3_moe", "Qwen3MoeForCausalLM"
    defaults = Qwen2.defaults | {
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "decoder_sparse_step": 1,
    }
    aliases = {"num_local_experts": "num_experts"}
    uncountable = ("attention_bias",)
    superseded = ("mlp_only_layers", "decoder_sparse_step")
    qk_norm = True
    feed_forwards = ((ExpertsPart,), (FeedForwardPart, ExpertsPart))
    tensor_names = LlamaLike.tensor_names | EXPERT_TENSORS

    def window_size(self, config: Config, key: str) -> int | None:
        return switched_window_size(config, key)

    def feed_forward(self, config: Config, index: int) -> Sizes:
        if is_routed(config, index):
            return read_experts(config, "num_experts", "moe_intermediate_size")
        return {"d_ff": config.size("intermediate_size")}

    def own_keys(self, layers: tuple[Layer, ...]) -> dict[str, Any]:
        layer, dense = layers[-1], [index for index, layer in enumerate(layers) if layer.experts == 1]
        return {
            "sliding_window": layer.window,
            "use_sliding_window": layer.window is not None,
            "num_experts": layer.experts,
            "num_experts_per_tok": layer.active_experts,
            "moe_intermediate_size": layer.d_ff,
            **({"mlp_only_layers": dense} if dense else {}),
        }

    def settings(self, shape: ShapeFields, context: int) -> dict[str, Any]:
        return super().settings(shape, context) | {"norm_topk_prob": True}


def is_routed(config: Config, index: int) -> bool:
    if not config.size("num_experts", least=0):
        return False
    if not isinstance(dense := config.get("mlp_only_layers", []), list):
        raise BadInput(f"mlp_only_layers must be a list of layer numbers, not {dense!r}")
    return index not in dense and (index + 1) % config.size("decoder_sparse_step") == 0
