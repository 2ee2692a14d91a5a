"""Shapes from and to a Hugging Face `config.json`. A config is refused if its count would be wrong."""

import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from nas.arguments import checked, plain
from nas.errors import BadInput
from nas.shape.families import CUSTOM, FAMILIES, UNTYPED_FAMILIES
from nas.shape.families.base import Config, ImportedFamily
from nas.shape.layer import check_size
from nas.shape.shape import Shape

INIT_STD = 0.02
_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
_NULL_HAS_MEANING = (
    "num_key_value_heads",
    "sliding_window",
    "q_lora_rank",
    "n_shared_experts",
)
_ACTIVATION_KEYS = ("hidden_act", "hidden_activation", "activation_function", "mlp_hidden_act")
_ACTIVATIONS_WITH_WEIGHTS = ("prelu", "xielu")
# In any family, these change single layers, share a cache among layers, or size it by another config.
_UNCOUNTABLE = (
    "per_layer_config",
    "kv_sharing_modes",
    "num_kv_shared_layers",
    "text_config",
    "decoder",
    "generator",
    "is_encoder_decoder",
)
# The text models of multimodal types whose `text_config` need not name them.
_TEXT_TYPES = {
    "gemma3": "gemma3_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
# A multimodal config states these for its text model.
_OUTER_KEYS = ("tie_word_embeddings", "dtype", "torch_dtype", *_TOKEN_KEYS)
# These describe one checkpoint's files, or its layers, so they are not carried over to another.
_NOT_CARRIED = (
    "_name_or_path",
    "transformers_version",
    "transformers.js_config",
    "auto_map",
    "quantization_config",
    "layer_types",
    "sliding_window",
    "attention_chunk_size",
)


def is_hf_config(data: Mapping[str, Any]) -> bool:
    """Whether a JSON object is meant as a Hugging Face config rather than as a shape."""
    if "layers" in data and data.keys() & {"d_model", "vocab"}:  # a shape may have a `model_type` too
        return False
    return any(key in data for key in ("model_type", "architectures", "hidden_size", "n_embd"))


def text_config(data: Mapping[str, Any]) -> dict[str, Any]:
    """The config of a multimodal model's text model, or of any other model itself."""
    data = {key: plain(value) for key, value in data.items()}
    kind, inner = str(data.get("model_type")), data.get("text_config")
    if kind in FAMILIES or not isinstance(inner, Mapping) or data.get("is_encoder_decoder"):
        return data
    outer = {key: data[key] for key in _OUTER_KEYS if data.get(key) is not None}
    return {**inner, **outer, "model_type": inner.get("model_type") or _TEXT_TYPES.get(kind, kind)}


def left_out(data: Mapping[str, Any]) -> Iterator[str]:
    """Notes on the weights of a config's model that its shape does not count."""
    if (text := text_config(data)).get("model_type") != data.get("model_type"):
        yield f"The config is multimodal ({data.get('model_type')}), and only its text model is counted."
    if text.get("num_nextn_predict_layers") or text.get("mtp_num_hidden_layers"):
        yield "Its layers for multi-token prediction are not counted, as transformers does not build them."


@checked
def from_hf_config(data: Mapping[str, Any]) -> Shape:
    """The shape of a config, or of a multimodal one's text model, without settings such as RoPE scaling."""
    data = text_config(data)
    family = _family_of(data)
    config = _with_defaults(family, data)
    _refuse_uncountable(family, config)
    if family is CUSTOM or family in UNTYPED_FAMILIES:
        return Shape.from_dict(family.read(config))
    shape = Shape.from_dict(family.read(config) | {"model_type": family.model_type})
    if reason := family.objection(shape):
        raise BadInput(f"cannot count this {family.model_type} config exactly: {reason}")
    family.refitted(config, shape)  # a bad setting is refused now, and not by the export after a search
    untyped = replace(shape, model_type=None) if shape.family == "llama" else shape
    return untyped if untyped.stock_type == family.model_type else shape


@checked
def hf_config(shape: Shape, context: int = 1024, like: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A stock config if `shape.stock`, and otherwise one for the modelling file that an export includes.

    `context` is the longest sequence that the config declares; a gpt2 shape declares its own `positions`.
    `like` is a config whose class and settings are kept, if that class can hold the shape.
    """
    check_size("context", context)
    like = text_config(like) if like else {}
    family = _export_family(shape, like)
    sizes = {
        "model_type": family.model_type,
        "architectures": [family.class_name],
        "vocab_size": shape.vocab,
        "tie_word_embeddings": shape.tied,
    } | family.write(shape)
    # If left out, the ids default to those of another model's tokenizer.
    tokens = dict.fromkeys(_TOKEN_KEYS if family.model_type == shape.model_type else _TOKEN_KEYS[:2])
    if not like:
        return sizes | {"initializer_range": INIT_STD} | tokens | family.settings(shape, context)
    old = from_hf_config(like)
    if old.vocab == shape.vocab:
        tokens = {key: like[key] for key in _TOKEN_KEYS if key in like}
    else:
        tokens = dict.fromkeys(_TOKEN_KEYS)
    if family is CUSTOM or family is not _family_of(like):
        return hf_config(shape, context) | tokens
    dropped = {*sizes, *_NOT_CARRIED, *family.aliases, *family.superseded}
    config = sizes | {key: value for key, value in like.items() if key not in dropped} | tokens
    longest = _with_defaults(family, config).get("max_position_embeddings")
    if not shape.positions and not (isinstance(longest, int) and longest >= context):
        config["max_position_embeddings"] = context
    if shape.rope_base != old.rope_base:
        config = _with_rope_base(config, shape.rope_base) | {family.rope_key: shape.rope_base}
    return config | family.refitted(_with_defaults(family, config), shape)


def _export_family(shape: Shape, like: Mapping[str, Any]) -> ImportedFamily:
    """The class of `like` if it computes the same as the shape's own, and otherwise that one."""
    own = FAMILIES[shape.stock_type] if shape.stock_type else CUSTOM
    if not own.holds(shape):
        reason = shape.class_objection or "no transformers model implements the parts of its layers"
        raise BadInput(f"cannot export this shape: {reason}")
    wanted = _family_of(like) if like else own
    return wanted if wanted in UNTYPED_FAMILIES and shape.model_type is None and wanted.holds(shape) else own


def _with_rope_base(config: Mapping[str, Any], base: float) -> dict[str, Any]:
    """Wherever it is stated, but for Gemma 3's local layers."""
    changed = dict(config)
    for key in config.keys() & {"rope_scaling", "rope_parameters", "full_attention"}:
        if isinstance(config[key], Mapping):
            changed[key] = _with_rope_base(config[key], base)
    return changed | ({"rope_theta": base} if "rope_theta" in config else {})


def _with_defaults(family: ImportedFamily, data: Mapping[str, Any]) -> Config:
    given = {key: value for key, value in data.items() if value is not None or key in _NULL_HAS_MEANING}
    return Config({**family.defaults, **given}, family.aliases)


def _classes(data: Mapping[str, Any]) -> list[str]:
    classes = data.get("architectures") or []
    return [str(name) for name in classes] if isinstance(classes, list) else [str(classes)]


def _family_of(data: Mapping[str, Any]) -> ImportedFamily:
    # Case is ignored because the first Llama conversions spelled it LLaMAForCausalLM.
    classes, types = _classes(data), {family.class_name.lower(): kind for kind, family in FAMILIES.items()}
    kind = data.get("model_type") or (types.get(classes[0].lower(), classes[0]) if classes else None)
    known = ", ".join(FAMILIES)
    if kind is None:
        raise BadInput(f"the config has no model_type; add one of {known}")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise BadInput(f"cannot count the {kind!r} architecture exactly; the known ones are {known}")
    if others := [name for name in classes if name.lower() not in types]:
        raise BadInput(
            f"cannot count {others[0]} exactly; to count the plain {kind} language model of these sizes, "
            'remove "architectures"'
        )
    return FAMILIES[kind]


def _refuse_uncountable(family: ImportedFamily, config: Config) -> None:
    found = [key for key in (*family.uncountable, *_UNCOUNTABLE) if config.get(key)]
    found += [key for key in family.required if not config.get(key, True)]
    found += [key for key in _ACTIVATION_KEYS if config.get(key) in _ACTIVATIONS_WITH_WEIGHTS]
    code = str(config.get("auto_map"))
    # Models that came out before transformers had their class name their own copy of it.
    own_copy = family is CUSTOM or (family not in UNTYPED_FAMILIES and f".{family.class_name}'" in code)
    if "AutoModelForCausalLM" in code and not own_copy:
        found.append("auto_map")
    if found:
        raise BadInput(
            f"cannot count {family.model_type} exactly with {found[0]} = {reprlib.repr(config[found[0]])}; "
            "remove that key to count the plain model of these sizes"
        )
