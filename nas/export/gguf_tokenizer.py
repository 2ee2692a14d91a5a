"""A tokenizer.json as the keys from which llama.cpp builds its own tokenizer."""

import json
import re
from collections.abc import Mapping
from typing import Any

from tokenizers import Regex, Tokenizer, pre_tokenizers

from nas.errors import BadInput
from nas.export.tokenizer import unlikely_token

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_ROLES = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}
_UTF8_BYTES = range(0x80, 0xC0)  # those that continue a character
_SPACE = "\u2581"

# llama.cpp reads no pattern from the file. It knows the ways to split text into words by name.
_ENDINGS = r"'s|'t|'re|'ve|'m|'ll|'d"
_GPT2 = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)|\s+"
_LEAD, _SYMBOLS, _SPACES = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = f"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
SPLITS = {
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    "llama-bpe": [rf"(?i:{_ENDINGS})|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"],
    "qwen2": [rf"(?i:{_ENDINGS})|{_LEAD}\p{{L}}+|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}"],
    "gpt-4o": [rf"{_CASED}(?i:{_ENDINGS})?|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"],
    "tekken": [rf"{_CASED}|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"],
}
_PROBE = "It's I'LL camelCase  12345 x1 (a.b)!\n/\n\n \tcafe\u0301 \u65e5\u672cabc \U0001f642 $3.50   "


def gguf_tokenizer(
    tokenizer_json: str, special: Mapping[str, Any], vocab: int
) -> tuple[dict[str, Any], list[str]]:
    """The file's keys, and notes on them. `special` has the special tokens by their roles."""
    tokenizer = Tokenizer.from_str(tokenizer_json)
    data = json.loads(tokenizer.to_str())  # in the library's current form
    model = data["model"]
    byte_level = '"ByteLevel"' in json.dumps(data["pre_tokenizer"])
    has_bytes = model.get("byte_fallback") and all(
        f"<0x{byte:02X}>" in model["vocab"] for byte in _UTF8_BYTES
    )
    if model["type"] != "BPE" or not (byte_level or has_bytes):
        raise BadInput(
            f"a GGUF export needs a BPE tokenizer with a token for every byte, and this {model['type']} "
            "tokenizer is not one; choose another with --tokenizer"
        )
    # A placeholder takes about the room of a real token with its merge, so the file has its final size.
    tokens, types = [f"<|unused_token_{id:07}|>" for id in range(vocab)], [_UNUSED] * vocab
    for token, id in model["vocab"].items():
        is_byte = not byte_level and re.fullmatch("<0x[0-9A-F]{2}>", token)
        tokens[id], types[id] = token, _BYTE if is_byte else _NORMAL
    for added in data["added_tokens"]:
        tokens[added["id"]], types[added["id"]] = (
            added["content"],
            _CONTROL if added["special"] else _USER_DEFINED,
        )
    if not byte_level and model["unk_token"] in model["vocab"]:
        types[model["vocab"][model["unk_token"]]] = _UNKNOWN

    keys, notes = (
        _byte_level(tokenizer, model) if byte_level else (_sentencepiece(tokenizer, model, tokens), [])
    )
    normal = tokenizer.normalizer.normalize_str(_PROBE) if tokenizer.normalizer else _PROBE
    if normal.replace(_SPACE, " ").strip() != _PROBE.strip():
        notes.append("llama.cpp does not normalise text as this tokenizer does, so do that to prompts first.")
    ids = {name: tokenizer.token_to_id(special[role]) for role, name in _ROLES.items() if special.get(role)}
    if "eos" not in ids:  # llama.cpp would take an ordinary token
        ids["eos"] = unlikely_token(tokenizer)
        notes.append(
            f"llama.cpp needs an end token, and the tokenizer has none, so it is token {ids['eos']}."
        )
    ids.setdefault("bos", ids["eos"])
    encoded = tokenizer.encode("a").ids
    keys |= {f"{name}_token_id": id for name, id in ids.items()}
    keys |= {"add_bos_token": encoded[0] == ids["bos"], "add_eos_token": encoded[-1] == ids["eos"]}
    keys |= {"tokens": tokens, "token_type": types}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}, notes


def _byte_level(tokenizer: Tokenizer, model: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    words = tokenizer.pre_tokenizer.pre_tokenize_str(_PROBE)
    name = next((name for name in SPLITS if splitter(name).pre_tokenize_str(_PROBE) == words), None)
    if name == "llama-bpe" and not model["ignore_merges"]:
        name = "dbrx"  # the same split, with merges applied even to a word that is a token
    notes = []
    if name is None and model["merges"]:
        notes.append(
            "This tokenizer's way of splitting words is not one that the export knows, so llama.cpp will use "
            "GPT-2's and give some texts other tokens. Set tokenizer.ggml.pre if llama.cpp has a name for it."
        )
    # llama.cpp needs at least one merge. Byte-level text never holds this character.
    merges = [" ".join(pair) for pair in model["merges"]] or [f"{_SPACE} {_SPACE}"]
    return {"model": "gpt2", "pre": name or "gpt-2", "merges": merges}, notes


def splitter(name: str) -> Any:
    """The byte-level pre-tokenizer that llama.cpp has under this name."""
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITS[name]]
    return pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )


def _sentencepiece(tokenizer: Tokenizer, model: Mapping[str, Any], tokens: list[str]) -> dict[str, Any]:
    """llama.cpp joins the pair whose token has the highest score, so an earlier merge scores higher."""
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(model["merges"]):
        ranks.setdefault("".join(pair), rank)
    return {
        "model": "llama",
        "scores": [-float(ranks.get(token, len(model["merges"]))) for token in tokens],
        "add_space_prefix": tokenizer.encode("a", add_special_tokens=False).tokens[0].startswith(_SPACE),
    }
