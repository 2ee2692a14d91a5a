"""An export's tokenizer: whether it fits the model, and which of its tokens are special."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenizers import Tokenizer

from nas.data import tokenizer as tokenizing
from nas.data.special_tokens import ROLES, SpecialTokens, declared_tokens
from nas.data.tokenizer import vocab_size
from nas.errors import BadInput
from nas.shape import Shape

# Tried in this order, only if nothing declares an end token.
_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
_ROLES_IN_MODEL_CONFIG = ("bos_token", "eos_token", "pad_token")


@dataclass(frozen=True)
class TokenizerFiles:
    """`config` is tokenizer_config.json, or None if no tokenizer is written. `ids` go into config.json."""

    config: dict[str, Any] | None = None
    ids: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    json: str | None = None
    size: int = 0

    def ids_for(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Those that take the place of a config's.

        Its own stay if they include the tokenizer's, or if that is far too small to be the real model's.
        """
        is_real = 2 * self.size > config["vocab_size"]

        def stays(key: str) -> bool:
            own = config.get(key)
            return own is not None and (not is_real or (isinstance(own, list) and self.ids[key] in own))

        return {key: id for key, id in self.ids.items() if not stays(key)}


def unlikely_token(tokenizer: Tokenizer) -> int:
    """The zero byte's id, or else 0: an end token for runtimes that need one, if the tokenizer has none."""
    byte_level = "ByteLevel" in json.dumps(json.loads(tokenizer.to_str())["pre_tokenizer"])
    return tokenizer.token_to_id("\u0100" if byte_level else "<0x00>") or 0


def tokenizer_files(
    tokenizer_json: str | None, special_tokens: Mapping[str, str | None], shape: Shape, context: int
) -> TokenizerFiles:
    if tokenizer_json is None:
        return TokenizerFiles(notes=(f"No tokenizer is included. Add one of up to {shape.vocab:,} tokens.",))
    try:
        tokenizer = Tokenizer.from_str(tokenizer_json)
    except Exception as error:  # tokenizers raises nothing more specific
        raise BadInput(f"the tokenizer is not a valid tokenizer.json: {error}") from None
    size = vocab_size(tokenizer)
    if size > shape.vocab:
        note = (
            f"The tokenizer is left out: it has {size:,} tokens, and the model has room for only "
            f"{shape.vocab:,}. Add one that fits."
        )
        return TokenizerFiles(notes=(note,))

    tokens, notes = _choose(tokenizer, {**declared_tokens(tokenizer_json, {}), **special_tokens})
    if size < shape.vocab:
        notes.append(
            f"The tokenizer has {size:,} tokens, and the model has room for {shape.vocab:,}. Unless the rest "
            "is padding, replace the tokenizer with the one that the model is meant for, with --tokenizer."
        )
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": shape.positions or context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        # Left out, some tokenizer classes add tokens of their own, beyond the embedding.
        **dict.fromkeys(["eos_token", "pad_token", "unk_token"]),
        **tokens,
    }
    ids = {
        f"{role}_id": tokenizer.token_to_id(tokens[role]) for role in _ROLES_IN_MODEL_CONFIG if role in tokens
    }
    return TokenizerFiles(config, ids, tuple(notes), tokenizer_json, size)


def replacement(name: str, shape: Shape, trained_with: str | None) -> tuple[str, SpecialTokens]:
    """The tokenizer.json and special tokens of a tokenizer that the user names, if it fits the model."""
    choice = tokenizing.Choice.parse(name)
    if choice.kind in ("bpe", "ids"):
        raise BadInput(f"{name} has no vocabulary of its own; name a tokenizer.json, its folder or a model")
    is_bytes = choice.kind == "bytes"
    tokenizer = Tokenizer.from_str(tokenizing.byte_tokenizer_json()) if is_bytes else tokenizing.load(choice)
    if trained_with is not None and Tokenizer.from_str(trained_with).get_vocab() != tokenizer.get_vocab():
        raise BadInput(
            f"the proxy was trained with another vocabulary than {name}'s, so its output would be nonsense; "
            "leave out --weights or --tokenizer"
        )
    if (size := vocab_size(tokenizer)) > shape.vocab:
        raise BadInput(
            f"{name} has {size:,} tokens, and the shape has room for {shape.vocab:,}. A larger embedding "
            f"changes its size and speed, so search with model.vocab = {size}"
        )
    return tokenizer.to_str(), {} if is_bytes else tokenizing.special_tokens(choice)


def _choose(tokenizer: Tokenizer, declared: Mapping[str, str | None]) -> tuple[dict[str, str], list[str]]:
    """The special tokens by role, and notes that say what was chosen and why."""
    named = {role: token for role in ROLES if (token := declared.get(role))}
    tokens = {role: token for role, token in named.items() if tokenizer.token_to_id(token) is not None}
    notes = []
    if tokens:
        listed = (f"{role} {token!r} (id {tokenizer.token_to_id(token)})" for role, token in tokens.items())
        notes.append(f"The special tokens are those that the tokenizer declares: {', '.join(listed)}.")
    notes += [
        f"The declared {role} {token!r:.40} is not in the vocabulary, so it is not set."
        for role, token in named.items()
        if role not in tokens
    ]
    if "eos_token" not in declared and (guess := _usual_end_token(tokenizer)):
        tokens["eos_token"] = guess
        notes.append(
            f"The tokenizer declares no end token, so {guess!r} (id {tokenizer.token_to_id(guess)}) was "
            "guessed from its spelling. If that is wrong, change eos_token in both config files."
        )
    return tokens, notes


def _usual_end_token(tokenizer: Tokenizer) -> str | None:
    """Where some tokens are marked as special, any other is just text."""
    marked = {token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special}
    known = marked or tokenizer.get_vocab()
    return next((token for token in _USUAL_END_TOKENS if token in known), None)
