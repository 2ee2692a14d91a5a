"""A space of your own: only every n-th layer sees the whole context, and the others a window of it."""

from bisect import bisect_right
from collections.abc import Mapping
from typing import Any

import nas


@nas.space
class LocalGlobal:
    """Sliding-window layers between global ones."""

    def knobs(self, budget: nas.Budget) -> dict[str, Any]:
        return {"depth": nas.Range(2, 8), "heads": nas.Range(2, 6), "every": nas.Range(1, 4), "window": 16}

    def build(self, values: Mapping[str, Any], budget: nas.Budget) -> nas.Shape | None:
        width = 16 * values["heads"]
        windows = [None if n % values["every"] == 0 else values["window"] for n in range(values["depth"])]

        def shape(d_ff: int) -> nas.Shape:
            return budget.shape(width, (nas.Layer(width, d_ff, values["heads"], window=w) for w in windows))

        # d_ff takes what is left of the budget. The search itself skips a shape that falls too far short.
        sizes = range(width // 2, 16 * width, 2)
        fitting = bisect_right(sizes, budget.params, key=lambda d_ff: budget.size(shape(d_ff)))
        return shape(sizes[fitting - 1]) if fitting else None
