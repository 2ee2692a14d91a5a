"""Conditions such as `latency <= 0.8 * baseline`, for limits and queries. They are parsed, never evaluated.

The dashboard reads the same grammar, in nas/report/static/conditions.js.
"""

import math
import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from nas.errors import BadInput
from nas.shape import Shape
from nas.units import format_quantity, parse_quantity

MAX_LENGTH, MAX_CONDITIONS = 2_000, 50

# What a condition may ask of the shape itself. Sizes that vary by layer are means.
SHAPE_FACTS: dict[str, Callable[[Shape], float]] = {
    "depth": lambda shape: shape.depth,
    "width": lambda shape: shape.mean_width,
    "d_model": lambda shape: shape.d_model,
    "d_ff": lambda shape: fmean(layer.d_ff for layer in shape.layers),
    "heads": lambda shape: fmean(layer.heads for layer in shape.layers),
    "kv_heads": lambda shape: fmean(layer.kv_heads for layer in shape.layers),
    "experts": lambda shape: fmean(layer.experts for layer in shape.layers),
    "aspect_ratio": lambda shape: shape.aspect_ratio,
    "params": lambda shape: shape.params.total,
    "non_embedding_params": lambda shape: shape.params.non_embedding,
    "active_params": lambda shape: shape.params.active,
    "tied": lambda shape: shape.tied,
    "stock": lambda shape: shape.stock,
}

_OPERATORS = {
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
}
_SPELLINGS = {"=": "==", "≤": "<=", "≥": ">="}
_NAME = r"[A-Za-z_][\w.@-]*"
_CONDITION = re.compile(
    rf"\s*({_NAME}(?:\s*\+\s*{_NAME})*)\s*(<=|>=|==|!=|[<>=≤≥])\s*([^<>=!≤≥\s][^<>=!≤≥]*)"
)
_BASELINE = "baseline"
# The bound without its spaces, such as 0.8*baseline, baseline/2 or baseline+0.01.
_RELATIVE = re.compile(
    rf"(?:(?P<before>[^*]+?)[*])?{_BASELINE}(?:(?P<how>[*/])(?P<after>[^+-]+))?(?P<offset>[+-].+)?", re.I
)


@dataclass(frozen=True)
class Condition:
    """The sum of the values of `names`, against a bound. That is kept as written until its unit is known."""

    names: tuple[str, ...]
    operator: str
    bound: str

    def __str__(self) -> str:
        return f"{self.name} {self.operator} {self.bound}"

    @property
    def name(self) -> str:
        return " + ".join(self.names)

    @property
    def relative(self) -> bool:
        return _BASELINE in self.bound.lower()

    def renamed(self, rename: Callable[[str], str]) -> "Condition":
        return replace(self, names=tuple(map(rename, self.names)))

    def total(self, value_of: Callable[[str], Any]) -> Any:
        """The sum of numbers or of arrays. NaN if one is None."""
        first, *rest = (math.nan if value is None else value for value in map(value_of, self.names))
        return sum(rest, first)

    def limit(
        self, unit_of: Callable[[str], str], of_baseline: Callable[[str], float | None] = lambda _: None
    ) -> "Limit":
        """With its bound as a number. Raises BadInput if the units do not match."""
        units = {name: unit_of(name) for name in self.names}
        unit, *others = set(units.values())
        try:
            if others:
                listed = ", ".join(f"{name} is in {own or 'no unit'}" for name, own in units.items())
                raise BadInput(f"only values of one unit can be added, and {listed}")
            factor, offset = self._terms(unit)
        except BadInput as error:
            raise BadInput(f"in {str(self)!r}: {error}") from None
        threshold = factor * self.total(of_baseline) + offset if self.relative else offset
        if self.relative and (factor, offset) != (1, 0):  # so that 0.7 * 10 admits 7
            threshold = float(f"{threshold:.15g}")
        return Limit(self.names, self.operator, self.bound, unit, threshold, factor)

    def _terms(self, unit: str) -> tuple[float, float]:
        """The bound is the first times the baseline's value, plus the second."""
        if self.bound.lower() in ("true", "false") and not unit:
            return 0.0, float(self.bound.lower() == "true")
        if not self.relative:
            return 0.0, parse_quantity(self.bound, unit)
        if (match := _RELATIVE.fullmatch("".join(self.bound.split()))) is None:
            raise BadInput("write it like 0.8 * baseline, baseline - 20% or baseline + 5ms")
        before, after = (parse_quantity(match[part] or 1, "") for part in ("before", "after"))
        if min(before, after) <= 0:
            raise BadInput("the baseline's factor must be above zero")
        factor, offset = before / after if match["how"] == "/" else before * after, match["offset"] or "0"
        if offset.endswith("%") and unit != "%":
            return factor + parse_quantity(offset, ""), 0.0
        return factor, parse_quantity(offset, unit)


@dataclass(frozen=True)
class Limit(Condition):
    """A condition with its `threshold`, which is NaN while the baseline lacks a value that it needs.

    `factor` is how many times the baseline's value counts in that.
    """

    unit: str
    threshold: float
    factor: float

    @property
    def is_known(self) -> bool:
        return not math.isnan(self.threshold)

    def holds(self, values: Any) -> Any:
        """For a number, or for each of an array."""
        return _OPERATORS[self.operator](values, self.threshold) & self.is_known

    def is_broken(self, value: float) -> bool:
        """A value or a threshold that is not known yet breaks nothing."""
        return self.is_known and not math.isnan(value) and not self.holds(value)

    def shortfall(self, values: Any) -> Any:
        """How far each value is from meeting it, as a share of the threshold; negative if it does."""
        distance = abs(values - self.threshold) / (abs(self.threshold) or 1)
        return (distance + 1e-9) * (1 - 2 * self.holds(values))

    def describe_miss(self, value: float) -> str:
        wanted = f" ({format_quantity(self.threshold, self.unit)})" if self.relative else ""
        return f"{self.name} is {format_quantity(value, self.unit)}, not {self.operator} {self.bound}{wanted}"


def names_in(conditions: Iterable[Condition]) -> list[str]:
    return list(dict.fromkeys(name for condition in conditions for name in condition.names))


def measured(conditions: Iterable[Condition]) -> list[str]:
    """The names that need a measurement, as opposed to facts of the shape."""
    return [name for name in names_in(conditions) if name not in SHAPE_FACTS]


def parse_conditions(texts: str | Iterable[str] | None) -> list[Condition]:
    """The conditions in one text or several. Within a text they are joined by `and`."""
    conditions = []
    for text in [texts] if isinstance(texts, str) else texts or ():
        if not isinstance(text, str) or len(text) > MAX_LENGTH:
            raise BadInput(f"a condition is a text of at most {MAX_LENGTH:,} characters")
        for part in re.split(r"(?i)\sand\s", text):
            if (match := _CONDITION.fullmatch(part)) is None:
                raise BadInput(
                    f"cannot read the condition {part.strip()!r}; write it like latency<=5ms, "
                    'latency<=0.8*baseline or weight_memory+kv_cache<=6GB, and join several with "and"'
                )
            names = tuple(name.strip() for name in match[1].split("+"))
            conditions.append(Condition(names, _SPELLINGS.get(match[2], match[2]), match[3].strip()))
    if len(conditions) > MAX_CONDITIONS:
        raise BadInput(f"give at most {MAX_CONDITIONS} conditions, not {len(conditions)}")
    return conditions
