from typing import Any

from nas.shape.families.base import Config, ImportedFamily, ShapeFields
from nas.shape.layer import Layer
from nas.shape.parts.base import EPSILON


class GPT2(ImportedFamily):
    model_type, class_name = "gpt2", "GPT2LMHeadModel"
    defaults = {
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "tie_word_embeddings": True,
    }
    aliases = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    uncountable = ("add_cross_attention", "pruned_heads")
    superseded = ("n_ctx",)
    family = "gpt2"
    tensor_names = {
        "embedding": ["transformer.wte"],
        "positions": ["transformer.wpe"],
        "norm": ["transformer.ln_f"],
        "attention_norm": ["ln_1"],
        "attention.qkv": ["attn.c_attn"],
        "attention.out": ["attn.c_proj"],
        "ff_norm": ["ln_2"],
        "ff.up": ["mlp.c_fc"],
        "ff.down": ["mlp.c_proj"],
    }
    layer_prefix, transposed = "transformer.h", True

    def read(self, config: Config) -> dict[str, Any]:
        width = config.size("n_embd")
        d_ff, heads = config.optional_size("n_inner") or 4 * width, config.size("n_head")
        windows = self.windows(config, config.depth("n_layer"))
        return {
            "family": "gpt2",
            "vocab": config.size("vocab_size"),
            "d_model": width,
            "tied": config.flag("tie_word_embeddings"),
            "layers": [Layer(width, d_ff, heads, window=window) for window in windows],
            "positions": config.size("n_positions"),
        }

    def write(self, shape: ShapeFields) -> dict[str, Any]:
        return {
            "n_embd": shape.d_model,
            "n_layer": len(shape.layers),
            "n_head": shape.layers[0].heads,
            "n_inner": shape.layers[0].d_ff,
            "n_positions": shape.positions,
        }

    def settings(self, shape: ShapeFields, context: int) -> dict[str, Any]:
        return {
            "activation_function": "gelu_new",
            "layer_norm_epsilon": EPSILON,
            "attn_pdrop": 0.0,
            "embd_pdrop": 0.0,
            "resid_pdrop": 0.0,
        }

    def layers_objection(self, layers: list[Layer]) -> str | None:
        return ungrouped_objection(layers[0]) or super().layers_objection(layers)


def ungrouped_objection(layer: Layer) -> str | None:
    fits = layer.kv_heads == layer.heads and layer.heads * layer.head_dim == layer.width
    return None if fits else "its heads fill its width, and each has its own keys and values"
