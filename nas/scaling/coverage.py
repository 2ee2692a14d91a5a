"""What a law's runs covered: which variables they varied, and how far a row lies outside them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nas.errors import BadInput
from nas.scaling.form import COUPLINGS, FULL, VARIABLES, Form
from nas.scaling.solver import Array
from nas.units import format_count

# Fewer models leave too few to check the shape's four constants against.
MODELS_FOR_SHAPE = 8
# A variable counts as varied from this factor on, and the aspect ratio from the second.
_VARIED, _SHAPE_VARIED = math.log(1.25), math.log(1.5)
_FAR = {"depth": 2, "width": 2, "params": 3, "tokens": 3}
_DEPTH, _WIDTH, _PARAMS, _TOKENS = range(4)


class Span(NamedTuple):
    """A variable's range, and the band that its logarithm kept around its trend with size."""

    least: float
    most: float
    slope: float
    low: float
    high: float


@dataclass(frozen=True)
class Coverage:
    """`typical` holds geometric means, of the loss too. `aspect` is the range of width over depth."""

    typical: Mapping[str, float]
    spans: Mapping[str, Span]
    aspect: tuple[float, float]

    @classmethod
    def of(cls, values: Array, losses: Array) -> "Coverage":
        logs = np.log(values)
        typical = dict(zip(VARIABLES, np.exp(logs.mean(0)).tolist(), strict=True))
        logs -= logs.mean(0)
        size, spans = logs[:, _PARAMS], {}
        for name, column, log in zip(VARIABLES, values.T, logs.T, strict=True):
            slope = float(log @ size / (size @ size)) if np.ptp(size) >= _VARIED and name != "params" else 0.0
            rest = log - slope * size
            spans[name] = Span(*map(float, (column.min(), column.max(), slope, rest.min(), rest.max())))
        aspects = values[:, _WIDTH] / values[:, _DEPTH]
        typical["loss"] = float(np.exp(np.log(losses).mean()))
        return cls(typical, spans, (float(aspects.min()), float(aspects.max())))

    def centred(self, values: Array) -> Array:
        return np.asarray(np.log(values / [self.typical[name] for name in VARIABLES]))

    def beyond(self, values: Array) -> Array:
        """The logarithm of the factor by which each value is outside its variable's range."""
        least, most = np.array([self.spans[name][:2] for name in VARIABLES]).T
        return np.asarray(np.log(np.maximum(np.maximum(least / values, values / most), 1)))

    def astray(self, values: Array) -> Array:
        """The same, for the range that the runs had, or would have had, at the row's size."""
        slope, low, high = np.array([self.spans[name][2:] for name in VARIABLES]).T
        logs = self.centred(values)
        rest = logs - slope * logs[:, _PARAMS, None]
        return np.asarray(np.maximum(np.maximum(low - rest, rest - high), 0))

    def warnings(self, values: Array, ranked: Sequence[str]) -> list[list[str]]:
        """For each row, where it is far outside the runs, or asks about a variable that they did not vary."""
        return [
            list(self._warnings(*row, ranked))
            for row in zip(values, self.beyond(values), self.astray(values), strict=True)
        ]

    def range(self, name: str) -> str:
        ends = (f"{end:,.0f}" if end < 1e5 else format_count(end) for end in self.spans[name][:2])
        return " to ".join(dict.fromkeys(ends))

    def _warnings(self, row: Array, beyond: Array, astray: Array, ranked: Sequence[str]) -> Iterator[str]:
        for name, value, out, off in zip(VARIABLES, row, beyond, astray, strict=True):
            subject = f"{name} {f'{value:,.0f}' if value < 1e5 else format_count(value)}"
            if name not in ranked:
                # A trend is itself less sure beyond the runs' sizes.
                if off > _VARIED + 0.1 * beyond[_PARAMS] * (abs(self.spans[name].slope) > 0.05):
                    yield (
                        f"{subject} is {_times(off)} off what the runs had"
                        f"{' for such a size' * (name != 'params')}, and the law ignores {name}"
                    )
            elif out > math.log(_FAR[name]):
                yield f"{subject} is far outside the runs ({self.range(name)}): {_times(out)} beyond"
            elif name in ("depth", "width") and off > math.log(_FAR[name]):
                yield f"{subject} is far outside the runs for such a size: {_times(off)} beyond"


def supported(values: Array) -> tuple[Form, list[str]]:
    """The part of the full form that these runs can tell, and a note on each variable that is left out."""
    logs = np.log(values)
    models = np.unique(logs[:, :_TOKENS], axis=0)
    parts, notes = [], []
    if np.ptp(logs[:, _PARAMS]) >= _VARIED:
        parts.append("params")
    else:
        notes.append("The runs are all of about one size, so the law does not rank params.")

    if _freedom(logs[:, _TOKENS], logs[:, _PARAMS]) >= _VARIED:
        parts.append("tokens")
    elif np.ptp(logs[:, _TOKENS]) >= _VARIED:
        notes.append(
            "Tokens follow size in the runs, so the law does not rank tokens: it takes them to follow."
        )
    else:
        notes.append("The runs all have about one token count, so the law does not rank tokens.")

    depth, width, size = models.T
    free = [name for name, log in (("depth", depth), ("width", width)) if _freedom(log, size) >= _VARIED]
    if not free or _freedom(width - depth, size) < _SHAPE_VARIED:
        notes.append("The runs have about one shape at each size, so the law does not rank depth or width.")
    elif len(models) < MODELS_FOR_SHAPE:
        notes.append(f"With under {MODELS_FOR_SHAPE} models, the law does not rank depth or width.")
    elif len(free) == 1:
        parts += [free[0], f"excess_{free[0]}"]
        other = "width" if free == ["depth"] else "depth"
        notes.append(f"The runs have about one {other} at each size, so the law does not rank {other}.")
    else:
        parts += free

    if not parts:
        raise BadInput(f"there is nothing to fit. {' '.join(notes)} Add runs of other sizes or lengths")
    for name in FULL.couplings:
        needed = {"tokens", *(each for each, power in zip(VARIABLES, COUPLINGS[name], strict=True) if power)}
        parts += [name] * needed.issubset(parts)
    return Form(tuple(parts)), notes


def _freedom(log: Array, size: Array) -> float:
    """The range of a variable at a given size. Embeddings bend a family's trend, so a parabola is allowed."""
    sizes = 1 + int((np.diff(np.unique(size)) > _VARIED / 2).sum())
    degree = 0 if np.ptp(size) < _VARIED else 2 if sizes >= 5 else 1
    basis = np.vander(size - size.mean(), degree + 1)
    return float(np.ptp(log - basis @ np.linalg.lstsq(basis, log)[0]))


def _times(log: float) -> str:
    return f"{math.exp(log):,.{int(log < 2.3)}f} times"
