"""The tokenizer's files, and whether they suit the model."""

from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer

from nas.errors import BadInput
from nas.shape import Shape

_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")


@dataclass(frozen=True)
class TokenizerPlan:
    """`config` is tokenizer_config.json, or None if no tokenizer is to be written."""

    config: dict[str, Any] | None = None
    eos_id: int | None = None
    notes: tuple[str, ...] = ()


def plan_tokenizer(tokenizer_json: str | None, shape: Shape, context: int) -> TokenizerPlan:
    if tokenizer_json is None:
        return TokenizerPlan(notes=(f"No tokenizer is included. Add one of up to {shape.vocab:,} tokens.",))
    try:
        tokenizer = Tokenizer.from_str(tokenizer_json)
    except Exception as error:  # tokenizers raises nothing more specific
        raise BadInput(f"the tokenizer is not a valid tokenizer.json: {error}") from None
    size = max(tokenizer.get_vocab().values(), default=0) + 1
    if size > shape.vocab:
        note = (
            f"The tokenizer is left out: it has {size:,} tokens, and the model has room for only "
            f"{shape.vocab:,}. Add one that fits."
        )
        return TokenizerPlan(notes=(note,))

    notes = []
    if size < shape.vocab:
        notes.append(
            f"The tokenizer has {size:,} tokens, and the model has room for {shape.vocab:,}. Unless the rest "
            "is padding, replace the tokenizer with the one that the model is meant for before you train."
        )
    if shape.stock_type == "qwen2":
        notes.append(
            "For a qwen2 model, AutoTokenizer applies Qwen's own normalisation and splitting to any "
            "vocabulary. PreTrainedTokenizerFast.from_pretrained loads the tokenizer unchanged."
        )
    eos = next((token for token in _END_TOKENS if tokenizer.token_to_id(token) is not None), None)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": shape.positions or context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "eos_token": eos,
        # Left out, some tokenizer classes add tokens of their own, beyond the embedding.
        "pad_token": None,
        "unk_token": None,
    }
    return TokenizerPlan(config, None if eos is None else tokenizer.token_to_id(eos), tuple(notes))
