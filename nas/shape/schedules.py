"""Width schedules: how wide each layer is, for the same number of weights as a uniform model."""

import math
from collections.abc import Callable
from typing import Literal, get_args

from nas.arguments import checked
from nas.errors import BadInput, unknown
from nas.shape.shape import live_spans

Schedule = Literal["uniform", "hourglass", "diamond", "growing", "narrowing"]
SCHEDULES: tuple[Schedule, ...] = get_args(Schedule)
MIN_DEPTH = {"uniform": 1, "growing": 2, "narrowing": 2, "hourglass": 3, "diamond": 3}


@checked
def scheduled_widths(
    schedule: str,
    depth: int,
    d_model: int,
    *,
    turn: float = 0.75,
    ratio: float = 0.3,
    ff_ratio: float = 4.0,
    kv_ratio: float = 1.0,
    gated: bool = True,
    multiple: int = 1,
) -> list[int]:
    """Widths that move geometrically between a narrow and a wide end, rounded to `multiple`.

    The narrow end is `ratio * d_model`. The wide end is solved so that, before rounding, the layers hold
    as many live weights as `depth` layers of `d_model`. An hourglass or a diamond turns at layer
    `turn * depth`. `ff_ratio` is d_ff over width, and `kv_ratio` is query heads per KV head. The widths
    are the same whether coordinates are carried or padded, so that the two can be compared.
    """
    if schedule not in SCHEDULES:
        raise unknown("schedule", schedule, SCHEDULES)
    if schedule == "uniform":
        return [d_model] * depth
    if depth < MIN_DEPTH[schedule]:
        raise BadInput(f"the {schedule} schedule needs at least {MIN_DEPTH[schedule]} layers, not {depth}")
    if not (0 < ratio <= 1 and 0 < turn < 1):
        raise BadInput(f"ratio and turn must be between 0 and 1, not {ratio} and {turn}")

    heights = _heights(schedule, depth, turn)
    narrow = max(ratio * d_model, 1e-9)  # any less would overflow

    def widths(wide: float) -> list[float]:
        return [narrow * (wide / narrow) ** height for height in heights]

    def weights(layers: list[float]) -> float:
        spans = live_spans(float(d_model), layers, carry=True)
        return sum(
            w * ((1 + 2 / kv_ratio) * reads + w + ff_ratio * ((2 if gated else 1) * w + writes))
            for w, (reads, writes) in zip(layers, spans, strict=True)
        )

    target = weights([d_model] * depth)
    low, high = float(d_model), 2 * d_model * depth**0.5
    wide = _root(lambda wide: math.log(weights(widths(wide)) / target), low, high)
    while high - low > 1e-4 * multiple:  # stored shapes were rounded from the lower end of this bisection
        middle = (low + high) / 2
        low, high = (middle, high) if middle < wide else (low, middle)
    return [max(1, round(width / multiple)) * multiple for width in widths(low)]


def _root(rising: Callable[[float], float], low: float, high: float) -> float:
    """By the secant method in the logarithm, where a schedule's weights are nearly linear."""
    (before, was), (now, value) = ((math.log(end), rising(end)) for end in (low, high))
    if was >= 0 or value <= 0:
        return low if was >= 0 else high
    while abs(value) > 1e-12 and value != was:
        before, was, now = now, value, now - value * (now - before) / (value - was)
        value = rising(math.exp(now))
    return math.exp(now)


def _heights(schedule: str, depth: int, turn: float) -> list[float]:
    """Each layer's place between the narrow end (0) and the wide end (1)."""
    last = depth - 1
    if schedule in ("growing", "narrowing"):
        rising = [index / last for index in range(depth)]
    else:
        peak = min(max(round(turn * depth) - 1, 1), last - 1)
        rising = [index / peak if index <= peak else (last - index) / (last - peak) for index in range(depth)]
    return rising if schedule in ("growing", "diamond") else [1 - height for height in rising]
