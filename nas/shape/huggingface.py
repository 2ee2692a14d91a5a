"""Shapes from and to a Hugging Face `config.json`. A config is refused if its count would be wrong."""

import reprlib
from collections.abc import Mapping
from typing import Any

from nas.arguments import checked, plain
from nas.errors import BadInput
from nas.shape.families import FAMILIES, STOCK_FAMILIES
from nas.shape.families.base import Config, ImportedFamily
from nas.shape.layer import check_size
from nas.shape.shape import Shape

INIT_STD = 0.02
_NULL_HAS_MEANING = ("num_key_value_heads", "sliding_window")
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


def is_hf_config(data: Mapping[str, Any]) -> bool:
    """Whether a JSON object is meant as a Hugging Face config rather than as a shape."""
    return any(key in data for key in ("model_type", "architectures", "hidden_size", "n_embd"))


@checked
def from_hf_config(data: Mapping[str, Any]) -> Shape:
    """The shape of a config. Settings that change no count, such as dropout or RoPE scaling, are dropped."""
    data = {key: plain(value) for key, value in data.items()}
    family = _family_of(data)
    given = {key: value for key, value in data.items() if value is not None or key in _NULL_HAS_MEANING}
    config = Config({**family.defaults, **given}, family.aliases)
    _refuse_uncountable(family, config)
    return Shape.from_dict(family.read(config))


@checked
def hf_config(shape: Shape, context: int = 1024) -> dict[str, Any]:
    """A stock config if `shape.stock`, and otherwise one for the modelling file that an export includes.

    `context` is the longest sequence that the config declares; a gpt2 shape declares its own `positions`.
    """
    check_size("context", context)
    family = next((family for family in FAMILIES.values() if family.holds(shape)), None)
    if family is None:
        raise BadInput("cannot export this shape: no transformers model implements the parts of its layers")
    return {
        "model_type": family.model_type,
        "architectures": [family.class_name],
        "vocab_size": shape.vocab,
        "tie_word_embeddings": shape.tied,
        "initializer_range": INIT_STD,
        # If left out, these default to the ids of another model's tokenizer.
        "bos_token_id": None,
        "eos_token_id": None,
    } | family.write(shape, context)


def _family_of(data: Mapping[str, Any]) -> ImportedFamily:
    classes = data.get("architectures") or []
    classes = [str(name) for name in classes] if isinstance(classes, list) else [str(classes)]
    # Case is ignored because the first Llama conversions spelled it LLaMAForCausalLM.
    types = {family.class_name.lower(): kind for kind, family in FAMILIES.items()}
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
    found += [
        key for key in ("hidden_act", "activation_function") if config.get(key) in _ACTIVATIONS_WITH_WEIGHTS
    ]
    if family in STOCK_FAMILIES and "AutoModelForCausalLM" in str(config.get("auto_map")):
        found.append("auto_map")
    if found:
        raise BadInput(
            f"cannot count {family.model_type} exactly with {found[0]} = {reprlib.repr(config[found[0]])}; "
            "remove that key to count the plain model of these sizes"
        )
