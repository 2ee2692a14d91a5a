"""A tokenised corpus on disk."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from nas.errors import NasError

Tokens = npt.NDArray[np.unsignedinteger[Any]]

TRAIN, VALIDATION, TOKENIZER = "train.bin", "validation.bin", "tokenizer.json"


def token_dtype(vocab: int) -> np.dtype[Any]:
    """The narrowest type that holds every id, in one byte order everywhere."""
    return np.dtype(np.min_scalar_type(vocab - 1)).newbyteorder("<")


@dataclass(frozen=True)
class Corpus:
    """A handle on training and validation tokens, small enough to send to every worker."""

    folder: Path
    fingerprint: str
    vocab: int
    train_tokens: int
    validation_tokens: int
    bytes_per_token: float | None
    notes: tuple[str, ...] = ()

    @property
    def train(self) -> Tokens:
        """The training ids, mapped from disk."""
        return self._map(TRAIN, self.train_tokens)

    @property
    def validation(self) -> Tokens:
        """The held-out ids, mapped from disk."""
        return self._map(VALIDATION, self.validation_tokens)

    def tokenizer_json(self) -> str | None:
        """The tokenizer in the `tokenizers` library's format; None for ids that came without one."""
        file = self.folder / TOKENIZER
        return file.read_text(encoding="utf-8") if file.exists() else None

    def _map(self, name: str, tokens: int) -> Tokens:
        try:
            return np.memmap(self.folder / name, token_dtype(self.vocab), mode="r", shape=(tokens,))
        except (OSError, ValueError) as error:
            raise NasError(
                f"cannot read the tokens in {self.folder} ({error}); run again to rebuild them"
            ) from None
