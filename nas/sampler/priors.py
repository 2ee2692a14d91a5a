"""What the sampler expects of a criterion before it has any readings."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from nas.sampler.features import Array
from nas.scaling.prior import Prior
from nas.shape import Shape

LogValues = Callable[[Sequence[Shape]], Array]

# Shapes that a prior cannot tell apart still differ by about this much in log loss.
MIN_PRIOR_SCALE = 0.005
CONTEXT = 1024


def loss_prior(prior: Prior | None = None, context: int = CONTEXT) -> LogValues:
    """Return the `Criterion.prior` of an objective that measures quality, by default from published runs.

    It is the loss at the end of the published runs, whatever the objective's own tokens. Proxies rank shapes
    as long runs do, while the law's preference for width in short runs ranks them backwards.
    """
    chosen = prior or Prior.default()
    return lambda shapes: chosen.log_loss(shapes, chosen.published.tokens[-1], context)


class PriorFeature:
    """A prior's values, standardised over the `typical` shapes, and negated unless `rising`."""

    def __init__(self, prior: LogValues, typical: Sequence[Shape], rising: bool) -> None:
        self._prior, self._sign = prior, 1 if rising else -1
        self._reference = sorted(typical, key=lambda shape: shape.params.total)[len(typical) // 2]
        self._known: dict[str, float] = {}
        raw = self._raw(typical)
        self._centre, self.scale = raw.mean(), math.hypot(raw.std(), MIN_PRIOR_SCALE)

    def __call__(self, shapes: Sequence[Shape]) -> Array:
        return np.asarray(self._sign * (self._raw(shapes) - self._centre) / self.scale)

    def _raw(self, shapes: Sequence[Shape]) -> Array:
        if new := [shape for shape in shapes if shape.id not in self._known]:
            # A prior's constant may depend on the first shape, so every call begins with the same one.
            values = self._prior([self._reference, *new])[1:]
            self._known.update(zip([shape.id for shape in new], values, strict=True))
        return np.array([self._known[shape.id] for shape in shapes])
