"""The shape to recommend from a front, and why. The dashboard has the same rule, in recommendation.js.

One objective, usually the loss, is held at the baseline's level, and the others are costs to be lowered in
their order. Every comparison is with the baseline, so no other member of the front can move the choice.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nas.metric_names import GAP_SUFFIX

Point = Sequence[float]

# With no baseline to match, so much of the held objective is traded for a lower cost.
TRADED = 0.005
# The cheapest shape with an even chance is mostly the one of which least is known, so it takes odds of 2:1.
LIKELY = 2 / 3
# A baseline of less than this share of the budget is beaten by shapes that nobody would want.
OUTGROWN = 0.5


class Axis(NamedTuple):
    """`sign` makes less of it better. A gap is in % above the baseline's loss."""

    name: str
    sign: int = 1
    is_gap: bool = False

    @property
    def subject(self) -> str:
        return self.name.removesuffix(GAP_SUFFIX) if self.is_gap else self.name

    @property
    def best(self) -> str:
        return "least" if self.sign > 0 else "most"

    def level(self, value: float) -> float:
        """The figure that percentages are taken of, from a point's coordinate."""
        return 100 + value if self.is_gap else self.sign * value


class Baseline(NamedTuple):
    """`row` is set if it is on the front, and it is `allowed` if it meets the limits.

    For another row, `chance` is that of being no worse in the held objective, or None if its noise is
    unknown, and `gains` whether it is better in any objective by more than noise.
    """

    point: Point
    row: int | None
    allowed: bool
    chance: Callable[[int], float | None]
    gains: Callable[[int], bool]


def recommend(front: Sequence[Point], axes: Sequence[Axis], baseline: Baseline | None) -> tuple[int, str]:
    """A row, and the reason in one sentence. Points are minimised, and start with the held objective."""
    if baseline is None:
        return _near_the_best(front, axes)
    held, theirs = axes[0], baseline.point
    rows = sorted(range(len(front)), key=lambda row: _costs_first(front[row]))
    matching = [row for row in rows if row != baseline.row and front[row][0] <= theirs[0]]
    choices, among = matching, " within the limits"
    if baseline.allowed:
        distinct = [row for row in matching if baseline.row is None or baseline.gains(row)]
        choices = [row for row in distinct if all(map(float.__le__, front[row], theirs))]
        among = " at no higher cost"
        if not choices:
            choices = [row for row in distinct if _balance(front[row], theirs, axes) < 0]
            among = " and gain more than they cost"
    if choices:
        return _best_match(choices, front, axes, baseline, among)
    if baseline.row is not None and not matching:
        return baseline.row, f"Keep the baseline: no other shape is likely to match its {held.subject}."
    if baseline.row is not None:
        changes = _changes(front[matching[0]], theirs, axes, 0)
        return baseline.row, (
            f"Keep the baseline: no shape that matches its {held.subject} is clearly worth the change, and "
            f"the cheapest has {changes}."
        )
    nearest = min(rows, key=lambda row: front[row][0])
    return nearest, (
        f"Keep the baseline if its {held.subject} matters more than the limits: no shape within them matches "
        f"it, and this one comes nearest{_in_brackets(baseline.chance(nearest))}, with "
        f"{_changes(front[nearest], theirs, axes, 0)}."
    )


def _best_match(
    rows: Sequence[int], front: Sequence[Point], axes: Sequence[Axis], baseline: Baseline, among: str
) -> tuple[int, str]:
    """The cheapest that is likely to match the baseline, or else the likeliest."""
    chances = ((row, baseline.chance(row)) for row in rows)
    likely = next((row for row, chance in chances if chance is None or chance >= LIKELY), None)
    row = max(rows, key=lambda row: baseline.chance(row) or 0) if likely is None else likely
    chance, aim = baseline.chance(row), f"the baseline's {axes[0].subject}"
    changes = _changes(front[row], baseline.point, axes, min(1, len(axes) - 1))
    if likely is None:
        shapes = f"the shapes that may match {aim}{among}"
        return row, f"It is the likeliest of {shapes}{_in_brackets(chance)}, with {changes}."
    first = axes[min(1, len(axes) - 1)]
    verb = "seem to match" if chance is None else "match" if chance == 1 else "are likely to match"
    shapes = f"the shapes that {verb} {aim}{among if len(axes) > 1 else ''}"
    return row, f"It has the {first.best} {first.subject} of {shapes}{_in_brackets(chance)}, with {changes}."


def _near_the_best(front: Sequence[Point], axes: Sequence[Axis]) -> tuple[int, str]:
    held, best = axes[0], min(range(len(front)), key=lambda row: tuple(front[row]))
    most = front[best][0] + TRADED * abs(held.level(front[best][0]))
    row = min(
        (row for row, point in enumerate(front) if point[0] <= most), key=lambda row: _costs_first(front[row])
    )
    if row == best:
        return (
            row,
            f"It has the {held.best} {held.subject}, and no cheaper shape is within {TRADED:.1%} of it.",
        )
    return row, (
        f"Its {held.subject} is within {TRADED:.1%} of the best shape's, with "
        f"{_changes(front[row], front[best], axes, 1)}."
    )


def _costs_first(point: Point) -> tuple[float, ...]:
    return (*point[1:], point[0])


def _balance(ours: Point, theirs: Point, axes: Sequence[Axis]) -> float:
    """The sum of the relative changes, each over the mean of both values. Below zero is a net gain."""
    return sum(
        2 * (new - old) / (abs(axis.level(new)) + abs(axis.level(old)))
        for new, old, axis in zip(ours, theirs, axes, strict=True)
        if new != old
    )


def _changes(ours: Point, theirs: Point, axes: Sequence[Axis], first: int) -> str:
    """Such as `12% less latency and 50% less kv_cache`, for the objectives from `first` on."""
    words = []
    for new, old, axis in list(zip(ours, theirs, axes, strict=True))[first:]:
        change, base = axis.level(new) - axis.level(old), abs(axis.level(old))
        side = f"{'more' if change > 0 else 'less'} {axis.subject}"
        if not change or not base:
            words.append(side if change else f"the same {axis.subject}")
            continue
        tenths = math.floor(1000 * abs(change) / base + 0.5)
        amount = f"{math.floor(100 * abs(change) / base + 0.5)}" if tenths >= 30 else f"{tenths / 10:g}"
        words.append(f"{amount}% {side}" if tenths else f"about the same {axis.subject}")
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _in_brackets(chance: float | None) -> str:
    if chance is None:
        return " (the noise is unknown)"
    return "" if chance in (0, 1) else f" ({format_chance(chance)} chance)"


def format_chance(chance: float) -> str:
    """The far tails of a model of noise are not to be trusted."""
    return (
        "over 95%" if chance > 0.95 else "under 5%" if chance < 0.05 else f"{math.floor(100 * chance + 0.5)}%"
    )
