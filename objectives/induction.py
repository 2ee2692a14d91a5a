"""A row is a text of distinct symbols, then the same symbols shuffled as cues.

    text c a d b    cues   d c a
                    wanted b a d

The answers never enter the row, and the cues' order is random, so neither position nor elimination helps.
"""

from functools import partial

import numpy as np

import nas

from ._options import Options, count
from ._tasks import IGNORED, TEST_ROWS, Items, Lessons, generator, one_side, shuffled


def items(rng: np.random.Generator, rows: int, *, symbols: int, length: int, test: bool) -> Items:
    text = one_side(lambda many: shuffled(rng, many, symbols)[:, :length], rows, test)
    places = shuffled(rng, rows, length - 1)
    cues, answers = np.take_along_axis(text, places, 1), np.take_along_axis(text, places + 1, 1)
    return Items(np.hstack([text, cues]), np.hstack([np.full_like(text, IGNORED), answers]))


def _sizes(options: Options) -> tuple[int, int]:
    symbols = count(options, "symbols", 8, 4096)
    return symbols, count(options, "length", 4, symbols)


def _check(options: Options) -> None:
    Lessons.read(options)
    _sizes(options)


@nas.objective(
    goal="max",
    expensive=True,
    noisy=True,
    pooled=False,
    serving=False,
    source="proxy",
    options={"symbols": 32, "length": 16, "steps": 300, "batch": 32, "lr_scale": 1.0},
    metrics={"loss": ("nats", "min")},
    check=_check,
)
def induction(candidate: nas.Candidate) -> nas.Measurement:
    """Accuracy at copying the symbol that followed a cue earlier in the context. It takes two layers."""
    from ._learning import learn

    symbols, length = _sizes(candidate.options)
    draw = partial(items, symbols=symbols, length=length)
    marks = learn(
        candidate, symbols, symbols, partial(draw, test=False), draw(generator(0), TEST_ROWS, test=True)
    )
    return nas.Measurement(marks.accuracy, metrics={"loss": marks.loss}, details={"chance": 1 / symbols})
