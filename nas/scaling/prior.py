"""The prior: what is known about the loss of full-size shapes before any proxy is trained."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nas.errors import BadInput
from nas.hashing import digest
from nas.scaling.features import Features
from nas.scaling.law import Law
from nas.scaling.published import BLOCK, EMBEDDING, Published, ff_factor
from nas.scaling.solver import Array
from nas.shape import Shape
from nas.units import NORMAL_MARGIN

# Assumed costs in log loss of what no table covers. They are well within the intervals, but with none, the
# most extreme untested shapes would save KV cache for free, and fill every front. A window's is per e-fold
# of the context that it hides, and a schedule's per unit of the variance of its log widths.
WINDOW_COST, SCHEDULE_COST = 0.002, 0.02
# The law's error grows by this share of itself for each e-fold beyond the published runs.
DRIFT = 0.35
# About the non-embedding parameters of the smallest published run.
SMALLEST = 20e6
# A size or a length gets a note if it is this factor outside the published runs.
FAR = 3
MIXED_RUNS = "The law's runs seem to differ in d_ff or vocabulary, which it mistakes for depth and width."


class PriorError(NamedTuple):
    """Standard deviations of the prior's error, in % of the loss.

    `aspect` and `size` are for shapes an e-fold apart, `own` is each shape's own error, and `share` is
    relative to the predicted difference. A short run has a second error, `early` times the first three.
    """

    aspect: float
    size: float
    own: float
    share: float
    early: float


@dataclass(frozen=True)
class Prior:
    """Published runs, a user's `law`, or both. Without `use_published`, the law takes Gemstones' place.

    A law knows only depth, width, size and tokens. Experts and d_ff always come from published work.
    """

    published: Published
    law: Law | None = None
    use_published: bool = True

    @classmethod
    def default(cls) -> "Prior":
        return cls(Published.shipped())

    @classmethod
    def of(cls, law: Law, published: bool = True) -> "Prior":
        if not {"depth", "width"} <= set(law.ranks):
            raise BadInput(
                "this law does not rank both depth and width, so it cannot advise on a shape; fit one on "
                "runs of several shapes at one size, or use the default law"
            )
        return cls(Published.shipped(), law, published)

    @cached_property
    def fingerprint(self) -> str:
        return digest([asdict(self.published), self.law and self.law.to_dict(), self.use_published])

    def log_loss(self, shapes: Sequence[Shape], tokens: float, context: int) -> Array:
        """The log loss after `tokens`, up to a constant that depends on the first shape."""
        return self.mean(Features.of(shapes, context), math.log(tokens), Features.of(shapes[:1], context))

    def mean(self, shapes: Features, log_tokens: float, reference: Features) -> Array:
        """`log_loss`, of features. Values compare if their `reference`, of about their size, is the same."""
        weight = self._weight_of_law(log_tokens, reference)
        mean = WINDOW_COST * shapes.hidden_context + SCHEDULE_COST * shapes.schedule[:, 0] ** 2
        if weight < 1:
            mean = mean + (1 - weight) * self._by_gemstones(shapes, log_tokens, reference)
        if weight > 0:
            mean = mean + weight * self._by_law(shapes, log_tokens)
        return np.asarray(mean)

    def error(self, log_tokens: float, reference: Features) -> PriorError:
        """The prior's error for shapes near the reference."""
        error = self._published_error(log_tokens, reference)
        if self.law is None:
            return error
        weight, of_law = self._weight_of_law(log_tokens, reference), self._law_error(log_tokens, reference)
        factor = math.hypot(weight * of_law / error.aspect, 1 - weight)
        return error._replace(
            aspect=factor * error.aspect,
            size=factor * error.size,
            own=min(factor, 1) * error.own,
            early=(1 - weight) * error.early / factor,
        )

    def tokens_at_size(self, log_tokens: float, larger: float) -> float:
        """The log tokens after which copies that are `larger` by this log factor differ as these models do.

        A wide shape's early lead is gone far sooner in small models: the proxies of the Gemstones shapes fit
        this rule much better than equal tokens per parameter.
        """
        longest = max(log_tokens + larger, math.log(self.published.tokens[1]))
        return min(log_tokens + 2 * larger, longest)

    def token_slope(self, log_tokens: Array, reference: Features) -> Array:
        """How fast the reference's log loss falls with the log tokens, at each of these."""
        if self.law is not None and not self.use_published and "tokens" in self.law.ranks:
            falls = [
                self._by_law(reference, at - 0.05) - self._by_law(reference, at + 0.05) for at in log_tokens
            ]
            return np.asarray(np.ravel(falls) / 0.1)
        enlargement = self._enlargement(reference)
        params = _dense_equivalent(reference.scaled(enlargement), self.published)[2]
        return self.published.token_slope(params, log_tokens + enlargement)

    def beyond(self, log_tokens: float, reference: Features) -> tuple[float, float]:
        """By how many e-folds the reference is outside the published runs, in size and in tokens."""
        most = math.log(self.published.params[1])
        params = float(_dense_equivalent(reference, self.published)[2][0])
        fewest, longest = np.log(self.published_tokens(reference))
        return (
            self._enlargement(reference) + max(params - most, 0),
            float(max(fewest - log_tokens, log_tokens - longest, 0)),
        )

    def published_tokens(self, reference: Features) -> tuple[float, float]:
        """The lengths that the published runs cover. They are shorter for a model below their sizes."""
        least, most = np.divide(self.published.tokens, math.exp(self._enlargement(reference))).tolist()
        return least, most

    def law_notes(self, log_tokens: float, reference: Features) -> list[str]:
        """What speaks against using the user's law for the reference."""
        if self.law is None:
            return []
        (warnings,) = self.law.domain.warnings(self._law_inputs(reference, log_tokens), self.law.ranks)
        notes = [f"For prior.law, {warning}." for warning in warnings.values()]
        return notes if self.law.architecture else [MIXED_RUNS, *notes]

    def _enlargement(self, reference: Features) -> float:
        """The log factor that brings a model below the published sizes up to them.

        The law's powers mean nothing far below its runs, but proxies show that small copies of its shapes
        differ much as those do.
        """
        return max(math.log(SMALLEST) - float(self.published.effective_size(reference)[0]), 0)

    def _equivalent_tokens(self, log_tokens: float, reference: Features) -> float:
        tokens = self.tokens_at_size(log_tokens, self._enlargement(reference))
        return max(tokens, math.log(self.published.tokens[0]))

    def _by_gemstones(self, shapes: Features, log_tokens: float, reference: Features) -> Array:
        enlargement = self._enlargement(reference)
        depth, width, params = _dense_equivalent(shapes.scaled(enlargement), self.published)
        tokens = self._equivalent_tokens(log_tokens, reference)
        return self.published.log_loss(width - depth, params, tokens) + ff_factor(shapes.ff_ratio)

    def _by_law(self, shapes: Features, log_tokens: float) -> Array:
        assert self.law is not None
        by_d_ff = ff_factor(shapes.ff_ratio) if self.law.architecture else 0
        return np.asarray(self.law.log_losses(self._law_inputs(shapes, log_tokens)) + by_d_ff)

    def _law_inputs(self, shapes: Features, log_tokens: float) -> Array:
        """Rows for a law. One whose runs differed in d_ff or vocabulary gets the shapes' own sizes."""
        assert self.law is not None
        if known := self.law.architecture:
            sizes = _dense_equivalent(shapes, self.published, known["block"], known["embedding"])
        else:
            embedding = shapes.vocab + shapes.width + shapes.embedding + np.log(2 - shapes.tied)
            sizes = shapes.depth, shapes.width, np.logaddexp(self.published.effective_size(shapes), embedding)
        return np.asarray(np.exp(np.column_stack([*sizes, np.full(len(shapes), log_tokens)])))

    def _published_error(self, log_tokens: float, reference: Features) -> PriorError:
        fitted = self.published.error
        early = fitted["early_tokens"] / math.exp(self._equivalent_tokens(log_tokens, reference))
        far = math.hypot(1, *(DRIFT * distance for distance in self.beyond(log_tokens, reference)))
        aspect, size, own, share = (far * fitted[name] for name in ("aspect", "size", "own", "share"))
        return PriorError(aspect, size, own, share, early)

    def _law_error(self, log_tokens: float, reference: Features) -> float:
        """The law's own error, in %, between two shapes of the reference's size an e-fold apart in aspect."""
        assert self.law is not None
        row = self._law_inputs(reference, log_tokens)
        other_way = np.exp([-2 / 3, 1 / 3, 0, 0])
        band = self.law.changes(row * other_way**0.5, row / other_way**0.5)
        return float(100 * (band.high[0] - band.low[0]) / 2 / NORMAL_MARGIN)

    def _weight_of_law(self, log_tokens: float, reference: Features) -> float:
        """Beside the published runs, a law counts by its precision."""
        if self.law is None or not self.use_published:
            return float(self.law is not None)
        published = self._published_error(log_tokens, reference)
        ratio = self._law_error(log_tokens, reference) / published.aspect / math.hypot(1, published.early)
        return 1 / (1 + ratio**2)


def _dense_equivalent(
    shapes: Features,
    published: Published,
    block: float = BLOCK,
    embedding: float = EMBEDDING,
) -> tuple[Array, Array, Array]:
    """The log depth, width and total of the model of a law's own family that stands for each shape.

    It has the shape's depth and non-embedding size. Experts make it larger, at the same aspect ratio.
    """
    size = published.effective_size(shapes)
    depth = shapes.depth + (size - shapes.size) / 3
    width = (size - depth - math.log(block)) / 2
    return depth, width, np.log(np.exp(size) + embedding * np.exp(width + shapes.embedding))
