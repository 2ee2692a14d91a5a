"""Fidelity: the size of a proxy and the length of its training. Rungs and ladders are lists of these."""

from dataclasses import dataclass, replace
from functools import lru_cache

from nas.errors import BadInput, about
from nas.shape import Shape
from nas.shape.shrinking import MIN_DEPTH, MIN_WINDOW, Shrinking, scale_windows
from nas.spec.schema import LadderSpec

RUNG_FACTOR = 4
DEFAULT_RUNGS = 3
# Shorter runs than this say too little about the final loss to be worth a rung.
MIN_RUNG_BATCHES = 32

# The planner asks for each size many times.
_shrinking_to = lru_cache(maxsize=256)(Shrinking.to)


@dataclass(frozen=True)
class Fidelity:
    """What is trained in a shape's place, and on how many tokens.

    Without `shrinking`, the proxy has the shape's own layers. It has the tokenizer's `vocab`, if known.
    Its windows are scaled between the `contexts`: that of serving, and that of training.
    """

    tokens: int
    vocab: int | None
    contexts: tuple[int, int]
    shrinking: Shrinking | None = None
    min_depth: int = MIN_DEPTH  # of the rules that `resized` makes

    def proxy_shape(self, shape: Shape) -> Shape:
        if self.shrinking is not None:
            shape = self.shrinking(shape)
        else:
            shape = replace(shape.untyped(), vocab=self.vocab or shape.vocab)
        return scale_windows(shape, *self.contexts)

    def blurs_windows(self, shape: Shape) -> bool:
        """Whether a window is too small a share of the serving context for the proxy to have that share."""
        served, context = self.contexts
        windows = (layer.window for layer in shape.layers if layer.window and layer.window < served)
        return any(window * context / served < min(window, MIN_WINDOW) for window in windows)

    def resized(self, params: int, reference: Shape) -> "Fidelity":
        """The same length, at the size that gives the reference's proxy about `params` parameters."""
        vocab, context = self.vocab or reference.vocab, self.contexts[1]
        return replace(self, shrinking=_shrinking_to(params, reference, vocab, context, self.min_depth))


def make_rungs(full: Fidelity, count: int | None, batch_tokens: int) -> list[Fidelity]:
    """The rungs of successive halving, shortest first. Without a `count`, very short ones are left out."""
    lengths = [full.tokens // RUNG_FACTOR**power for power in reversed(range(count or DEFAULT_RUNGS))]
    if count is None:
        lengths = [tokens for tokens in lengths if tokens >= MIN_RUNG_BATCHES * batch_tokens] or lengths[-1:]
    elif not lengths[0]:
        raise BadInput(f"proxy.rungs: {full.tokens} tokens are too few for {count} rungs")
    return [replace(full, tokens=tokens) for tokens in lengths]


def make_ladder(spec: LadderSpec, full: Fidelity, reference: Shape) -> list[list[Fidelity]]:
    """For each of the ladder's sizes, its lengths. Both go from small to large."""
    with about("ladder.params"):
        sizes = [full.resized(params, reference) for params in spec.params]
    if len({size.proxy_shape(reference) for size in sizes}) < len(sizes):
        raise BadInput("ladder.params: two sizes give the same proxy; spread them by a factor of 2 or more")
    return [[replace(size, tokens=tokens) for tokens in spec.tokens] for size in sizes]
