"""A law's functional form, an irreducible loss plus power laws, and which terms some runs can identify."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np

from nas.errors import BadInput
from nas.scaling.solver import Array

VARIABLES = ("depth", "width", "params", "tokens")
# A variable counts as varied if its logarithm spans this much; the aspect ratio needs the second.
VARIED, _ASPECT_VARIED = math.log(1.25), math.log(1.5)
# Fewer models are too few to check the four constants of depth and width.
MODELS_FOR_SHAPE = 8


class Term(NamedTuple):
    """A power law in `variable`. Its log-normal priors are a median and the deviation of the logarithm."""

    variable: str
    share: tuple[float, float]
    exponent: tuple[float, float]
    sign: int = -1


# The priors span the published laws, and matter only where the runs do not determine a constant.
IRREDUCIBLE = (0.55, 0.7)
TERMS = {
    "params": Term("params", (0.25, 1.2), (0.3, 0.5)),
    "tokens": Term("tokens", (0.15, 1.2), (0.35, 0.6)),
    "depth": Term("depth", (0.03, 1.5), (0.6, 0.6)),
    "width": Term("width", (0.03, 1.5), (0.6, 0.6)),
    # If only one of depth and width varies at a given size, it takes from d_ff, so loss rises again.
    "excess_depth": Term("depth", (0.005, 1.5), (1.0, 0.5), sign=1),
    "excess_width": Term("width", (0.005, 1.5), (1.0, 0.5), sign=1),
}
# Interactions, as powers of the variables that multiply the tokens' term.
# Only the first is fitted; benchmarks/scaling_law.py tries both, to choose the form.
COUPLINGS = {"tokens_by_params": (0, 0, 1, 0), "tokens_by_aspect": (-1, 1, 0, 0)}
_COUPLING_SD = 0.1


@dataclass(frozen=True)
class Form:
    """Some of TERMS and COUPLINGS, over variables that are divided by their typical values.

    Its constants are the logarithms of the irreducible loss and of each term's factor and exponent, followed
    by each coupling's exponent.
    """

    parts: tuple[str, ...]

    @cached_property
    def terms(self) -> dict[str, Term]:
        return {name: TERMS[name] for name in self.parts if name not in COUPLINGS}

    @cached_property
    def couplings(self) -> list[str]:
        return [name for name in self.parts if name in COUPLINGS]

    @property
    def variables(self) -> tuple[str, ...]:
        return tuple(name for name in VARIABLES if any(name == term.variable for term in self.terms.values()))

    def prior(self) -> tuple[Array, Array]:
        """Return each constant's prior mean and standard deviation."""
        positive = [
            IRREDUCIBLE,
            *(pair for term in self.terms.values() for pair in (term.share, term.exponent)),
        ]
        pairs = [(math.log(median), sd) for median, sd in positive]
        means, sds = np.array(pairs + [(0, _COUPLING_SD)] * len(self.couplings)).T
        return means, sds

    def log_loss(self, constants: Array, logs: Array) -> Array:
        """Return log losses [fit, row], from constants [fit, constant] and centred logs [row, variable]."""
        return np.asarray(np.log(np.exp(constants[:, :1]) + sum(self._values(constants, logs))))

    def curve(self, constants: Array, logs: Array) -> tuple[Array, Array]:
        """Return `log_loss` and its gradients [fit, row, constant]."""
        irreducible, values = np.exp(constants[:, :1]), self._values(constants, logs)
        total = irreducible + sum(values)
        shares = {name: value / total for name, value in zip(self.terms, values, strict=True)}
        gradients = [irreducible / total]
        for index, name in enumerate(self.terms):
            gradients += [shares[name], shares[name] * self._power(index, constants, logs)]
        gradients += [shares["tokens"] * (logs @ COUPLINGS[name]) for name in self.couplings]
        return np.log(total), np.stack(gradients, axis=1).mT

    def formula(self, constants: Array, typical: Mapping[str, float]) -> str:
        """Return the equation as text, in the variables' own units."""
        centre, texts = np.log([typical[name] for name in VARIABLES]), []
        for index, (name, term) in enumerate(self.terms.items()):
            powers = np.zeros(len(VARIABLES))
            powers[VARIABLES.index(term.variable)] = term.sign * math.exp(constants[2 + 2 * index])
            if name == "tokens":
                powers += self._coupled(constants[None])[0]
            factor = typical["loss"] * math.exp(constants[1 + 2 * index] - powers @ centre)
            factors = (f"{base}^{power:.4f}" for base, power in zip(VARIABLES, powers, strict=True) if power)
            texts.append(f"{factor:.5g} {' '.join(factors)}")
        return " + ".join([f"loss = {typical['loss'] * math.exp(constants[0]):.5g}", *texts])

    def _values(self, constants: Array, logs: Array) -> list[Array]:
        values = []
        for index, name in enumerate(self.terms):
            value = constants[:, 1 + 2 * index, None] + self._power(index, constants, logs)
            values.append(np.exp(value + self._coupled(constants) @ logs.T if name == "tokens" else value))
        return values

    def _power(self, index: int, constants: Array, logs: Array) -> Array:
        term = list(self.terms.values())[index]
        exponent = term.sign * np.exp(constants[:, 2 + 2 * index, None])
        return np.asarray(exponent * logs[:, VARIABLES.index(term.variable)])

    def _coupled(self, constants: Array) -> Array:
        powers = np.array([COUPLINGS[name] for name in self.couplings]).reshape(-1, len(VARIABLES))
        return np.asarray(constants[:, 1 + 2 * len(self.terms) :] @ powers)


# Chosen by cross-validation in benchmarks/scaling_law.py.
FULL = Form(("params", "tokens", "depth", "width", "tokens_by_params"))


def identifiable_form(values: Array) -> tuple[Form, list[str]]:
    """Return the part of the full form that these runs identify, and a note on each variable left out."""
    logs = np.log(values)
    _, _, params, tokens = logs.T
    models = np.unique(logs[:, :3], axis=0)
    parts, notes = [], []
    if np.ptp(params) >= VARIED:
        parts.append("params")
    else:
        notes.append("The runs are all of about one size, so the law does not rank params.")

    if _range_at_fixed_size(tokens, params) >= VARIED:
        parts.append("tokens")
    elif np.ptp(tokens) >= VARIED:
        notes.append(
            "Tokens follow size in the runs, so the law does not rank tokens: it takes them to follow."
        )
    else:
        notes.append("The runs all have about one token count, so the law does not rank tokens.")

    depth, width, size = models.T
    free = [
        name
        for name, log in (("depth", depth), ("width", width))
        if _range_at_fixed_size(log, size) >= VARIED
    ]
    if not free or _range_at_fixed_size(width - depth, size) < _ASPECT_VARIED:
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
        if {"tokens", *compress(VARIABLES, COUPLINGS[name])} <= set(parts):
            parts.append(name)
    return Form(tuple(parts)), notes


def _range_at_fixed_size(log: Array, size: Array) -> float:
    """Return the range of `log` around its trend with size. The trend may be curved, due to embeddings."""
    sizes = 1 + int((np.diff(np.unique(size)) > VARIED / 2).sum())
    degree = 0 if np.ptp(size) < VARIED else 2 if sizes >= 5 else 1
    basis = np.vander(size - size.mean(), degree + 1)
    return float(np.ptp(log - basis @ np.linalg.lstsq(basis, log)[0]))
