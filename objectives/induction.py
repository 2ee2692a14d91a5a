"""A row is a text of distinct symbols, then the same symbols shuffled as cues.

    text c a d b    cues   d c a
                    wanted b a d

The answers never enter the row, and the cues' order is random, so neither position nor elimination helps.
"""

from functools import partial

import numpy as np
from pydantic import ValidationInfo, field_validator

import nas

from ._options import Count, count_field
from ._tasks import IGNORED, TEST_ROWS, Batch, TrainingOptions, draw_split, generator, shuffled


def items(rng: np.random.Generator, rows: int, *, symbols: int, length: int, test: bool) -> Batch:
    text = draw_split(lambda count: shuffled(rng, count, symbols)[:, :length], rows, test)
    places = shuffled(rng, rows, length - 1)
    cues, answers = np.take_along_axis(text, places, 1), np.take_along_axis(text, places + 1, 1)
    return Batch(np.hstack([text, cues]), np.hstack([np.full_like(text, IGNORED), answers]))


class _Options(TrainingOptions):
    symbols: Count = count_field(8, 4096)
    length: Count

    @field_validator("length")
    @classmethod
    def _fits_the_symbols(cls, length: int, info: ValidationInfo) -> int:
        symbols = info.data.get("symbols", 4096)  # absent if it was refused
        if not 4 <= length <= symbols:
            raise nas.BadInput(f"give a whole number from 4 to {symbols:,}, not {length}")
        return length


@nas.objective(
    goal="max",
    expensive=True,
    noisy=True,
    pooled=False,
    serving=False,
    source="proxy",
    options={"symbols": 32, "length": 16, "steps": 300, "batch": 32, "lr_scale": 1.0},
    metrics={"loss": ("nats", "min")},
    check=_Options.check,
)
def induction(candidate: nas.Candidate) -> nas.Measurement:
    """Accuracy at copying the symbol that followed a cue earlier in the context. It takes two layers."""
    from ._task_training import train_from_scratch

    options = _Options.read(candidate.options)
    symbols = options.symbols
    draw = partial(items, symbols=symbols, length=options.length)
    test = draw(generator(0), TEST_ROWS, test=True)
    scores = train_from_scratch(candidate, options, symbols, symbols, partial(draw, test=False), test)
    return nas.Measurement(scores.accuracy, metrics={"loss": scores.loss}, details={"chance": 1 / symbols})
