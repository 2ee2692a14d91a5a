"""Gaps: predictions in % above the baseline. How they are recognised, compared and put in words."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # every command imports this file, and most need no NumPy
    from nas.pareto.estimate import Difference, Estimate

PERCENT = "%"


class GapFigures(NamedTuple):
    """A gap and its further values, all in %. `extra_tokens` is None if over 100 times would be needed."""

    value: float
    low: float
    high: float
    prior: float
    proxy: float | None
    extra_tokens: float | None

    @property
    def exact(self) -> bool:
        """Only the baseline's own gap is."""
        return self.low == self.high

    @property
    def ties(self) -> bool:
        """With the baseline."""
        return self.low <= 0 <= self.high


def further_names(gaps: Iterable[str]) -> list[str]:
    """The names of these gaps' further values."""
    return [f"{name}.{field}" for name in gaps for field in GapFigures._fields[3:]]


def gaps_among(metrics: Mapping[str, "Estimate"]) -> dict[str, GapFigures]:
    """The gaps among a trial's metrics: the predictions in % that come with the prior's figure."""
    gaps = {}
    for name, estimate in metrics.items():
        if estimate.unit == PERCENT and estimate.interval == "prediction":
            prior, *more = (metrics[key].value if key in metrics else None for key in further_names([name]))
            if prior is not None and estimate.low is not None and estimate.high is not None:
                gaps[name] = GapFigures(estimate.value, estimate.low, estimate.high, prior, *more)
    return gaps


def difference(ours: "Estimate", theirs: "Estimate", goal: str) -> "Difference":
    """`Estimate.against`, but with no share of a value that is in % already.

    A gap's difference from the baseline is the gap itself, so it has that interval, and ties if that holds 0.
    """
    found = ours.against(theirs, goal)
    if ours.unit != PERCENT:
        return found
    for gap, baseline, sign in ((ours, theirs, 1), (theirs, ours, -1)):
        if is_baselines(baseline) and gap.low is not None and gap.high is not None:
            low, high = sorted([sign * gap.low, sign * gap.high])
            verdict = "tie" if low <= 0 <= high else "better" if high < 0 else "worse"
            return replace(found, low=low, high=high, share=None, verdict=verdict)
    return replace(found, share=None)


def is_baselines(estimate: "Estimate") -> bool:
    """Whether this is the baseline's own gap, which is 0 for certain."""
    return (
        estimate.unit == PERCENT and estimate.interval == "prediction" and estimate.low == estimate.high == 0
    )


def format_percent(value: float) -> str:
    """With its sign, such as `+0.43%`."""
    return f"{_signed(value, 2 if abs(value) < 10 else 1)}%"


def format_interval(low: float, high: float) -> str:
    """Such as `-0.2 to +1.0`. An end keeps its sign when it rounds to zero, since that decides a tie."""
    digits = 2 if high - low < 0.5 else 1
    return f"{_signed(low, digits)} to {_signed(high, digits)}"


def format_gap(value: float, low: float, high: float) -> str:
    """Such as `+0.43% (-0.2 to +1.0)`."""
    return format_percent(value) if low == high else f"{format_percent(value)} ({format_interval(low, high)})"


def format_tokens_needed(gap: float, extra_tokens: float | None) -> str:
    """What it takes to reach the baseline's loss, such as `35% more tokens`. Both arguments are in %."""
    if extra_tokens is None:
        return "over 100x the tokens" if gap > 0 else "under 1% of the tokens"
    if (whole := round(extra_tokens)) >= 100:
        return f"{1 + extra_tokens / 100:.{1 if whole < 895 else 0}f}x the tokens"
    return f"{abs(whole)}% {'more' if whole > 0 else 'fewer'} tokens" if whole else "the same tokens"


def describe_gap(gap: GapFigures) -> str:
    """In sentences: the verdict, what it takes to close the gap, and where the figure comes from."""
    distance = f"{abs(gap.value):.2f}% {'above' if gap.value > 0 else 'below'}"
    verdict = "a tie, as the interval holds 0" if gap.ties else "worse" if gap.value > 0 else "better"
    tokens = f"It matches the baseline with {format_tokens_needed(gap.value, gap.extra_tokens)}"
    if gap.extra_tokens is None and gap.value > 0:
        tokens = "Even 100x the tokens would not close a gap of that size"
    proxies = "" if gap.proxy is None else f", and the proxies alone {format_percent(gap.proxy)}"
    return (
        f"At full size its loss is {distance} the baseline's ({format_interval(gap.low, gap.high)}), "
        f"which is {verdict}.\n"
        f"{tokens}. The prior alone says {format_percent(gap.prior)}{proxies}."
    )


def _signed(value: float, digits: int) -> str:
    return f"{value:+.{digits}f}" if value else "0"
