"""The type of an export that no stock class holds. `nas/export/modeling_aspect.py` is its model."""

from typing import Any

from nas.shape.families.base import Config, ImportedFamily, ShapeFields
from nas.shape.layer import BASIC_FIELDS
from nas.shape.parts.attention import AttentionPart
from nas.shape.parts.base import EPSILON
from nas.shape.parts.experts import BALANCE_WEIGHT, ExpertsPart
from nas.shape.parts.feed_forward import FeedForwardPart
from nas.shape.parts.latent import LatentAttentionPart

MODELING_MODULE = "modeling_aspect"
_PARTS = {AttentionPart, LatentAttentionPart, FeedForwardPart, ExpertsPart}  # those of the modelling file
_SHAPE_KEYS = ("family", "positions", "rope_base", "qkv_bias", "qk_norm", "resize")


class Custom(ImportedFamily):
    model_type, class_name = "aspect", "AspectForCausalLM"

    def read(self, config: Config) -> dict[str, Any]:
        return {key: config.get(key) for key in (*_SHAPE_KEYS, "layers")} | {
            "vocab": config.get("vocab_size"),
            "d_model": config.get("hidden_size"),
            "tied": config.get("tie_word_embeddings"),
        }

    def write(self, shape: ShapeFields) -> dict[str, Any]:
        layers = [
            {key: getattr(layer, key) for key in BASIC_FIELDS} | layer.to_dict() for layer in shape.layers
        ]
        return {
            "hidden_size": shape.d_model,
            "num_hidden_layers": len(shape.layers),
            "auto_map": {
                "AutoConfig": f"{MODELING_MODULE}.AspectConfig",
                "AutoModel": f"{MODELING_MODULE}.AspectModel",
                "AutoModelForCausalLM": f"{MODELING_MODULE}.{self.class_name}",
            },
            **{key: getattr(shape, key) for key in _SHAPE_KEYS},
            "layers": layers,
        }

    def settings(self, shape: ShapeFields, context: int) -> dict[str, Any]:
        return {
            "max_position_embeddings": shape.positions or context,
            "norm_eps": EPSILON,
            "router_aux_loss_coef": BALANCE_WEIGHT,
        }

    def holds(self, shape: ShapeFields) -> bool:
        return shape.model_type is None and all(
            layer.mixer is None and {type(layer.attention), type(layer.feed_forward)} <= _PARTS
            for layer in shape.layers
        )
