"""The loss and gradient norm of every step, and what they say about stability."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nas.errors import Infeasible

CURVE_POINTS = 64
# A spike is a loss this many robust standard deviations, and this many nats, above the recent median.
SPIKE_DEVIATIONS, SPIKE_NATS, SPIKE_WINDOW = 6.0, 0.5, 32
DIVERGED = 2.0  # times the loss of guessing uniformly


@dataclass
class History:
    losses: list[float] = field(default_factory=list)
    grad_norms: list[float] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.losses)

    @property
    def spikes(self) -> int:
        """How often the loss jumped and was still up a step later; one high step is just a hard batch."""
        if len(self) < SPIKE_WINDOW + 2:
            return 0
        losses = np.array(self.losses)
        recent = sliding_window_view(losses[:-2], SPIKE_WINDOW)
        level = np.median(recent, axis=1)
        deviation = 1.4826 * np.median(np.abs(recent - level[:, None]), axis=1)
        held = np.minimum(losses[SPIKE_WINDOW:-1], losses[SPIKE_WINDOW + 1 :])
        high = held > level + np.maximum(SPIKE_DEVIATIONS * deviation, SPIKE_NATS)
        return int(np.count_nonzero(np.diff(high.astype(int), prepend=0) == 1))

    @property
    def unstable(self) -> bool:
        """Whether the loss spiked more than once, or ended well above its best tenth of the run."""
        tenths = [part.mean() for part in np.array_split(self.losses, max(1, min(10, len(self) // 8)))]
        return self.spikes > 1 or bool(tenths[-1] > min(tenths) + SPIKE_NATS)


def thin(values: list[float], tokens_per_step: int) -> list[list[float]]:
    """At most CURVE_POINTS of [tokens so far, the mean since the point before]."""
    parts = np.array_split(values, min(CURVE_POINTS, len(values)))
    ends = np.cumsum([len(part) for part in parts]) * tokens_per_step
    return [[int(end), float(f"{part.mean():.5g}")] for end, part in zip(ends, parts, strict=True)]


def check_loss(loss: float, vocab: int, when: str) -> None:
    if not loss <= DIVERGED * math.log(max(vocab, 2)):
        raise Infeasible(
            f"training diverged: the loss was {loss:.3g} {when}, and guessing gives {math.log(vocab):.3g}; "
            "try a lower proxy.lr_scale"
        )
