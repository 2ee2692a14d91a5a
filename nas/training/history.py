"""The loss and gradient norm of every step, and what they say about stability."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nas.errors import Infeasible

CURVE_POINTS = 64
# A spike is a loss this many robust standard deviations, and this many nats, above the recent median.
SPIKE_DEVIATIONS, SPIKE_NATS, SPIKE_WINDOW = 6.0, 0.5, 32
# A run has diverged at this many times the loss of guessing uniformly, over its last so many steps.
DIVERGED, DIVERGED_WINDOW = 2.0, 32


@dataclass
class History:
    """The loss and the gradient norm of each step so far."""

    losses: list[float] = field(default_factory=list)
    grad_norms: list[float] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.losses)

    def extend(self, losses: list[float], grad_norms: list[float], vocab: int) -> None:
        """Add the latest steps, and raise Infeasible if they show that the run has diverged."""
        self.losses += losses
        self.grad_norms += grad_norms
        if not math.isfinite(sum(losses) + sum(grad_norms)):
            raise _diverged(f"the loss or its gradient was not finite by step {len(self):,}")
        # A model that is fine-tuned on unfamiliar text may start far worse than guessing.
        if len(self) >= DIVERGED_WINDOW:
            check_loss(fmean(self.losses[-DIVERGED_WINDOW:]), vocab, f"by step {len(self):,}")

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


def thin(values: list[float], tokens_in: Callable[[int], int]) -> list[list[float]]:
    """At most CURVE_POINTS of [tokens so far, the mean since the point before], from one value a step."""
    parts = np.array_split(values, min(CURVE_POINTS, len(values)))
    ends = np.cumsum([len(part) for part in parts])
    return [[tokens_in(int(end)), float(f"{part.mean():.5g}")] for end, part in zip(ends, parts, strict=True)]


def check_loss(loss: float, vocab: int, when: str) -> None:
    # Twice the loss of guessing among a handful of tokens is no more than an untrained model may have.
    if not loss <= DIVERGED * math.log(max(vocab, 16)):
        raise _diverged(f"the loss was {loss:.3g} {when}, where guessing gives {math.log(vocab):.3g}")


def _diverged(sign: str) -> Infeasible:
    return Infeasible(f"training diverged: {sign}; try a lower proxy.lr_scale")
