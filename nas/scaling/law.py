"""A fitted law: its predictions, their intervals, and its file."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nas.errors import BadInput, about
from nas.pareto.estimate import NORMAL_REACH, Noise
from nas.scaling.coverage import Coverage, Span
from nas.scaling.form import VARIABLES, Form
from nas.scaling.runs import Source, load_rows
from nas.scaling.solver import Array, interval
from nas.text import read_json

FORMAT, VERSION = "aspect-nas law", 1
DEFAULT = Path(__file__).with_name("gemstones.json")
# How far log loss may move with the logarithm of a variable that the law ignores, going by published laws.
_IGNORED_SLOPE = {"depth": 0.02, "width": 0.02, "params": 0.08, "tokens": 0.06}
_BLOCK = 4096


class Band(NamedTuple):
    """Predictions and their 90% intervals."""

    value: Array
    low: Array
    high: Array


@dataclass(frozen=True, eq=False, repr=False)
class Law:
    """Loss as a function of depth, width, parameters and tokens.

    `error` is its mean relative error on a model that the fit did not see.
    """

    form: Form
    constants: Array
    draws: Array  # the constants of fits to resampled models
    domain: Coverage
    misfit: Array  # token counts, each with the standard deviation of an unseen model's log loss
    drift: float  # the growth of that for each e-fold beyond the runs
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

    def predict(self, rows: Source) -> list[dict[str, Any]]:
        """Each row with `loss`, `low`, `high` and `warnings`. A loss that it came with becomes `observed`."""
        table = load_rows(rows, need_loss=False)
        band, warnings = self.losses(table.values), self.domain.warnings(table.values, self.ranks)
        figures = zip(*(part.tolist() for part in band), warnings, strict=True)
        return [
            {("observed" if key == "loss" else key): value for key, value in row.items()}
            | {"loss": loss, "low": low, "high": high, "source": "predicted", "warnings": notes}
            for row, (loss, low, high, notes) in zip(table.rows, figures, strict=True)
        ]

    def losses(self, values: Array) -> Band:
        """For rows of depth, width, params and tokens."""
        parts = []
        for block in np.split(values, range(_BLOCK, len(values), _BLOCK)):
            best, draws = self._logs(block)
            parts.append([best, *interval(best, draws, np.hypot(*self._reaches(block)))])
        return Band(*self.domain.typical["loss"] * np.exp(np.concatenate(parts, axis=1)))

    def changes(self, values: Array, reference: Array) -> Band:
        """Each row's loss over that of `reference` (one row, or one for each), less 1."""
        reference = np.atleast_2d(reference)
        (best, draws), (base, base_draws) = self._logs(values), self._logs(reference)
        (misfit, drift), (base_misfit, base_drift) = self._reaches(values), self._reaches(reference)
        # Like models err alike, and half of the drift is taken to be common to all.
        unlike = np.minimum(np.linalg.norm(np.log(values / reference), axis=1), 1)
        reach = unlike * np.hypot(np.hypot(misfit, base_misfit), np.maximum(drift, base_drift) / 2)
        return Band(*np.expm1([best - base, *interval(best - base, draws - base_draws, reach)]))

    def _logs(self, values: Array) -> tuple[Array, Array]:
        logs = self.form.log_loss(np.vstack([self.constants, self.draws]), self.domain.centred(values))
        return logs[0], logs[1:]

    def _reaches(self, values: Array) -> tuple[Array, Array]:
        """What no choice of constants explains: among the runs, and from leaving them."""
        misfit = np.interp(np.log(values[:, -1]), np.log(self.misfit[:, 0]), self.misfit[:, 1])
        ranked = np.isin(VARIABLES, self.ranks)
        astray = self.domain.astray(values)
        # Depth and width grow with size, and that must not count as leaving the runs three times over.
        distance = np.where(np.equal(VARIABLES, "tokens"), self.domain.beyond(values), astray)
        slopes = [_IGNORED_SLOPE[name] for name in VARIABLES]
        drift = np.linalg.norm(np.where(ranked, self.drift * distance, slopes * astray), axis=1)
        return Noise(1, self.models - 1).reach * misfit, NORMAL_REACH * drift

    def summary(self) -> dict[str, Any]:
        """What a person wants to know of the law."""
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
                sound = np.isfinite(law.losses(np.array([[law.domain.typical[each] for each in VARIABLES]])))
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

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the law as a JSON file."""
        lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in self.to_dict().items())
        try:
            Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
        except OSError as error:
            raise BadInput(f"cannot write {path}: {error.strerror or error}") from None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Law":
        """Read what `save` wrote."""
        data = read_json(Path(path))
        with about(path):
            return cls.from_dict(data)

    @classmethod
    def default(cls) -> "Law":
        """The law of the Gemstones models. Its losses are those of their text and tokenizer."""
        return cls.load(DEFAULT)


def predict(law: Law | str | os.PathLike[str], rows: Source) -> list[dict[str, Any]]:
    """Apply a law, or its file, to a CSV file, a DataFrame or dicts of depth, width, params and tokens."""
    return (law if isinstance(law, Law) else Law.load(law)).predict(rows)
