"""A fitted scaling law: its predictions with their intervals, the range that it covers, and its file."""

import json
import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nas.arguments import checked
from nas.errors import BadInput, about
from nas.output import OutputKind
from nas.pareto.estimate import Noise
from nas.scaling.form import VARIABLES, VARIED, Form
from nas.scaling.runs import Rows, Source, load_rows
from nas.scaling.solver import Array, interval
from nas.text import read_json
from nas.units import NORMAL_MARGIN, format_count

logger = logging.getLogger(__name__)

FORMAT, VERSION = "aspect-nas law", 1
LAW_FILE = OutputKind("a law", rb'\{\s*"format": *"aspect-nas law"')
DEFAULT = Path(__file__).with_name("gemstones.json")
# The slope of log loss against the logarithm of a variable that the law ignores, going by published laws.
_IGNORED_SLOPE = {"depth": 0.02, "width": 0.02, "params": 0.08, "tokens": 0.06}
# A row is warned of if it is this factor outside the runs.
_FAR = {"depth": 2, "width": 2, "params": 3, "tokens": 3}
_DEPTH, _WIDTH, _PARAMS, _TOKENS = range(4)
_BLOCK = 4096


class Band(NamedTuple):
    """Predictions and their 90% intervals."""

    value: Array
    low: Array
    high: Array


class Span(NamedTuple):
    """A variable's range, the slope of its logarithm against log size, and the range of the residuals."""

    least: float
    most: float
    slope: float
    low: float
    high: float


@dataclass(frozen=True)
class Coverage:
    """The region that a law's runs cover.

    `typical` holds geometric means, of the loss too. `aspect` is the range of width over depth.
    """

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
            slope = float(log @ size / (size @ size)) if np.ptp(size) >= VARIED and name != "params" else 0.0
            residuals = log - slope * size
            bounds = (column.min(), column.max(), slope, residuals.min(), residuals.max())
            spans[name] = Span(*map(float, bounds))
        aspects = values[:, _WIDTH] / values[:, _DEPTH]
        typical["loss"] = float(np.exp(np.log(losses).mean()))
        return cls(typical, spans, (float(aspects.min()), float(aspects.max())))

    def centred(self, values: Array) -> Array:
        return np.asarray(np.log(values / [self.typical[name] for name in VARIABLES]))

    def beyond(self, values: Array) -> Array:
        """Return the logarithm of the factor by which each value is outside its variable's range."""
        least, most = np.array([self.spans[name][:2] for name in VARIABLES]).T
        return np.asarray(np.log(np.maximum(np.maximum(least / values, values / most), 1)))

    def off_trend(self, values: Array) -> Array:
        """Like `beyond`, for the range that the runs' trend gives at the row's size."""
        slope, low, high = np.array([self.spans[name][2:] for name in VARIABLES]).T
        logs = self.centred(values)
        residuals = logs - slope * logs[:, _PARAMS, None]
        return np.asarray(np.maximum(np.maximum(low - residuals, residuals - high), 0))

    def warnings(
        self, values: Array, ranked: Sequence[str], subjects: Mapping[str, str] | None = None
    ) -> list[dict[str, str]]:
        """Return each row's warnings by variable: it is far outside the runs, or they did not vary it.

        A variable in `subjects` is called so, in place of its name and value.
        """
        return [
            dict(self._warnings(*row, ranked, subjects or {}))
            for row in zip(values, self.beyond(values), self.off_trend(values), strict=True)
        ]

    def range(self, name: str) -> str:
        return " to ".join(dict.fromkeys(map(_format_value, self.spans[name][:2])))

    def _warnings(
        self, row: Array, beyond: Array, off_trend: Array, ranked: Sequence[str], subjects: Mapping[str, str]
    ) -> Iterator[tuple[str, str]]:
        for name, value, out, off in zip(VARIABLES, row, beyond, off_trend, strict=True):
            subject = subjects.get(name, f"{name} {_format_value(value)}")
            if name not in ranked:
                # A trend is itself less certain beyond the runs' sizes.
                slack = 0.1 * beyond[_PARAMS] if abs(self.spans[name].slope) > 0.05 else 0
                if off > VARIED + slack:
                    runs = "what the runs had" if name == "params" else "what the runs had for such a size"
                    yield name, f"{subject} is {_times(off)} off {runs}, and the law ignores {name}"
            elif out > math.log(_FAR[name]):
                yield name, f"{subject} is far outside the runs ({self.range(name)}): {_times(out)} beyond"
            elif name in ("depth", "width") and off > math.log(_FAR[name]):
                yield name, f"{subject} is far outside the runs for such a size: {_times(off)} beyond"


def _format_value(value: float) -> str:
    return f"{value:,.0f}" if value < 1e5 else format_count(value)


def _times(log: float) -> str:
    return f"{math.exp(log):,.{1 if log < 2.3 else 0}f} times"


@dataclass(frozen=True, eq=False, repr=False)
class Law:
    """Loss as a function of depth, width, parameters and tokens.

    `error` is its mean relative error on a model that the fit did not see.
    """

    form: Form
    constants: Array
    draws: Array  # the constants of the bootstrap fits
    domain: Coverage
    misfit: Array  # rows of a token count and the standard deviation of a held-out model's log loss
    drift: float  # the growth of that deviation per e-fold beyond the runs
    error: float
    models: int
    rows: int
    notes: tuple[str, ...] = ()
    architecture: Mapping[str, float] = field(default_factory=dict)  # what the runs kept fixed
    credit: str = ""

    def __repr__(self) -> str:
        return f"<Law from {self.models} models: {self.formula}>"

    @property
    def ranks(self) -> tuple[str, ...]:
        """The variables that the runs varied. The others have no effect on a prediction."""
        return self.form.variables

    @property
    def formula(self) -> str:
        """The law with its constants, as text."""
        return self.form.formula(self.constants, self.domain.typical)

    @checked
    def predict(self, rows: Source, *, columns: Mapping[str, str] | None = None) -> list[dict[str, Any]]:
        """Each row with `loss`, `low`, `high` and `warnings`. A loss that it came with becomes `observed`.

        `columns` is as in `fit`. Notes on the columns that were read and the rows left out are logged.
        """
        table = load_rows(rows, need_loss=False, columns=columns)
        for note in table.notes:
            logger.warning("%s: %s", table.origin, note)
        return predict_rows(self, table)

    def losses(self, values: Array) -> Band:
        """Predict the loss of rows of depth, width, params and tokens."""
        parts = []
        for block in np.split(values, range(_BLOCK, len(values), _BLOCK)):
            best, draws = self._logs(block)
            parts.append([best, *interval(best, draws, np.hypot(*self._margins(block)))])
        return Band(*self.domain.typical["loss"] * np.exp(np.concatenate(parts, axis=1)))

    def log_losses(self, values: Array) -> Array:
        """The logarithms of `losses`, up to a constant, and without the cost of intervals."""
        return np.asarray(self.form.log_loss(self.constants[None], self.domain.centred(values))[0])

    def changes(self, values: Array, reference: Array) -> Band:
        """Predict each row's relative change in loss from `reference`: one row, or one for each."""
        reference = np.atleast_2d(reference)
        (best, draws), (base, base_draws) = self._logs(values), self._logs(reference)
        (misfit, drift), (base_misfit, base_drift) = self._margins(values), self._margins(reference)
        # The errors of similar models cancel, and half of the drift is taken to be common to all.
        distance = np.minimum(np.linalg.norm(np.log(values / reference), axis=1), 1)
        margin = distance * np.hypot(np.hypot(misfit, base_misfit), np.maximum(drift, base_drift) / 2)
        return Band(*np.expm1([best - base, *interval(best - base, draws - base_draws, margin)]))

    def _logs(self, values: Array) -> tuple[Array, Array]:
        logs = self.form.log_loss(np.vstack([self.constants, self.draws]), self.domain.centred(values))
        return logs[0], logs[1:]

    def _margins(self, values: Array) -> tuple[Array, Array]:
        """Return the 90% half-widths of the form's own error: within the runs, and from extrapolating."""
        misfit = np.interp(np.log(values[:, -1]), np.log(self.misfit[:, 0]), self.misfit[:, 1])
        ranked = np.isin(VARIABLES, self.ranks)
        off_trend = self.domain.off_trend(values)
        # Depth and width grow with size, and that must not count as leaving the runs three times over.
        distance = np.where(np.equal(VARIABLES, "tokens"), self.domain.beyond(values), off_trend)
        slopes = [_IGNORED_SLOPE[name] for name in VARIABLES]
        drift = np.linalg.norm(np.where(ranked, self.drift * distance, slopes * off_trend), axis=1)
        return Noise(1, self.models - 1).margin * misfit, NORMAL_MARGIN * drift

    def summary(self) -> dict[str, Any]:
        """The law's formula, error, range and notes."""
        return {
            "formula": self.formula,
            "ranks": list(self.ranks),
            "models": self.models,
            "rows": self.rows,
            "error": self.error,
            "range": {name: list(self.domain.spans[name][:2]) for name in VARIABLES},
            "notes": list(self.notes),
            "credit": self.credit,
        }

    def to_dict(self) -> dict[str, Any]:
        """The JSON form. `formula` and `ranks` are for people, and are not read back."""
        return {
            "format": FORMAT,
            "version": VERSION,
            **self.summary(),
            "aspect_ratio": list(self.domain.aspect),
            "architecture": dict(self.architecture),
            "typical": dict(self.domain.typical),
            "trend": {name: list(self.domain.spans[name][2:]) for name in VARIABLES},
            "misfit": self.misfit.tolist(),
            "drift": self.drift,
            "form": list(self.form.parts),
            "constants": self.constants.tolist(),
            "draws": self.draws.tolist(),
        }

    @classmethod
    def from_dict(cls, data: Any) -> "Law":
        if not isinstance(data, Mapping) or data.get("format") != FORMAT:
            raise BadInput(
                f"not a law, as its format is not {FORMAT!r}; make one with `nas fit --to LAW.json`"
            )
        if data.get("version") != VERSION:
            raise BadInput(
                f"a law of version {data.get('version')!r}, and this release reads version {VERSION}; "
                "fit it again, or upgrade aspect-nas"
            )
        try:
            law = cls._read(data)
            with np.errstate(all="ignore"):
                sound = np.isfinite(law.losses(np.array([[law.domain.typical[name] for name in VARIABLES]])))
            shaped = law.constants.shape == law.form.prior()[0].shape == law.draws.shape[1:]
            if shaped and sound.all() and law.formula and law.models > 1:
                return law
            cause = "its numbers do not fit its form"
        except KeyError as error:
            cause = f"{error} is missing or unknown"
        except (TypeError, ValueError, IndexError, AttributeError, ArithmeticError):
            cause = "a value is of the wrong kind"
        raise BadInput(f"the law is damaged ({cause}); fit it again")

    @classmethod
    def _read(cls, data: Mapping[str, Any]) -> "Law":
        spans = {name: Span(*map(float, data["range"][name] + data["trend"][name])) for name in VARIABLES}
        least, most = map(float, data["aspect_ratio"])
        typical = {name: float(data["typical"][name]) for name in (*VARIABLES, "loss")}
        return cls(
            form=Form(tuple(data["form"])),
            constants=np.array(data["constants"], float),
            draws=np.array(data["draws"], float),
            domain=Coverage(typical, spans, (least, most)),
            misfit=np.array(data["misfit"], float),
            drift=float(data["drift"]),
            error=float(data["error"]),
            models=int(data["models"]),
            rows=int(data["rows"]),
            notes=tuple(map(str, data["notes"])),
            architecture={name: float(value) for name, value in data["architecture"].items()},
            credit=str(data["credit"]),
        )

    @checked
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the law as a JSON file."""
        lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in self.to_dict().items())
        LAW_FILE.write(path, "{\n" + ",\n".join(lines) + "\n}\n")

    @classmethod
    @checked
    def load(cls, path: str | os.PathLike[str]) -> "Law":
        """Read what `save` wrote."""
        data = read_json(Path(path))
        with about(path):
            return cls.from_dict(data)

    @classmethod
    def default(cls) -> "Law":
        """The law of the Gemstones models. Its losses are those of their text and tokenizer."""
        return cls.load(DEFAULT)


@checked
def predict(
    law: Law | str | os.PathLike[str], rows: Source, *, columns: Mapping[str, str] | None = None
) -> list[dict[str, Any]]:
    """Apply a law, or its file, to a file, a DataFrame or dicts of depth, width, params and tokens."""
    return (law if isinstance(law, Law) else Law.load(law)).predict(rows, columns=columns)


def predict_rows(law: Law, table: Rows) -> list[dict[str, Any]]:
    """`Law.predict` for rows that have been read."""
    band, warnings = law.losses(table.values), law.domain.warnings(table.values, law.ranks)
    figures = zip(*(part.tolist() for part in band), warnings, strict=True)
    return [
        {("observed" if key == "loss" else key): value for key, value in row.items()}
        | {
            "loss": loss,
            "low": low,
            "high": high,
            "source": "predicted",
            "warnings": list(notes.values()),
        }
        for row, (loss, low, high, notes) in zip(table.rows, figures, strict=True)
    ]
