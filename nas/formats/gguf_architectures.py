"""Which of llama.cpp's architectures is a shape, and the keys that describe it there."""

from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from typing import Any

from nas.shape import Layer, Shape
from nas.shape.parts.base import EPSILON
from nas.shape.parts.hybrid import NOT_SEARCHABLE

_BY_MODEL_TYPE = {
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    "phi3": "phi3",
    "olmo2": "olmo2",
    "granite": "granite",
    "smollm3": "smollm3",
    "gpt_neox": "gptneox",
    "gpt_oss": "gpt-oss",
    "glm4_moe": "glm4moe",
}
WINDOWED = ("gemma2", "gemma3", "gpt-oss", "granite_swa")
# These rotate neighbouring coordinates, where a Decoder pairs the two halves of a head.
ADJACENT_ROPE = ("llama", "deci", "granite", "granite_swa", "smollm3", "deepseek2")
_TIED = {"gemma2": True, "olmo2": False, "gptneox": False, "gpt-oss": False}
_MAX_LAYERS, _MAX_EXPERTS = 512, 1024
_LITE_DEPTHS = (26, 27)
_SOFTMAX, _SIGMOID = 1, 2


@lru_cache(maxsize=1024)
def architecture(shape: Shape) -> str:
    """Of a shape with no objection. One with no `model_type` takes any that computes the same.

    `deci` and `openelm` are `llama` and `qwen3` with per-layer sizes. `granite_swa` is `llama` with
    windows, and `glm4moe` has shared experts and dense layers before the routed ones.
    """
    first, last = shape.layers[0], shape.layers[-1]
    if shape.model_type in _BY_MODEL_TYPE:
        return _BY_MODEL_TYPE[str(shape.model_type)]
    if shape.family == "gpt2":
        return "gpt2"
    if first.kv_rank:
        return "deepseek2"
    if last.shared_d_ff or first.experts != last.experts:
        return "glm4moe"
    if _varies(shape):
        return "openelm" if shape.qk_norm else "deci"
    if shape.qk_norm:
        return "qwen3moe" if first.experts > 1 else "qwen3"
    if any(layer.window for layer in shape.layers):
        return "granite_swa"
    return "qwen2" if shape.qkv_bias and first.experts == 1 and _fills_width(first) else "llama"


def as_served(shape: Shape, context: int) -> Shape:
    """Without windows if none hides a token, since the best-known architectures have none."""
    windows = {layer.window for layer in shape.layers} - {None}
    if (
        shape.model_type
        or not windows
        or any(layer.cached_tokens(context) < context for layer in shape.layers)
    ):
        return shape
    return replace(shape, layers=tuple(replace(layer, window=None) for layer in shape.layers))


def objection(shape: Shape, context: int) -> str | None:
    """Why none of llama.cpp's architectures is this shape at this context, or None if one is."""
    if shape.hybrid:
        return NOT_SEARCHABLE
    shape = as_served(shape, context)
    arch, layers = architecture(shape), [layer for layer, _ in groupby(shape.layers)]
    if set(shape.widths) != {shape.d_model}:
        return "it has no architecture for varying widths"
    if shape.depth > _MAX_LAYERS or layers[-1].experts > _MAX_EXPERTS:
        return f"it holds at most {_MAX_LAYERS} layers and {_MAX_EXPERTS:,} experts"
    if reason := shape.class_objection:
        return reason
    if arch in WINDOWED and len({layer.window for layer in layers} - {None}) > 1:
        return "its local layers need the same sliding window"
    if arch not in (*WINDOWED, "phi3") and any(layer.cached_tokens(context) < context for layer in layers):
        return "its architectures for these layers have no sliding window"
    if _TIED.get(arch, shape.tied) != shape.tied:
        return f"its {arch} needs {'tied' if _TIED[arch] else 'untied'} embeddings"
    if arch in ("phi3", "olmo2") and not _fills_width(layers[0]):
        return f"its {arch} needs heads that fill the width"
    if arch == "gpt-oss" and not shape.qkv_bias:
        return "its gpt-oss needs qkv_bias"
    return _layers_objection(shape, arch, layers)


def _layers_objection(shape: Shape, arch: str, layers: list[Layer]) -> str | None:
    first, last = layers[0], layers[-1]
    if arch in ("deepseek2", "glm4moe"):
        runs = [layer.experts > 1 for layer, _ in groupby(replace(layer, window=None) for layer in layers)]
        attentions = {replace(layer.attention, window=None) for layer in layers}
        if len(attentions) > 1 or runs not in ([False], [True], [False, True]):
            return "these layers need the same attention, and equal dense ones before equal routed ones"
        if last.shared_d_ff % last.d_ff or (last.experts > 1 and not last.shared_d_ff):
            return "these layers need shared experts that are as large as the routed ones"
        if arch == "glm4moe" and last.experts == 1:
            return "its glm4moe needs experts"
        if first.q_rank and shape.depth in _LITE_DEPTHS:
            return (
                f"it takes a latent model of {shape.depth} layers for DeepSeek-V2-Lite, which has no q_rank"
            )
        return None
    if len({(layer.head_dim, layer.kv_rank, *layer.kind[1:]) for layer in layers}) > 1:
        return "all layers need the same head size and experts"
    if shape.family == "gpt2" and (_varies(shape) or not _fills_width(first)):
        return "a gpt2 shape needs equal layers, whose heads fill the width"
    if _varies(shape) and first.experts > 1:
        return "layers of experts need the same d_ff and heads"
    if _varies(shape) and shape.qk_norm and (shape.qkv_bias or not shape.tied):
        return "with qk_norm, per-layer sizes need tied embeddings and no qkv_bias"
    return None


def _varies(shape: Shape) -> bool:
    return len({(layer.d_ff, layer.heads, layer.kv_heads) for layer in shape.layers}) > 1


def _fills_width(layer: Layer) -> bool:
    return layer.heads * layer.head_dim == layer.width


def hyperparameters(shape: Shape, context: int) -> dict[str, Any]:
    """The file's keys, without the architecture's prefix."""

    def per_layer(name: str) -> int | list[int]:
        sizes: list[int] = [getattr(layer, name) for layer in shape.layers]
        return sizes if len(set(sizes)) > 1 else sizes[0]

    arch, first = architecture(shape), shape.layers[0]
    keys: dict[str, Any] = {
        "vocab_size": shape.vocab,
        "context_length": shape.positions or context,
        "embedding_length": shape.d_model,
        "block_count": shape.depth,
        "feed_forward_length": per_layer("d_ff") if shape.layers[-1].experts == 1 else first.d_ff,
        "attention.head_count": per_layer("heads"),
        "attention.head_count_kv": per_layer("kv_heads"),
        "attention.key_length": first.head_dim,
        "attention.value_length": first.head_dim,
        f"attention.layer_norm{'' if shape.family == 'gpt2' else '_rms'}_epsilon": EPSILON,
    }
    if not shape.positions:
        keys |= {"rope.dimension_count": first.attention.rope_dim, "rope.freq_base": shape.rope_base}
    if arch in WINDOWED:  # which need a local layer, though its window may hide nothing
        window = next((layer.window for layer in shape.layers if layer.window), None)
        keys["attention.sliding_window"] = window or context
        keys["attention.sliding_window_pattern"] = [layer.window == window for layer in shape.layers]
    if first.kv_rank:
        keys |= _latent_keys(first)
    return keys | _expert_keys(shape, arch) | _own_keys(arch)


def _latent_keys(layer: Layer) -> dict[str, Any]:
    """It is attention with one KV head, the latent."""
    return {
        "attention.head_count_kv": 1,
        "attention.key_length": layer.attention.cache_values_per_token,
        "attention.value_length": layer.kv_rank,
        "attention.key_length_mla": layer.head_dim + layer.attention.rope_dim,
        "attention.value_length_mla": layer.v_dim,
        "attention.kv_lora_rank": layer.kv_rank,
        "attention.q_lora_rank": layer.q_rank or 0,
    }


def _expert_keys(shape: Shape, arch: str) -> dict[str, Any]:
    layer, keys = shape.layers[-1], dict[str, Any]()
    if layer.experts > 1:
        keys |= {"expert_count": layer.experts, "expert_used_count": layer.active_experts}
    if layer.experts > 1 or arch == "deepseek2":
        keys["expert_feed_forward_length"] = layer.d_ff
    if arch in ("deepseek2", "glm4moe"):
        keys |= {
            "leading_dense_block_count": sum(layer.experts == 1 for layer in shape.layers),
            "expert_shared_count": layer.shared_d_ff // layer.d_ff,
            "expert_weights_norm": True,
            "expert_gating_func": _SIGMOID if shape.model_type in ("deepseek_v3", "glm4_moe") else _SOFTMAX,
        }
    return keys


def _own_keys(arch: str) -> dict[str, Any]:
    if arch in ("granite", "granite_swa"):
        return {"logit_scale": 1.0}
    return {"use_parallel_residual": True} if arch == "gptneox" else {}
