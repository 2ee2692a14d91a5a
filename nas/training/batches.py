"""The batches of a run: how many windows of text each step takes, and which.

The batch size starts small and doubles twice. Early in a run, more steps lower the loss faster than
larger ones, and a loss says little about a shape until it is past its first steep fall.
Plans count steps too, so importing this loads no PyTorch.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nas.errors import BadInput
from nas.settings import Proxy

if TYPE_CHECKING:
    from torch import Tensor

Batch = tuple["Tensor", "Tensor"]  # inputs and targets, both (rows, context)

# Each phase before the full batch: its steps, and the divisor of its batch size.
RAMP = ((256, 4), (384, 2))


def batch_rows(proxy: Proxy, divisor: int = 1) -> int:
    return max(1, proxy.batch_tokens // proxy.context // divisor)


def phases(proxy: Proxy, steps: int) -> list[tuple[int, int]]:
    """The first `steps` steps, as (how many steps, rows in each) for each size of batch."""
    found = []
    for length, divisor in RAMP:
        found.append((min(steps, length), batch_rows(proxy, divisor)))
        steps = max(0, steps - length)
    return [*found, (steps, batch_rows(proxy))]


def rows_in(proxy: Proxy, steps: int) -> int:
    """How many windows the first `steps` steps take."""
    return sum(count * rows for count, rows in phases(proxy, steps))


def steps_within(proxy: Proxy, budget: float, costs: Mapping[int, float]) -> int:
    """The number of steps, at least one, that comes closest to `budget`. `costs` are a step's, by rows."""
    steps = 0
    for length, divisor in RAMP:
        cost = costs[batch_rows(proxy, divisor)]
        if budget <= length * cost:
            return max(1, steps + round(budget / cost))
        steps, budget = steps + length, budget - length * cost
    return steps + round(budget / costs[batch_rows(proxy)])


def steps_in(proxy: Proxy, tokens: float) -> int:
    """The number of steps that comes closest to so many tokens."""
    return steps_within(proxy, tokens, {rows: rows * proxy.context for _, rows in phases(proxy, 0)})


def _count_windows(text: NDArray[Any], context: int, part: str) -> int:
    if len(text) <= context:
        raise BadInput(
            f"the {part} text has {len(text):,} tokens, too few for a context of {context:,}; "
            "give more text or lower proxy.context"
        )
    return (len(text) - 1) // context


def _read(text: NDArray[Any], windows: NDArray[Any], context: int) -> Batch:
    import torch

    tokens = torch.from_numpy(text[windows[:, None] * context + np.arange(context + 1)].astype(np.int64))
    return tokens[:, :-1], tokens[:, 1:]


class TrainingWindows:
    """The batch for each step. No window repeats within an epoch.

    The order depends on the seed alone, so all shapes see the same text, and a short run sees the
    start of what a long one does.
    """

    def __init__(self, text: NDArray[Any], proxy: Proxy, seed: int) -> None:
        self.text, self.proxy, self.seed = text, proxy, seed
        self.count = _count_windows(text, proxy.context, "training")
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
    count = _count_windows(text, context, "validation")
    wanted = min(count, max(1, tokens // context))
    return _read(text, np.arange(wanted) * count // wanted, context)
