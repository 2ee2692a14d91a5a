"""Gaps: predictions in % above the baseline. How they are recognised, compared and put in words."""

from collections.abc import Mapping
from typing import NamedTuple

from nas.metric_names import MetricName
from nas.pareto.estimate import Estimate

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


def gaps_among(metrics: Mapping[str, Estimate]) -> dict[str, GapFigures]:
    """The gaps among a trial's metrics: the predictions in % that come with the prior's figure."""
    gaps = {}
    for name, estimate in metrics.items():
        if estimate.unit != PERCENT or estimate.interval != "prediction":
            continue
        if (parsed := MetricName.parse(name)).field is None and estimate.low is not None:
            further = (metrics.get(str(parsed._replace(field=field))) for field in GapFigures._fields[3:])
            prior, proxy, extra_tokens = (None if value is None else value.value for value in further)
            if prior is not None and estimate.high is not None:
                gaps[name] = GapFigures(
                    estimate.value, estimate.low, estimate.high, prior, proxy, extra_tokens
                )
    return gaps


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


def _signed(value: float, digits: int) -> str:
    return f"{value:+.{digits}f}" if value else "0"
