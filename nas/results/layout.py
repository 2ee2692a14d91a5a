"""A front as columns of text, which the terminal and a notebook both show."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from nas.metric_names import TARGET_PROFILE, MetricName
from nas.pareto.gap import PERCENT, GapFigures, format_gap, format_percent, format_tokens_needed, gaps_among
from nas.pareto.recommendation import format_chance
from nas.shape.summary import features, summary
from nas.units import format_count, format_quantity

if TYPE_CHECKING:
    from nas.results.types import Trial, Trials

# The widths at which a front's shapes and notes go on in another line, so that it fits a terminal.
_SHAPE_WIDTH, _NOTES_WIDTH = 20, 30
_MOST_TIES = 4
# An interval that reaches this many times further up than down cannot be written with ±.
_LOPSIDED = 1.5


class Column(NamedTuple):
    title: str
    cells: list[str]
    right: bool = False


class FrontTable:
    """The trials, the baseline and any best stock shape, with the objectives and any loss at full size."""

    def __init__(self, front: "Trials") -> None:
        self._front, chosen = front, front.recommended
        self._best_stock = front.best_stock if chosen and not chosen.stock else None
        listed = set(map(self.label, front))
        others = {self.label(trial): trial for trial in (self._best_stock, front.baseline) if trial}
        extra = (
            trial for label, trial in others.items() if label not in listed and trial.state == "complete"
        )
        self._trials = [*front, *extra]
        self._typical = (chosen or self._trials[0]).metrics
        self._searched = [objective["name"] for objective in front.objectives]
        levels = (name for name in self._typical if MetricName.parse(name).profile == TARGET_PROFILE)
        self._names = list(dict.fromkeys([*self._searched, *gaps_among(self._typical), *levels]))
        self._gaps = [name for name in self._names if name in gaps_among(self._typical)]
        heads = {(layer.heads, layer.kv_heads) for trial in self._trials for layer in trial.shape.layers}
        self._features = [features(trial.shape, heads=len(heads) > 1) for trial in self._trials]
        first, *rest = self._features
        self._shared = [part for part in first[2:] if rest and all(part in parts for parts in rest)]

    def label(self, trial: "Trial") -> str:
        return str(trial.id) if trial.search == self._front.search else f"{trial.search}:{trial.id}"

    @property
    def columns(self) -> list[Column]:
        trials = self._trials
        return [
            Column("Trial", list(map(self._marked_label, trials)), right=True),
            Column("Layers x width", list(map(self._shape_cell, trials, self._features))),
            *(column for name in self._names for column in _metric_columns(name, trials, name in self._gaps)),
            Column("Notes", [_wrapped(self._remarks(trial), _NOTES_WIDTH) for trial in trials]),
        ]

    @property
    def legend(self) -> list[str]:
        shared = ("tied embeddings" if part == "tied" else part for part in self._shared)
        lines = [f"All shapes: {', '.join(shared)}."] if self._shared else []
        for name in self._gaps:
            tokens = format_count(self._typical[name].conditions["tokens"])
            lines += [
                f"{name} is the loss at full size after {tokens} tokens, in % above the baseline's, with a "
                "90% interval.",
                "Under it: the tokens needed to match the baseline. "
                "Beside it: the prior alone, and the proxies alone.",
            ]
        others = (name for name in self._names if name not in self._gaps and name in self._typical)
        if kinds := [f"{name}: {kind}" for name in others if (kind := self._typical[name].interval)]:
            lines.append(f"± and brackets give 90% intervals ({'; '.join(kinds)}).")
        if any(trial.against_baseline for trial in self._trials):
            lines.append("Percentages are against the baseline; a tie is a difference within the noise.")
        if not all(trial.on_front for trial in self._trials):
            lines.append("Trials in brackets are not on the front.")
        if self._front.reused:
            lines.append(f"{self._front.reused} measurements were reused from earlier searches.")
        return lines

    @property
    def alternative(self) -> "Trial | None":
        """If the baseline is recommended: of the members that surely save something, the likeliest match."""
        if self._front.recommended is None or self._front.recommended != self._front.baseline:
            return None
        # A member with a lower loss than the baseline's has been passed over for its costs.
        saving = (
            trial
            for trial in self._front
            if trial.on_front
            and 0 < (trial.chance or 0) <= 0.5
            and any(change.verdict == "better" for change in trial.against_baseline.values())
        )
        return max(saving, key=lambda trial: trial.chance or 0, default=None)

    @property
    def verdict(self) -> list[str]:
        """The recommendation, and its reason."""
        if (chosen := self._front.recommended) is None:
            return [self._front.reason]
        name = "the baseline" if chosen.baseline else f"trial {self.label(chosen)}"
        size = f"{format_count(chosen.params.total)} parameters"
        title = (
            "Best within the limits" if chosen.chance is not None and chosen.chance < 0.5 else "Recommended"
        )
        lines = [f"{title}: {name}, {described(chosen)}; {size}", self._front.reason]
        if (other := self.alternative) is not None and other.chance is not None:
            changes = ", ".join(f"{name} {change(other, name)}" for name in self._searched)
            lines.append(
                f"The nearest alternative is trial {self.label(other)}, {described(other)}: {changes}; "
                f"{format_chance(other.chance)} chance that it matches the baseline."
            )
        if self._best_stock:
            lines.append(
                f"It needs custom code. The best stock shape is trial {self.label(self._best_stock)}."
            )
        elif not chosen.stock:
            lines.append("It needs custom code. No stock shape qualifies.")
        return list(filter(None, lines))

    def _marked_label(self, trial: "Trial") -> str:
        if not trial.on_front:
            return f"({self.label(trial)})"
        return f"*{self.label(trial)}" if trial == self._front.recommended else self.label(trial)

    def _shape_cell(self, trial: "Trial", parts: Sequence[str]) -> str:
        size, *rest = (part for part in parts if part not in self._shared)
        return "\n".join(filter(None, [trial.name, size, _wrapped(rest, _SHAPE_WIDTH)]))

    def _remarks(self, trial: "Trial") -> list[str]:
        """The ties of a gap are left out: they are many, and its interval shows them."""
        complete = trial.state == "complete"
        flags = {
            "baseline": trial.baseline,
            trial.state: not complete,
            "custom code": not trial.stock,
            "best stock": trial == self._best_stock,
            f"front {trial.rank}": (trial.rank or 0) > 1,
            "unconfirmed": complete and not trial.confirmed,
        }
        return [
            *(remark for remark, applies in flags.items() if applies),
            *(f"borderline {limit}" for limit in trial.borderline),
            *(
                f"{name} tied with {_trials(ids)}"
                for name, ids in trial.ties.items()
                if name not in self._gaps
            ),
        ]


def described(trial: "Trial") -> str:
    """Its shape, after its name if it has one."""
    return summary(trial.shape) if trial.name is None else f"{trial.name} ({summary(trial.shape)})"


def _trials(ids: Sequence[int | str]) -> str:
    *first, last = [
        *map(str, ids[:_MOST_TIES]),
        *([f"{len(ids) - _MOST_TIES} more"] if len(ids) > _MOST_TIES else []),
    ]
    return f"trials {', '.join(first)} and {last}" if first else f"trial {last}"


def _wrapped(parts: Sequence[str], width: int) -> str:
    """Joined by commas, or by line breaks where a line would pass `width`."""
    lines: list[str] = []
    for part in parts:
        if lines and len(f"{lines[-1]}, {part}") <= width:
            lines[-1] += f", {part}"
        else:
            lines.append(part)
    return "\n".join(lines)


def _metric_columns(name: str, trials: Sequence["Trial"], is_gap: bool) -> list[Column]:
    """A gap has a second column, for what the prior and the proxies say alone."""
    sources = {trial.metrics[name].source for trial in trials if name in trial.metrics}
    title = f"{name}\n{', '.join(sorted(sources))}"
    if not is_gap:
        lines = ([figure(trial, name), change(trial, name)] for trial in trials)
        return [Column(title, ["\n".join(filter(None, cell)) for cell in lines], right=True)]
    gaps = [gaps_among(trial.metrics).get(name) for trial in trials]
    return [
        Column(title, [_gap_cell(gap) if gap else "" for gap in gaps], right=True),
        Column("", [_sources_cell(gap) if gap and not gap.exact else "" for gap in gaps], right=True),
    ]


def _gap_cell(gap: GapFigures) -> str:
    shown = format_gap(gap.value, gap.low, gap.high)
    if gap.exact:
        return shown
    return f"{shown}\n{format_tokens_needed(gap.value, gap.extra_tokens)}{' (tie)' if gap.ties else ''}"


def _sources_cell(gap: GapFigures) -> str:
    figures = {"prior": gap.prior, "proxy": gap.proxy}
    return "\n".join(
        f"{name} {format_percent(value)}" for name, value in figures.items() if value is not None
    )


def figure(trial: "Trial", name: str) -> str:
    """A value with half the width of its interval, or with its ends if that is lopsided or a gap's."""
    if (estimate := trial.metrics.get(name)) is None:
        return ""
    if gap := gaps_among(trial.metrics).get(name):
        return format_gap(gap.value, gap.low, gap.high)
    if estimate.low is None or estimate.high is None or not (margin := (estimate.high - estimate.low) / 2):
        return format_quantity(estimate.value, estimate.unit)
    if estimate.unit == "bytes" or not 1e-4 < abs(estimate.value) < 1e4:
        return f"{format_quantity(estimate.value, estimate.unit)} ±{margin / (abs(estimate.value) or 1):.0%}"
    digits = min(max(1 - math.floor(math.log10(margin)), 0), 5)
    if estimate.high - estimate.value > _LOPSIDED * (estimate.value - estimate.low):
        value = f"{estimate.value:.{digits}f} {estimate.unit}".rstrip()
        return f"{value} ({estimate.low:.{digits}f} to {estimate.high:.{digits}f})"
    return f"{estimate.value:.{digits}f} ±{margin:.{digits}f} {estimate.unit}".rstrip()


def change(trial: "Trial", name: str) -> str:
    """Against the baseline, such as `-0.3% (tie)`."""
    if (against := trial.against_baseline.get(name)) is None:
        return ""
    if against.share is not None:
        amount = f"{against.share:+.1%}"
    elif name in gaps_among(trial.metrics):
        amount = format_percent(against.change)
    else:
        amount = f"{against.change:+.3g}{' points' if trial.metrics[name].unit == PERCENT else ''}"
    return f"{amount} (tie)" if against.verdict == "tie" and against.change else amount
