"""Llama, and the config layout that later families share with it."""

from collections.abc import Mapping
from typing import Any

from nas.shape.families.base import Config, ImportedFamily, ShapeFields
from nas.shape.layer import Layer
from nas.shape.parts.base import EPSILON, Sizes


class LlamaLike(ImportedFamily):
    defaults: Mapping[str, Any] = {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "tie_word_embeddings": False,
        "rope_theta": 1e4,
    }
    tensor_names = {
        "embedding": ["model.embed_tokens"],
        "norm": ["model.norm"],
        "attention_norm": ["input_layernorm"],
        "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "attention.out": ["self_attn.o_proj"],
        "attention.q_norm": ["self_attn.q_norm"],
        "attention.k_norm": ["self_attn.k_norm"],
        "ff_norm": ["post_attention_layernorm"],
        "ff.up": ["mlp.gate_proj", "mlp.up_proj"],
        "ff.down": ["mlp.down_proj"],
    }

    def attention(self, config: Config) -> dict[str, Any]:
        """A layer's other fields for attention."""
        return {
            "heads": config.size("num_attention_heads"),
            "kv_heads": config.optional_size("num_key_value_heads"),
            "head_dim": config.optional_size("head_dim"),
        }

    def feed_forward(self, config: Config, index: int) -> Sizes:
        """The fields of layer `index` for its feed-forward network."""
        return {"d_ff": config.size("intermediate_size")}

    def read(self, config: Config) -> dict[str, Any]:
        width = config.size("hidden_size")
        layers = [
            Layer(width, window=window, **self.attention(config), **self.feed_forward(config, index))
            for index, window in enumerate(self.windows(config, config.depth("num_hidden_layers")))
        ]
        rope = config.get("rope_scaling") or config.get("rope_parameters")
        rope_base = rope.get("rope_theta") if isinstance(rope, Mapping) else None
        return {
            "vocab": config.size("vocab_size"),
            "d_model": width,
            "tied": config.flag("tie_word_embeddings"),
            "layers": layers,
            "rope_base": rope_base or config["rope_theta"],
            "qkv_bias": self.qkv_bias,
            "qk_norm": self.qk_norm,
        }

    def write(self, shape: ShapeFields, context: int) -> dict[str, Any]:
        layer = shape.layers[0]
        return {
            "hidden_size": shape.d_model,
            "num_hidden_layers": len(shape.layers),
            "max_position_embeddings": context,
            "intermediate_size": layer.d_ff,
            "num_attention_heads": layer.heads,
            "num_key_value_heads": layer.kv_heads,
            "head_dim": layer.head_dim,
            "hidden_act": "silu",
            "rms_norm_eps": EPSILON,
            "rope_parameters": {"rope_type": "default", "rope_theta": shape.rope_base},
            "rope_theta": shape.rope_base,  # where transformers 4 and most converters look
        } | self.own_keys(layer)

    def own_keys(self, layer: Layer) -> dict[str, Any]:
        """The keys that the family adds to an exported Llama config."""
        return {}


class Llama(LlamaLike):
    model_type, class_name = "llama", "LlamaForCausalLM"
    uncountable = ("attention_bias", "mlp_bias")

    def holds(self, shape: ShapeFields) -> bool:
        layer = shape.layers[0]
        return layer.window is None and layer.width % layer.heads == 0 and super().holds(shape)
