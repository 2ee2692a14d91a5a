"""The one shape that advice recommends, and why."""

from collections.abc import Sequence
from statistics import NormalDist

from nas.advice.types import Suggestion
from nas.pareto.gap import format_gap

# With no baseline to match, so much loss is traded for a lower cost, in % of the best shape's.
_TRADED = 0.5
# The fastest shape with an even chance is mostly the one of which least is known, so the odds must be 2 to 1.
_LIKELY = 2 / 3


def recommend(
    front: Sequence[Suggestion], baseline: Suggestion | None, allowed: bool
) -> tuple[Suggestion, str]:
    """`front` starts with the least loss. The `baseline` is to be matched, and `allowed` if it may stay."""
    best = front[0]
    if baseline is None:
        choice = min((row for row in front if 100 * row.change <= _TRADED), key=_costs)
        if choice is best:
            return best, f"It has the least predicted loss, and no cheaper shape is within {_TRADED}% of it."
        against = f"{_compared(choice, best)} than the shape with the least loss"
        return choice, f"Its predicted loss is within {_TRADED}% of the least, and it has {against}."
    matching = [row for row in front if row.gap.value <= 0 and not row.baseline]
    if allowed:
        matching = [row for row in matching if all(map(float.__le__, _costs(row), _costs(baseline)))]
    if likely := [row for row in matching if _chance(row) >= _LIKELY]:
        choice = min(likely, key=_costs)
        return choice, (
            f"It is the fastest shape that is likely to match the baseline's loss ({_in_words(choice)}), "
            f"with {_compared(choice, baseline)}."
        )
    if matching:
        choice = max(matching, key=_chance)
        among = "that cost no more than the baseline" if allowed else "within the limits"
        return choice, (
            f"Of the shapes {among}, it has the best chance of matching the baseline's loss "
            f"({_in_words(choice)}), with {_compared(choice, baseline)}."
        )
    if allowed:
        return (
            baseline,
            "No shape is predicted to match its loss without being slower or having a larger KV cache.",
        )
    gap = format_gap(best.gap.value, best.gap.low, best.gap.high)
    return best, (
        "The baseline is outside the limits, and of the shapes within them this comes nearest to its loss, "
        f"at {gap}, with {_compared(best, baseline)}."
    )


def _costs(row: Suggestion) -> tuple[float, ...]:
    return (row.serving.latency.value, float(row.kv_cache)) if row.serving else (float(row.kv_cache),)


def _chance(row: Suggestion) -> float:
    return NormalDist(row.gap.value, max(row.gap.sd, 1e-9)).cdf(0)


def _in_words(row: Suggestion) -> str:
    return "over 95%" if _chance(row) > 0.95 else f"{_chance(row):.0%}"


def _compared(row: Suggestion, other: Suggestion) -> str:
    """Such as `12% less time for a token and 50% less KV cache`."""
    names = ("time for a token", "KV cache")[-len(_costs(row)) :]
    changes = (
        round(100 * (ours / theirs - 1)) for ours, theirs in zip(_costs(row), _costs(other), strict=True)
    )
    return " and ".join(
        f"{abs(change)}% {'more' if change > 0 else 'less'} {name}" if change else f"no more {name}"
        for name, change in zip(names, changes, strict=True)
    )
