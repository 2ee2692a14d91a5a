"""Training up to a given loss, so that shapes can be compared where they are equally good."""

import math
from collections.abc import Callable

import nas
from nas.model import Decoder
from nas.training import train

from ._learning import mark
from ._tasks import held_out_text

HELD_OUT_TOKENS = 2**15


class UntilLoss:
    """Called after every step, it says when to stop. It looks more often as the loss nears the goal."""

    def __init__(self, goal: float, measure: Callable[[Decoder], float]) -> None:
        self.goal, self.measure = goal, measure
        self.loss, self._due = math.inf, 1

    def __call__(self, model: Decoder, done: int) -> bool:
        if done < self._due:
            return False
        self.loss = self.measure(model)
        if self.loss <= self.goal:
            return True
        growth = min(max(math.log(self.loss / self.goal) / 2, 0.02), 0.5)
        self._due = done + math.ceil(done * growth)
        return False

    def require(self, model: Decoder, option: str, cure: str) -> None:
        """Once training is over: the last steps may have come after the last look."""
        if self.loss > self.goal:
            self.loss = self.measure(model)
        if self.loss > self.goal:
            raise nas.Infeasible(
                f"the loss ended at {self.loss:.4g} and never reached {option} = {self.goal:g}; "
                f"raise that, or {cure}"
            )


def pretrain_until(candidate: nas.Candidate, goal: float) -> tuple[Decoder, float]:
    """Take the steps of the proxy's own run again, until its held-out loss is `goal`."""
    proxy, corpus, run = candidate.proxy, candidate.corpus, candidate.training
    sample = held_out_text(corpus.validation, proxy.context, HELD_OUT_TOKENS)
    # A small sample is quick to look at, and the finished run tells how much easier it is than the whole.
    shift = run["loss"] - mark(candidate.trained, sample).loss
    until = UntilLoss(goal, lambda model: mark(model, sample).loss + shift)
    model, _ = train(candidate.proxy_shape, corpus, proxy, run["tokens"], candidate.seed, stop=until)
    until.require(model, "pretrain_loss", "proxy.tokens")
    return model, until.loss
