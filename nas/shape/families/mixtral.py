from typing import Any

from nas.shape.families.base import Config, ShapeFields, Windowed
from nas.shape.families.llama import LlamaLike
from nas.shape.families.mistral import Mistral
from nas.shape.layer import Layer
from nas.shape.parts.base import Part, Sizes
from nas.shape.parts.experts import BALANCE_WEIGHT, ExpertsPart


class Mixtral(LlamaLike):
    model_type, class_name = "mixtral", "MixtralForCausalLM"
    defaults = Mistral.defaults | {
        "sliding_window": None,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }
    aliases = {"num_experts": "num_local_experts"}
    feed_forwards: tuple[tuple[type[Part], ...], ...] = ((ExpertsPart,),)
    windowed: Windowed = "all"
    tensor_names = LlamaLike.tensor_names | {
        "ff.router": ["block_sparse_moe.gate"],
        "ff.up.experts": ["block_sparse_moe.experts.{expert}.w1", "block_sparse_moe.experts.{expert}.w3"],
        "ff.down.experts": ["block_sparse_moe.experts.{expert}.w2"],
    }

    def feed_forward(self, config: Config, index: int) -> Sizes:
        return read_experts(config, "num_local_experts", "intermediate_size")

    def own_keys(self, layers: tuple[Layer, ...]) -> dict[str, Any]:
        layer = layers[0]
        return {
            "sliding_window": layer.window,
            "num_local_experts": layer.experts,
            "num_experts_per_tok": layer.active_experts,
        }

    def settings(self, shape: ShapeFields, context: int) -> dict[str, Any]:
        # At an even load, transformers' balancing loss is `active_experts` and ours is 1.
        weight = BALANCE_WEIGHT / shape.layers[-1].active_experts
        return super().settings(shape, context) | {"router_aux_loss_coef": weight}


def read_experts(config: Config, count_key: str, d_ff_key: str) -> Sizes:
    return {
        "d_ff": config.size(d_ff_key),
        # A single expert has a router in transformers, and none in a shape.
        "experts": config.size(count_key, least=2),
        "active_experts": config.size("num_experts_per_tok"),
    }
