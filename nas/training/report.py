"""A training run's history and results, as plain values. Nothing here loads PyTorch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nas.errors import Infeasible

# Stored losses and checkpoints are reused only under the same version: change it whenever results change.
RECIPE_VERSION = "3"

CURVE_POINTS = 64
# A spike is a loss this many robust standard deviations, and this many nats, above the recent median.
SPIKE_DEVIATIONS, SPIKE_NATS, SPIKE_WINDOW = 6.0, 0.5, 32
# A run has diverged if its mean loss over the window is this many times that of a uniform guess.
DIVERGED, DIVERGED_WINDOW = 2.0, 32


@dataclass(frozen=True)
class TrainingReport:
    """`loss` is in nats per token of held-out text; `bits_per_byte` is None where the text is unknown.

    `tokens`, `epochs` and the curves cover all that the model has seen, and the speed only what
    was done since the checkpoint, if the run resumed from one. Each point of `curve` and `grad_norms`
    is [tokens so far, the mean since the point before]. Gradient norms are those before clipping.
    `mode` is how its steps ran: eager, graph or compiled.
    """

    loss: float
    bits_per_byte: float | None
    perplexity: float
    tokens: int
    epochs: float
    tokens_per_second: float
    curve: list[list[float]]
    grad_norms: list[list[float]]
    max_grad_norm: float
    spikes: int
    unstable: bool
    precision: str
    mode: str = "eager"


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


def curve_of(values: list[float], tokens_in: Callable[[int], int]) -> list[list[float]]:
    """At most CURVE_POINTS of [tokens so far, the mean since the point before], from one value a step."""
    parts = np.array_split(values, min(CURVE_POINTS, len(values)))
    ends = np.cumsum([len(part) for part in parts])
    return [[tokens_in(int(end)), float(f"{part.mean():.5g}")] for end, part in zip(ends, parts, strict=True)]


def check_loss(loss: float, vocab: int, when: str) -> None:
    # With a tiny vocabulary, even an untrained model can have twice the loss of a uniform guess.
    if not loss <= DIVERGED * math.log(max(vocab, 16)):
        raise _diverged(f"the loss was {loss:.3g} {when}, where guessing gives {math.log(vocab):.3g}")


def _diverged(sign: str) -> Infeasible:
    return Infeasible(f"training diverged: {sign}; try a lower proxy.lr_scale")
