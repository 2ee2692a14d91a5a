"""A row is a table that links all symbols in one random cycle, then a chain to follow from each symbol.

    table a C  d A  c B  b D    chain  a _ _    with a scratchpad  a c b
                                wanted c b d                       c b d

Both forms have the same length and targets. They differ only in whether the model reads its own steps.
"""

from functools import partial
from itertools import takewhile

import numpy as np
from pydantic import Field, StrictBool, ValidationInfo, field_validator

import nas

from ._options import Count, count_field
from ._tasks import IGNORED, TEST_ROWS, Batch, Rows, TrainingOptions, draw_split, generator, shuffled

MASTERED = 0.9


class Chains(TrainingOptions):
    """The task's options, and the rows that they give."""

    symbols: Count = count_field(6, 64)
    hops: Count = count_field(1, 32)
    scratchpad: StrictBool = Field(description="true or false")

    @field_validator("hops")
    @classmethod
    def _has_no_shortcut(cls, hops: int, info: ValidationInfo) -> int:
        symbols = info.data.get("symbols", 64)  # absent if it was refused
        if 2 * hops > symbols:
            raise nas.BadInput(
                f"among {symbols} symbols, a chain of {hops} is shorter followed backwards; "
                f"set symbols to {2 * hops} or more"
            )
        return hops

    @property
    def vocab(self) -> int:
        """The symbols, their capitals, and a blank for each hop after the first."""
        return 2 * self.symbols + self.hops - 1

    def items(self, rng: np.random.Generator, rows: int, test: bool) -> Batch:
        links = draw_split(partial(self._cycles, rng), rows, test)
        keys = shuffled(rng, rows, self.symbols)
        table = np.stack([keys, np.take_along_axis(links, keys, 1) + self.symbols], 2).reshape(rows, -1)
        path = [shuffled(rng, rows, self.symbols)]
        for _ in range(self.hops):
            path.append(np.take_along_axis(links, path[-1], 1))
        shown, wanted = np.stack(path[:-1], 2), np.stack(path[1:], 2)
        if not self.scratchpad:
            shown[:, :, 1:] = np.arange(2 * self.symbols, self.vocab)
        return Batch(
            np.hstack([table, shown.reshape(rows, -1)]),
            np.hstack([np.full_like(table, IGNORED), wanted.reshape(rows, -1)]),
        )

    def _cycles(self, rng: np.random.Generator, rows: int) -> Rows:
        """In each row, the symbol that each symbol leads to."""
        order = shuffled(rng, rows, self.symbols)
        return np.take_along_axis(np.roll(order, -1, 1), order.argsort(1), 1)


@nas.objective(
    goal="max",
    version=2,
    expensive=True,
    noisy=True,
    pooled=False,
    serving=False,
    source="proxy",
    options={"hops": 3, "symbols": 8, "scratchpad": False, "steps": 1000, "batch": 32, "lr_scale": 1.0},
    metrics={"mean": "", "reach": "hops"},
    check=Chains.check,
)
def multi_hop(candidate: nas.Candidate) -> nas.Measurement:
    """Accuracy at the end of a chain of look-ups in the context. Longer chains need more layers."""
    from ._task_training import train_from_scratch

    chains = Chains.read(candidate.options)
    test = chains.items(generator(0), TEST_ROWS, test=True)
    scores = train_from_scratch(
        candidate, chains, chains.vocab, chains.symbols, partial(chains.items, test=False), test
    )
    right = scores.right[scores.asked].reshape(-1, chains.hops)
    if chains.scratchpad:
        # The row shows the true steps. So only its first chain counts, which has none before it to copy
        # from, and a hop only if the model would have written the steps to it itself.
        right = np.logical_and.accumulate(right[:: chains.symbols], axis=1)
    by_hops = right.mean(0).tolist()
    reach = len(list(takewhile(lambda accuracy: accuracy >= MASTERED, by_hops)))
    return nas.Measurement(
        by_hops[-1],
        metrics={"mean": float(right.mean()), "reach": reach},
        details={"by_hops": by_hops, "chance": 1 / chains.symbols},
    )
