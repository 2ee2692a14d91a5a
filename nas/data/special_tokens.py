"""The special tokens that a tokenizer declares, in its tokenizer.json and in the files beside it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from nas.errors import BadInput
from nas.text import read_json

# By role, as transformers names it. None means that the tokenizer declares that it has no such token.
SpecialTokens = dict[str, str | None]

ROLES = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")
MODEL_CONFIG, TOKENIZER_CONFIG, TOKEN_MAP = "config.json", "tokenizer_config.json", "special_tokens_map.json"
DECLARING_FILES = (MODEL_CONFIG, TOKENIZER_CONFIG, TOKEN_MAP)


def declared_tokens(tokenizer_json: str, files: Mapping[str, Path]) -> SpecialTokens:
    """What a valid tokenizer.json and those of the `DECLARING_FILES` that exist declare."""
    tokenizer = json.loads(tokenizer_json)
    declared = _in_tokenizer(tokenizer)
    with suppress(BadInput):  # a file of so common a name may be no model's config
        declared |= _in_model_config(_read(files.get(MODEL_CONFIG)), tokenizer)
    config, token_map = _read(files.get(TOKENIZER_CONFIG)), _read(files.get(TOKEN_MAP))
    named = _named(config, files.get(TOKENIZER_CONFIG))
    older = _named(token_map, files.get(TOKEN_MAP))
    # In transformers, the map overrides only a config that is too old to list its added tokens.
    named = older | named if "added_tokens_decoder" in config else named | older
    return declared | {role: token or declared.get(role) for role, token in named.items()}


def _read(path: Path | None) -> Mapping[str, Any]:
    data = {} if path is None else read_json(path)
    if not isinstance(data, dict):
        raise BadInput(f"{path} should hold a JSON object; mend it, or move it away from the tokenizer")
    return data


def _named(config: Mapping[str, Any], path: Path | None) -> SpecialTokens:
    tokens: SpecialTokens = {}
    for role in ROLES:
        if role in config:
            token = config[role].get("content") if isinstance(config[role], dict) else config[role]
            if not isinstance(token, str | None):
                raise BadInput(f"{path}: {role} should be the token's text, not {token!r:.40}")
            tokens[role] = token or None
    return tokens


def _in_model_config(config: Mapping[str, Any], tokenizer: Mapping[str, Any]) -> SpecialTokens:
    """The config may be another model's, so an id counts only if it is a special token's."""
    special = {
        token["id"]: token["content"] for token in tokenizer.get("added_tokens", ()) if token["special"]
    }
    tokens: SpecialTokens = {}
    for role in ROLES:
        given = config.get(f"{role}_id")
        first = given[0] if isinstance(given, list) and given else given
        if type(first) is int and first in special:
            tokens[role] = special[first]
    return tokens


def _in_tokenizer(tokenizer: Mapping[str, Any]) -> SpecialTokens:
    before, after = _around_text(tokenizer.get("post_processor") or {})
    model = tokenizer["model"]
    unknown_id = model.get("unk_id")  # a unigram model gives an id, and the others the text
    tokens = {
        "bos_token": before[0] if before else None,
        "eos_token": after[0] if after else None,
        "pad_token": (tokenizer.get("padding") or {}).get("pad_token"),
        "unk_token": model.get("unk_token") if unknown_id is None else model["vocab"][unknown_id][0],
    }
    return {role: token for role, token in tokens.items() if token}


def _around_text(processor: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """The tokens that a post-processor puts before a single text, and after it."""
    if "cls" in processor:  # BERT's and RoBERTa's
        return [processor["cls"][0]], [processor["sep"][0]]
    before: list[str] = []
    after: list[str] = []
    for inner in processor.get("processors", ()):
        first, last = _around_text(inner)
        before, after = first + before, after + last
    side = before
    for piece in processor.get("single", ()):
        if "Sequence" in piece:
            side = after
        else:
            name = piece["SpecialToken"]["id"]
            side.extend(processor["special_tokens"].get(name, {"tokens": [name]})["tokens"])
    return before, after
