"""Read a Hugging Face `config.json` as transformers would, or refuse it if the count would be wrong."""

from collections.abc import Mapping
from typing import Any

from nas.errors import BadInput
from nas.shape.shape import MAX_LAYERS, Layer, Shape, check_size

CUSTOM_TYPE = "aspect"
CLASSES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    CUSTOM_TYPE: "AspectForCausalLM",
}

# What transformers takes for a key that is left out.
_LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "tie_word_embeddings": False,
    "rope_theta": 1e4,
}
_MISTRAL = _LLAMA | {"intermediate_size": 14336, "num_key_value_heads": 8}
_QWEN = _LLAMA | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_DEFAULTS: dict[str, Mapping[str, Any]] = {
    "gpt2": {
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "tie_word_embeddings": True,
    },
    "llama": _LLAMA,
    "mistral": _MISTRAL | {"sliding_window": 4096},
    "mixtral": _MISTRAL | {"rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "qwen3_moe": _QWEN
    | {
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "moe_intermediate_size": 768,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "decoder_sparse_step": 1,
    },
    CUSTOM_TYPE: {},
}
_NULL_HAS_MEANING = ("num_key_value_heads", "sliding_window")
_GPT2_SPELLINGS = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
_SPELLINGS = {"num_experts": "num_local_experts"}

# Switches for weights that a shape cannot hold, and the model types that obey each.
_UNCOUNTABLE = {
    "attention_bias": ("llama", "qwen3", "qwen3_moe"),
    "mlp_bias": ("llama",),
    "add_cross_attention": ("gpt2",),
    "pruned_heads": ("gpt2",),
    "per_layer_config": tuple(CLASSES),
}
_ACTIVATIONS_WITH_WEIGHTS = ("prelu", "xielu")


def is_hf_config(data: object) -> bool:
    """Whether JSON data is meant as a Hugging Face config rather than as a shape."""
    marks = ("model_type", "architectures", "hidden_size", "n_embd")
    return isinstance(data, Mapping) and any(key in data for key in marks)


def from_hf_config(data: Mapping[str, Any]) -> Shape:
    """The shape of a config. Settings that change no count, such as dropout or RoPE scaling, are dropped."""
    kind = _model_type(data)
    spellings = _GPT2_SPELLINGS if kind == "gpt2" else _SPELLINGS
    given = {key: value for key, value in data.items() if value is not None or key in _NULL_HAS_MEANING}
    config = {**_DEFAULTS[kind], **given} | {
        new: given[old] for old, new in spellings.items() if old in given
    }
    _refuse_uncountable(kind, config)
    if kind == CUSTOM_TYPE:
        return _custom(config)
    return _gpt2(config) if kind == "gpt2" else _llama_like(kind, config)


def _model_type(data: Mapping[str, Any]) -> str:
    classes = data.get("architectures") or []
    classes = [str(name) for name in classes] if isinstance(classes, list) else [str(classes)]
    # The first Llama conversions spelled it LLaMAForCausalLM.
    types = {name.lower(): kind for kind, name in CLASSES.items()}
    kind = data.get("model_type") or (types.get(classes[0].lower(), classes[0]) if classes else None)
    if kind is None:
        raise BadInput(f"the config has no model_type; add one of {', '.join(CLASSES)}")
    if not isinstance(kind, str) or kind not in CLASSES:
        raise BadInput(
            f"cannot count the {kind!r} architecture exactly; the known ones are {', '.join(CLASSES)}"
        )
    if others := [name for name in classes if name.lower() not in types]:
        raise BadInput(
            f"cannot count {others[0]} exactly; to count the plain {kind} language model of these sizes, "
            'remove "architectures"'
        )
    return kind


def _refuse_uncountable(kind: str, config: Mapping[str, Any]) -> None:
    found = [key for key, kinds in _UNCOUNTABLE.items() if kind in kinds and config.get(key)]
    found += [
        key for key in ("hidden_act", "activation_function") if config.get(key) in _ACTIVATIONS_WITH_WEIGHTS
    ]
    if kind != CUSTOM_TYPE and "AutoModelForCausalLM" in str(config.get("auto_map")):
        found.append("auto_map")
    if found:
        raise BadInput(
            f"cannot count {kind} exactly with {found[0]} = {config[found[0]]!r}; "
            "remove that key to count the plain model of these sizes"
        )


def _size(config: Mapping[str, Any], key: str, least: int = 1) -> int:
    check_size(key, config.get(key), least)
    size: int = config[key]
    return size


def _optional_size(config: Mapping[str, Any], key: str) -> int | None:
    return None if config.get(key) is None else _size(config, key)


def _depth(config: Mapping[str, Any], key: str) -> int:
    if (depth := _size(config, key)) > MAX_LAYERS:
        raise BadInput(f"{key} is {depth:,}, and a shape has at most {MAX_LAYERS:,} layers")
    return depth


def _flag(config: Mapping[str, Any], key: str) -> bool:
    if not isinstance(value := config[key], bool):
        raise BadInput(f"{key} must be true or false, not {value!r}")
    return value


def _gpt2(config: Mapping[str, Any]) -> Shape:
    width = _size(config, "n_embd")
    layer = Layer(width, _optional_size(config, "n_inner") or 4 * width, _size(config, "n_head"))
    return Shape(
        family="gpt2",
        vocab=_size(config, "vocab_size"),
        d_model=width,
        tied=_flag(config, "tie_word_embeddings"),
        layers=(layer,) * _depth(config, "n_layer"),
        positions=_size(config, "n_positions"),
    )


def _llama_like(kind: str, config: Mapping[str, Any]) -> Shape:
    width = _size(config, "hidden_size")
    layers = [
        Layer(
            width=width,
            heads=_size(config, "num_attention_heads"),
            kv_heads=_optional_size(config, "num_key_value_heads"),
            head_dim=_optional_size(config, "head_dim"),
            window=window,
            **_feed_forward(kind, config, index),
        )
        for index, window in enumerate(_windows(kind, config, _depth(config, "num_hidden_layers")))
    ]
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    return Shape(
        vocab=_size(config, "vocab_size"),
        d_model=width,
        tied=_flag(config, "tie_word_embeddings"),
        layers=tuple(layers),
        rope_base=(rope.get("rope_theta") if isinstance(rope, Mapping) else None) or config["rope_theta"],
        qkv_bias=kind == "qwen2",
        qk_norm=kind in ("qwen3", "qwen3_moe"),
    )


def _feed_forward(kind: str, config: Mapping[str, Any], index: int) -> dict[str, int]:
    routed = kind == "mixtral"
    if kind == "qwen3_moe" and _size(config, "num_local_experts", least=0):
        if not isinstance(dense := config.get("mlp_only_layers", []), list):
            raise BadInput(f"mlp_only_layers must be a list of layer numbers, not {dense!r}")
        routed = index not in dense and (index + 1) % _size(config, "decoder_sparse_step") == 0
    if not routed:
        return {"d_ff": _size(config, "intermediate_size")}
    return {
        "d_ff": _size(config, "intermediate_size" if kind == "mixtral" else "moe_intermediate_size"),
        # A lone expert would have a router in transformers, and has none in a shape.
        "experts": _size(config, "num_local_experts", least=2),
        "active_experts": _size(config, "num_experts_per_tok"),
    }


def _windows(kind: str, config: Mapping[str, Any], depth: int) -> list[int | None]:
    if kind == "llama" or (kind.startswith("qwen") and not _flag(config, "use_sliding_window")):
        return [None] * depth
    window = _optional_size(config, "sliding_window")
    if kind in ("mistral", "qwen2", "qwen3") and "layer_types" in config:
        windows = {"full_attention": None, "sliding_attention": window}
        names = config["layer_types"]
        if not isinstance(names, list) or len(names) != depth or any(str(n) not in windows for n in names):
            raise BadInput(f"layer_types must list {' or '.join(windows)} for each of the {depth} layers")
        return [windows[name] for name in names]
    first = _size(config, "max_window_layers", least=0) if kind in ("qwen2", "qwen3") else 0
    return [window if index >= first else None for index in range(depth)]


def _custom(config: Mapping[str, Any]) -> Shape:
    own = ("family", "layers", "positions", "rope_base", "qkv_bias", "qk_norm", "resize")
    shared = {"vocab": "vocab_size", "d_model": "hidden_size", "tied": "tie_word_embeddings"}
    keys = {name: name for name in own} | shared
    return Shape.from_dict({name: config.get(key) for name, key in keys.items()})
