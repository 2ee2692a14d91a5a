"""The Hugging Face `config.json` of a shape."""

from dataclasses import asdict
from typing import Any

from nas.shape.hf_import import CLASSES, CUSTOM_TYPE
from nas.shape.shape import BALANCE_WEIGHT, EPSILON, Shape, check_size

MODELING_MODULE = "modeling_aspect"
INIT_STD = 0.02


def hf_config(shape: Shape, context: int = 1024) -> dict[str, Any]:
    """A stock config if `shape.stock`, and otherwise one for the modelling file that an export includes.

    `context` is the longest sequence that the config declares; a gpt2 shape declares its own `positions`.
    """
    check_size("context", context)
    kind = shape.stock_type or CUSTOM_TYPE
    config: dict[str, Any] = {
        "model_type": kind,
        "architectures": [CLASSES[kind]],
        "vocab_size": shape.vocab,
        "tie_word_embeddings": shape.tied,
        "initializer_range": INIT_STD,
        # Left out, these would be the ids of some other model's tokenizer.
        "bos_token_id": None,
        "eos_token_id": None,
    }
    if kind == "gpt2":
        return config | _gpt2(shape)
    config |= {
        "hidden_size": shape.d_model,
        "num_hidden_layers": shape.depth,
        "max_position_embeddings": shape.positions or context,
    }
    return config | (_custom(shape) if kind == CUSTOM_TYPE else _llama_like(kind, shape))


def _gpt2(shape: Shape) -> dict[str, Any]:
    return {
        "n_embd": shape.d_model,
        "n_layer": shape.depth,
        "n_head": shape.layers[0].heads,
        "n_inner": shape.layers[0].d_ff,
        "n_positions": shape.positions,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": EPSILON,
        "attn_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "resid_pdrop": 0.0,
    }


def _llama_like(kind: str, shape: Shape) -> dict[str, Any]:
    layer = shape.layers[0]
    config: dict[str, Any] = {
        "intermediate_size": layer.d_ff,
        "num_attention_heads": layer.heads,
        "num_key_value_heads": layer.kv_heads,
        "head_dim": layer.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": EPSILON,
        "rope_parameters": {"rope_type": "default", "rope_theta": shape.rope_base},
        "rope_theta": shape.rope_base,  # where transformers 4 and most converters look
    }
    if kind != "llama":
        config["sliding_window"] = layer.window
    if kind.startswith("qwen"):
        config["use_sliding_window"] = layer.window is not None
    if kind in ("qwen2", "qwen3"):
        config["max_window_layers"] = 0
    if layer.experts > 1:
        config["num_local_experts" if kind == "mixtral" else "num_experts"] = layer.experts
        config["num_experts_per_tok"] = layer.active_experts
        # The stock loss is `active_experts` at an even load, where ours is 1.
        config["router_aux_loss_coef"] = BALANCE_WEIGHT / layer.active_experts
    if kind == "qwen3_moe":
        config |= {"moe_intermediate_size": layer.d_ff, "norm_topk_prob": True}
    return config


def _custom(shape: Shape) -> dict[str, Any]:
    return {
        "auto_map": {
            "AutoConfig": f"{MODELING_MODULE}.AspectConfig",
            "AutoModel": f"{MODELING_MODULE}.AspectModel",
            "AutoModelForCausalLM": f"{MODELING_MODULE}.{CLASSES[CUSTOM_TYPE]}",
        },
        "family": shape.family,
        "positions": shape.positions,
        "rope_base": shape.rope_base,
        "qkv_bias": shape.qkv_bias,
        "qk_norm": shape.qk_norm,
        "resize": shape.resize,
        "norm_eps": EPSILON,
        "router_aux_loss_coef": BALANCE_WEIGHT,
        "layers": [asdict(layer) for layer in shape.layers],
    }
