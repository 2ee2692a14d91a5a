"""The law's equation: a floor plus power laws, in variables that are divided by their typical values."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nas.scaling.solver import Array

VARIABLES = ("depth", "width", "params", "tokens")


class Term(NamedTuple):
    """A power law in `variable`. Priors are a median and the standard deviation of the logarithm."""

    variable: str
    share: tuple[float, float]
    exponent: tuple[float, float]
    sign: int = -1


# The priors span the published laws, and decide only what the runs leave open.
FLOOR = (0.55, 0.7)
TERMS = {
    "params": Term("params", (0.25, 1.2), (0.3, 0.5)),
    "tokens": Term("tokens", (0.15, 1.2), (0.35, 0.6)),
    "depth": Term("depth", (0.03, 1.5), (0.6, 0.6)),
    "width": Term("width", (0.03, 1.5), (0.6, 0.6)),
    # Where only one of depth and width varied at a given size, d_ff paid for it, and too much must cost.
    "excess_depth": Term("depth", (0.005, 1.5), (1.0, 0.5), sign=1),
    "excess_width": Term("width", (0.005, 1.5), (1.0, 0.5), sign=1),
}
# Further factors of the tokens' term, as powers of the variables: who gains most from a longer run.
# Only the first is fitted; benchmarks/scaling_law.py tries both, to choose the form.
COUPLINGS = {"tokens_by_params": (0, 0, 1, 0), "tokens_by_aspect": (-1, 1, 0, 0)}
_COUPLING_SD = 0.1


@dataclass(frozen=True)
class Form:
    """Some of TERMS and COUPLINGS. The constants are the logarithms of the floor and of each term's
    factor and exponent, then each coupling's exponent."""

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
        """Each constant's mean and standard deviation."""
        positive = [FLOOR, *(each for term in self.terms.values() for each in (term.share, term.exponent))]
        pairs = [(math.log(median), sd) for median, sd in positive]
        means, sds = np.array(pairs + [(0, _COUPLING_SD)] * len(self.couplings)).T
        return means, sds

    def log_loss(self, constants: Array, logs: Array) -> Array:
        """[fit, row], for centred logarithms [row, variable]."""
        return np.asarray(np.log(np.exp(constants[:, :1]) + sum(self._values(constants, logs))))

    def curve(self, constants: Array, logs: Array) -> tuple[Array, Array]:
        """`log_loss` and its gradients."""
        floor, values = np.exp(constants[:, :1]), self._values(constants, logs)
        total = floor + sum(values)
        shares = {name: value / total for name, value in zip(self.terms, values, strict=True)}
        gradients = [floor / total]
        for index, name in enumerate(self.terms):
            gradients += [shares[name], shares[name] * self._power(index, constants, logs)]
        gradients += [shares["tokens"] * (logs @ COUPLINGS[name]) for name in self.couplings]
        return np.log(total), np.stack(gradients, axis=1).mT

    def formula(self, constants: Array, typical: Mapping[str, float]) -> str:
        """The equation in the variables' own units."""
        centre, texts = np.log([typical[name] for name in VARIABLES]), []
        for index, (name, term) in enumerate(self.terms.items()):
            powers = np.zeros(len(VARIABLES))
            powers[VARIABLES.index(term.variable)] = term.sign * math.exp(constants[2 + 2 * index])
            if name == "tokens":
                powers += self._coupled(constants[None])[0]
            factor = typical["loss"] * math.exp(constants[1 + 2 * index] - powers @ centre)
            factors = (f"{each}^{power:.4f}" for each, power in zip(VARIABLES, powers, strict=True) if power)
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
