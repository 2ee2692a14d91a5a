"""Where a file's weights come from: a model, or a small random sample that is repeated."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from nas.shape.huggingface import INIT_STD

Floats = NDArray[np.float32]
# Gives a tensor by its name in a Decoder. Each is asked for once, or several times in a row.
Weights = Callable[[str], Floats]

# A prime, so that a matrix's rows differ, and a router spreads tokens over its experts.
_SAMPLE_ROWS = 1021
_SAMPLE_COLUMNS = 256


def random_sample() -> Floats:
    """Quantising this once and repeating the blocks is far faster than quantising a whole random model."""
    size = (_SAMPLE_ROWS, _SAMPLE_COLUMNS)
    return np.random.default_rng(0).normal(0, INIT_STD, size).astype(np.float32)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
