"""Conditions such as `latency <= 5ms`, for limits and queries. They are parsed, never evaluated."""

import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from nas.errors import BadInput
from nas.shape import Shape
from nas.units import parse_quantity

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
_CONDITION = re.compile(r"\s*([A-Za-z_][\w.@-]*)\s*(<=|>=|==|!=|[<>=≤≥])\s*([^<>=!≤≥\s][^<>=!≤≥]*)")


@dataclass(frozen=True)
class Condition:
    """`bound` is as written, since its unit can be converted only once the metric's is known."""

    name: str
    operator: str
    bound: str

    def __str__(self) -> str:
        return f"{self.name} {self.operator} {self.bound}"

    def threshold(self, unit: str) -> float:
        if self.bound.lower() in ("true", "false") and not unit:
            return float(self.bound.lower() == "true")
        try:
            return parse_quantity(self.bound, unit)
        except BadInput as error:
            raise BadInput(f"in {str(self)!r}: {error}") from None

    def holds(self, values: Any, unit: str) -> Any:
        """For a number, or for each of an array."""
        return _OPERATORS[self.operator](values, self.threshold(unit))

    def shortfall(self, values: Any, unit: str) -> Any:
        """How far each value is from meeting the condition, as a share of the bound; negative if it does."""
        threshold = self.threshold(unit)
        return (abs(values - threshold) / (abs(threshold) or 1) + 1e-9) * (1 - 2 * self.holds(values, unit))


def measured(conditions: Iterable[Condition]) -> list[str]:
    """The names that need a measurement, as opposed to facts of the shape."""
    return [condition.name for condition in conditions if condition.name not in SHAPE_FACTS]


def parse_conditions(texts: str | Iterable[str] | None) -> list[Condition]:
    """The conditions in one text or several. Within a text they are joined by `and`."""
    conditions = []
    for text in [texts] if isinstance(texts, str) else texts or ():
        if not isinstance(text, str) or len(text) > MAX_LENGTH:
            raise BadInput(f"a condition is a text of at most {MAX_LENGTH:,} characters")
        for part in re.split(r"(?i)\sand\s", text):
            if (match := _CONDITION.fullmatch(part)) is None:
                raise BadInput(
                    f"cannot read the condition {part.strip()!r}; write it like latency<=5ms or depth>=4, "
                    'and join several with "and"'
                )
            conditions.append(Condition(match[1], _SPELLINGS.get(match[2], match[2]), match[3].strip()))
    if len(conditions) > MAX_CONDITIONS:
        raise BadInput(f"give at most {MAX_CONDITIONS} conditions, not {len(conditions)}")
    return conditions
