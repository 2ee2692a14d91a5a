"""What the task objectives share that needs no PyTorch."""

from collections.abc import Callable
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from ._options import Options, count, quantity

Rows = NDArray[np.int64]

IGNORED = -100
TEST_ROWS = 512
_ONE_IN = 8


class Items(NamedTuple):
    """Token rows, and the token wanted after each one, or IGNORED."""

    inputs: Rows
    targets: Rows


class Lessons(NamedTuple):
    """How long and how fast a task is learned."""

    steps: int
    batch: int
    lr_scale: float

    @classmethod
    def read(cls, options: Options) -> "Lessons":
        return cls(
            count(options, "steps", 0, 10**7),
            count(options, "batch", 1, 2**16),
            quantity(options, "lr_scale", 1e-4, 100),
        )


def generator(seed: int) -> np.random.Generator:
    return np.random.default_rng(seed % 2**64)


def shuffled(rng: np.random.Generator, rows: int, size: int) -> Rows:
    """A permutation of `range(size)` in each row."""
    return rng.permuted(np.tile(np.arange(size, dtype=np.int64), (rows, 1)), axis=1)


def one_side(draw: Callable[[int], Rows], rows: int, test: bool) -> Rows:
    """`rows` of what `draw` gives. A row's checksum says if it is for tests or training, so none is both."""
    kept: list[Rows] = []
    while len(kept) < rows:
        kept += [row for row in draw(2 * rows) if (crc32(row.astype("<i8").tobytes()) % _ONE_IN == 0) == test]
    return np.stack(kept[:rows])


def held_out_text(text: NDArray[Any], context: int, tokens: int) -> Items:
    """Stretches of `context` tokens from all over `text`, of at most about `tokens` tokens in all."""
    available = (len(text) - 1) // context
    numbers = np.unique(np.linspace(0, available - 1, -(-tokens // context), dtype=int))
    rows = np.asarray(text[np.add.outer(numbers * context, np.arange(context + 1))], np.int64)
    return Items(rows[:, :-1], rows[:, 1:])
