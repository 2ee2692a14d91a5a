"""Llama, and the config layout that later families share with it."""

from collections.abc import Mapping
from typing import Any

from nas.shape.families.base import Config, ImportedFamily, ShapeFields
from nas.shape.layer import Layer, cached_layer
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
        "max_position_embeddings": 2048,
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

    def layers(self, config: Config, width: int) -> list[Layer]:
        attention, windows = self.attention(config), self.windows(config, config.depth("num_hidden_layers"))
        return [
            cached_layer(width, window=window, **attention, **self.feed_forward(config, index))
            for index, window in enumerate(windows)
        ]

    def rope_base(self, config: Config) -> Any:
        stated = rope_theta(config.get("rope_scaling") or config.get("rope_parameters"))
        return stated or config[self.rope_key]

    def read(self, config: Config) -> dict[str, Any]:
        width = config.size("hidden_size")
        flags = {"qkv_bias": self.qkv_bias, "qk_norm": self.qk_norm}
        return {
            "family": self.family,
            "layers": self.layers(config, width),
            "vocab": config.size("vocab_size"),
            "d_model": width,
            "tied": config.flag("tie_word_embeddings"),
            "rope_base": self.rope_base(config),
            **{name: config.flag(flag) if isinstance(flag, str) else flag for name, flag in flags.items()},
        }

    def write(self, shape: ShapeFields) -> dict[str, Any]:
        layer = shape.layers[0]
        flags = {self.qkv_bias: shape.qkv_bias, self.qk_norm: shape.qk_norm}
        return {
            "hidden_size": shape.d_model,
            "num_hidden_layers": len(shape.layers),
            "intermediate_size": layer.d_ff,
            "num_attention_heads": layer.heads,
            "num_key_value_heads": layer.kv_heads,
            "head_dim": layer.head_dim,
            **{key: value for key, value in flags.items() if isinstance(key, str)},
        } | self.own_keys(shape.layers)

    def own_keys(self, layers: tuple[Layer, ...]) -> dict[str, Any]:
        """The keys for sizes that the family adds to a Llama config."""
        return {}

    def settings(self, shape: ShapeFields, context: int) -> dict[str, Any]:
        return {
            "max_position_embeddings": context,
            "hidden_act": "silu",
            "rms_norm_eps": EPSILON,
            "rope_parameters": {"rope_type": "default", "rope_theta": shape.rope_base},
            "rope_theta": shape.rope_base,  # where transformers 4 and most converters look
        }


def rope_theta(parameters: object) -> Any:
    return parameters.get("rope_theta") if isinstance(parameters, Mapping) else None


def window_keys(layers: tuple[Layer, ...], unused: int | None = None) -> dict[str, Any]:
    """Those of a family that lists which layers are local. Some need an `unused` window if none is."""
    return {
        "sliding_window": next((layer.window for layer in layers if layer.window), unused),
        "layer_types": ["sliding_attention" if layer.window else "full_attention" for layer in layers],
    }


def periodic_types(depth: int, period: int, other: str = "sliding_attention") -> list[str]:
    """The last layer of each period is global."""
    return [other if (index + 1) % period else "full_attention" for index in range(depth)]


class Llama(LlamaLike):
    model_type, class_name = "llama", "LlamaForCausalLM"
    uncountable = ("attention_bias", "mlp_bias")
    heads_divide_width = True
