"""Which stretches of a corpus a run trains and is validated on."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nas.errors import BadInput
from nas.settings import Proxy
from nas.training.batches import rows_in

Batch = tuple[Tensor, Tensor]  # inputs and targets, both (rows, context)


def _count(text: NDArray[Any], context: int, part: str) -> int:
    if len(text) <= context:
        raise BadInput(
            f"the {part} text has {len(text):,} tokens, too few for a context of {context:,}; "
            "give more text or lower proxy.context"
        )
    return (len(text) - 1) // context


def _read(text: NDArray[Any], windows: NDArray[Any], context: int) -> Batch:
    tokens = torch.from_numpy(text[windows[:, None] * context + np.arange(context + 1)].astype(np.int64))
    return tokens[:, :-1], tokens[:, 1:]


class TrainingWindows:
    """The batch for each step. No window comes again until all have come once.

    The order depends on the seed alone, so all shapes see the same text, and a short run sees the
    start of what a long one does.
    """

    def __init__(self, text: NDArray[Any], proxy: Proxy, seed: int) -> None:
        self.text, self.proxy, self.seed = text, proxy, seed
        self.count = _count(text, proxy.context, "training")
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def __call__(self, step: int) -> Batch:
        indices = range(rows_in(self.proxy, step), rows_in(self.proxy, step + 1))
        return _read(self.text, np.array([self._window(index) for index in indices]), self.proxy.context)

    def _window(self, index: int) -> int:
        epoch, place = divmod(index, self.count)
        if epoch != self._epoch:
            generator = np.random.default_rng([self.seed % 2**64, epoch])
            self._epoch, self._order = epoch, generator.permutation(self.count)
        return int(self._order[place])


def validation_windows(text: NDArray[Any], context: int, tokens: int) -> Batch:
    """About `tokens` tokens, or all that there are, spread evenly over the text."""
    count = _count(text, context, "validation")
    wanted = min(count, max(1, tokens // context))
    return _read(text, np.arange(wanted) * count // wanted, context)
