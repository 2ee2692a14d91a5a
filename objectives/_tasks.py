"""Batches, options and random rows for the task objectives. This needs no PyTorch."""

from collections.abc import Callable
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from ._options import Count, Number, Options, count_field, quantity_field

Rows = NDArray[np.int64]

IGNORED = -100
TEST_ROWS = 512
_TEST_ONE_IN = 8


class Batch(NamedTuple):
    """Rows of tokens, and the target at each position, or IGNORED."""

    inputs: Rows
    targets: Rows


class TrainingOptions(Options):
    """How long and how fast a task is trained."""

    steps: Count = count_field(0, 10**7)
    batch: Count = count_field(1, 2**16)
    lr_scale: Number = quantity_field(1e-4, 100)


def generator(seed: int) -> np.random.Generator:
    return np.random.default_rng(seed % 2**64)


def shuffled(rng: np.random.Generator, rows: int, size: int) -> Rows:
    """A permutation of `range(size)` in each row."""
    return rng.permuted(np.tile(np.arange(size, dtype=np.int64), (rows, 1)), axis=1)


def draw_split(draw: Callable[[int], Rows], rows: int, test: bool) -> Rows:
    """Draw `rows` test or training rows. A row's checksum decides which it is, so that none is both."""
    kept: list[Rows] = []
    while len(kept) < rows:
        kept += [
            row for row in draw(2 * rows) if (crc32(row.astype("<i8").tobytes()) % _TEST_ONE_IN == 0) == test
        ]
    return np.stack(kept[:rows])


def held_out_text(text: NDArray[Any], context: int, tokens: int) -> Batch:
    """Windows of `context` tokens, spread evenly over `text`, with at most about `tokens` tokens in all."""
    available = (len(text) - 1) // context
    numbers = np.unique(np.linspace(0, available - 1, -(-tokens // context), dtype=int))
    rows = np.asarray(text[np.add.outer(numbers * context, np.arange(context + 1))], np.int64)
    return Batch(rows[:, :-1], rows[:, 1:])
