"""Training up to a given loss, so that shapes can be compared where they are equally good."""

import math
from collections.abc import Callable

import numpy as np

import nas
from nas.model import Decoder
from nas.training import fit, new_model

from ._learning import mark, tensors
from ._tasks import generator, held_out_text, windows

HELD_OUT_TOKENS = 2**15


class UntilLoss:
    """A `stop` for `fit`, to be called at every step. It looks more often as the loss nears the goal."""

    def __init__(self, goal: float, steps: int, measure: Callable[[], float]) -> None:
        self.goal, self.steps, self.measure = goal, steps, measure
        self.loss, self._due = math.inf, 1

    def __call__(self, done: int) -> bool:
        if done < self._due:
            return False
        self.loss = self.measure()
        if self.loss <= self.goal:
            return True
        growth = min(max(math.log(self.loss / self.goal) / 2, 0.02), 0.5)
        self._due = min(done + math.ceil(done * growth), self.steps)
        return False

    def require(self, option: str, cure: str) -> None:
        if self.loss > self.goal:
            raise nas.Infeasible(
                f"the loss ended at {self.loss:.4g} and never reached {option} = {self.goal:g}; "
                f"raise that, or {cure}"
            )


def pretrain_until(candidate: nas.Candidate, goal: float) -> tuple[Decoder, float]:
    """Pre-train the proxy anew, on the schedule of its full run, until its held-out loss is `goal`."""
    proxy, corpus, rng = candidate.proxy, candidate.corpus, generator(candidate.seed)
    context, rows = proxy.context, max(1, proxy.batch_tokens // proxy.context)
    steps = candidate.training["tokens"] // (rows * context)
    text = corpus.train
    order = np.resize(rng.permutation((len(text) - 1) // context), (steps, rows))
    held_out = held_out_text(corpus.validation, context, HELD_OUT_TOKENS)
    model = new_model(candidate.proxy_shape, proxy, candidate.seed)
    until = UntilLoss(goal, steps, lambda: mark(model, held_out).loss)
    fit(model, lambda step: tensors(windows(text, order[step], context)), steps, proxy, stop=until, every=1)
    until.require("pretrain_loss", "proxy.tokens")
    return model, until.loss
