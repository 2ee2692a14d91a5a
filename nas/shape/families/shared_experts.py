"""The config layout that DeepSeek and GLM share: dense layers, and then routed and shared experts."""

from collections.abc import Iterator
from typing import Any

from nas.errors import BadInput
from nas.shape.families.base import Config, ShapeFields
from nas.shape.families.llama import LlamaLike
from nas.shape.families.mixtral import read_experts
from nas.shape.families.qwen3_moe import EXPERT_TENSORS
from nas.shape.layer import Layer
from nas.shape.parts.base import Sizes
from nas.shape.parts.experts import ExpertsPart
from nas.shape.parts.feed_forward import FeedForwardPart

_SHARED = "mlp.shared_experts"


class SharedExperts(LlamaLike):
    aliases = {"num_local_experts": "n_routed_experts"}
    feed_forwards = ((FeedForwardPart,), (ExpertsPart,), (FeedForwardPart, ExpertsPart))
    tensor_names = {
        **LlamaLike.tensor_names,
        **EXPERT_TENSORS,
        "ff.shared.up": [f"{_SHARED}.gate_proj", f"{_SHARED}.up_proj"],
        "ff.shared.down": [f"{_SHARED}.down_proj"],
    }
    balances_by_bias = True  # the router has a bias that is not trained by gradients, and is not counted

    def feed_forward(self, config: Config, index: int) -> Sizes:
        if config.get("moe_layer_freq", 1) != 1:  # the makers' own code obeys it, and transformers does not
            raise BadInput(f"cannot count moe_layer_freq = {config['moe_layer_freq']!r:.40}; only 1 is known")
        if index < config.size("first_k_dense_replace", least=0):
            return super().feed_forward(config, index)
        sizes = read_experts(config, "n_routed_experts", "moe_intermediate_size")
        shared = 0 if config["n_shared_experts"] is None else config.size("n_shared_experts", least=0)
        return sizes | {"shared_d_ff": shared * sizes["d_ff"]}

    def shared_objection(self, layer: Layer) -> str | None:
        return "its shared experts are as large as the others" if layer.shared_d_ff % layer.d_ff else None

    def own_keys(self, layers: tuple[Layer, ...]) -> dict[str, Any]:
        layer, keys = layers[-1], {"first_k_dense_replace": sum(layer.experts == 1 for layer in layers)}
        if layer.experts == 1:
            return keys
        return keys | {
            "n_routed_experts": layer.experts,
            "num_experts_per_tok": layer.active_experts,
            "moe_intermediate_size": layer.d_ff,
            "n_shared_experts": layer.shared_d_ff // layer.d_ff,
        }

    def settings(self, shape: ShapeFields, context: int) -> dict[str, Any]:
        return super().settings(shape, context) | {
            "n_group": 1,
            "topk_group": 1,
            "routed_scaling_factor": 1.0,
        }

    def refitted(self, config: Config, shape: ShapeFields) -> dict[str, Any]:
        """A token's experts are chosen within the best groups, if the experts can still form them."""
        layer = shape.layers[-1]
        groups, chosen = (config.optional_size(key) or 1 for key in ("n_group", "topk_group"))
        size, spare = divmod(layer.experts, groups)
        fits = not spare and size >= 2 and size * chosen >= layer.active_experts
        return {} if fits or layer.experts == 1 else {"n_group": 1, "topk_group": 1}

    def extra_tensors(self, layer: Layer) -> Iterator[tuple[str, tuple[int, ...]]]:
        if layer.experts > 1 and self.balances_by_bias:
            yield "mlp.gate.e_score_correction_bias", (layer.experts,)
        if layer.experts > 1 and not layer.shared_d_ff:  # the class builds them with no rows
            yield from ((f"{name}.weight", (0, layer.width)) for name in self.tensor_names["ff.shared.up"])
            yield f"{_SHARED}.down_proj.weight", (layer.width, 0)
