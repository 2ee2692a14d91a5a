"""Proxy runs as evidence about full-size shapes: what each should show, and how far off it may be."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from nas.pareto.estimate import Noise, pooled
from nas.scaling import knobs
from nas.scaling.features import Features
from nas.scaling.prior import Prior
from nas.scaling.solver import Array
from nas.shape import Shape

# The seed noise of one run in % of its loss, until repeats say more: that of the built-in trainer.
SEED_NOISE = Noise(0.3, 3)
# Exact inference is cubic in the data, so only this many proxies count: those nearest to the real run.
MOST_PROXIES = 500
# The biases of two fidelities lose a factor e of their correlation over this many e-folds of compute.
_BIAS_LENGTH = 8.0
# The variance of the unknown level of each fidelity's losses. Only differences within one are evidence.
_LEVEL = 1e4


class ProxyRun(NamedTuple):
    """One training run. A run that is only planned has no loss.

    Attributes:
        proxy: The model that was trained.
        factor: The proxy's non-embedding parameters over its target's, before rounding.
        context: That of training.
        setup: Losses are on one scale if their setup, factor and tokens are equal.
    """

    proxy: Shape
    factor: float
    tokens: int
    context: int
    loss: float = math.nan
    seed: int = 0
    setup: str = ""

    @property
    def fidelity(self) -> tuple[str, float, int, int]:
        return self.setup, self.factor, self.tokens, self.context


class Target(NamedTuple):
    """The real run: the shape that others are compared with, its tokens, and the serving context."""

    baseline: Shape
    tokens: int
    context: int


class Evidence:
    """A row for each proxy and fidelity. Losses are logarithms in %, averaged over seeds.

    A proxy is evidence about the shape that it really is a copy of, which rounding makes differ from its
    target. So a proxy that came out too large, or too deep, earns its target nothing by that.

    Attributes:
        runs: One run of each row.
        copied: The full-size shapes that the proxies are copies of. `places` has their coordinates.
        shown: The same, but with the baseline's place in each knob that the proxy cannot show.
        expected: The loss that the prior expects of each proxy, up to its fidelity's level.
        distance: How far each is from the real run, from 0 to about 1 for the smallest useful proxy.
    """

    def __init__(self, runs: Iterable[ProxyRun], prior: Prior, target: Target) -> None:
        seeds: dict[tuple[object, ...], dict[int, ProxyRun]] = {}
        for run in runs:  # trials that share a run give it twice
            seeds.setdefault((run.fidelity, run.proxy.id), {})[run.seed] = run
        groups = sorted(map(_in_order, seeds.values()), key=lambda group: -group[0].factor * group[0].tokens)
        del groups[MOST_PROXIES:]
        self.runs = [group[0] for group in groups]
        losses = [[100 * math.log(run.loss) for run in group if run.loss > 0] for group in groups]
        self.losses = np.array([fmean(group) if group else math.nan for group in losses])
        repeats = pooled(losses)
        squares = SEED_NOISE.dof * SEED_NOISE.sd**2 + repeats.dof * repeats.sd**2
        self.noise = squares / (SEED_NOISE.dof + repeats.dof) / np.array([len(group) for group in groups])

        fidelities = list(dict.fromkeys(run.fidelity for run in self.runs))
        self.fidelity = np.array([fidelities.index(run.fidelity) for run in self.runs])
        self._constants, self._baseline = (
            prior.published.proxies,
            Features.of([target.baseline], target.context),
        )
        self._smaller = -np.log([run.factor for run in self.runs])
        tokens = np.array([run.tokens for run in self.runs])
        self._compute = np.log(tokens) - self._smaller
        proxies = Features.joined([Features.of([run.proxy], run.context) for run in self.runs])
        self.copied = proxies.scaled(self._smaller)
        self.places = knobs.places(self.copied, self._baseline)
        self.shown = self._shown(target)

        size = math.exp(self._baseline.size[0])
        # Runs of few tokens per parameter are unlike long ones, which hardly differ from each other.
        self._shorter = np.abs(
            (tokens * np.exp(self._smaller) / size) ** -0.5 - (target.tokens / size) ** -0.5
        )
        self.distance = np.abs(self._smaller) / 10
        self.expected = self._expected(prior)

    def __len__(self) -> int:
        return len(self.runs)

    def own_covariance(self) -> Array:
        """The covariance of the losses that has nothing to do with shapes: levels, and seed noise."""
        return np.asarray(_LEVEL * (self.fidelity[:, None] == self.fidelity) + np.diag(self.noise))

    def bias_covariance(self) -> Array:
        """The covariance of what the proxies show and their targets do not."""
        fitted = self._constants
        bias = np.hypot(fitted["by_size"] * self.distance, fitted["by_length"] * self._shorter)
        sds = dict.fromkeys(knobs.KNOBS, 1.0) | {"size": fitted["size"]}
        shapes = knobs.covariance(self.places, self.places, sds)
        proxy_ids = np.array([run.proxy.id for run in self.runs])
        shapes += fitted["own"] ** 2 * (proxy_ids[:, None] == proxy_ids)
        alike = np.exp(-np.abs(self._compute[:, None] - self._compute) / _BIAS_LENGTH)
        return np.asarray(np.outer(bias, bias) * alike * shapes)

    def centred(self, values: Array) -> Array:
        """The values, less the mean of their fidelity."""
        return np.asarray(
            values - (np.bincount(self.fidelity, values) / np.bincount(self.fidelity))[self.fidelity]
        )

    def _shown(self, target: Target) -> knobs.Places:
        has = {
            None: [True] * len(self),
            "context": [run.context >= min(knobs.LONG_CONTEXT, target.context) for run in self.runs],
            "vocabulary": [
                run.factor > 0.1 and run.proxy.vocab > target.baseline.vocab / 2 for run in self.runs
            ],
        }
        return {name: place * np.c_[has[knobs.KNOBS[name].needs]] for name, place in self.places.items()}

    def _expected(self, prior: Prior) -> Array:
        expected = np.zeros(len(self))
        for index in range(self.fidelity.max() + 1):
            (rows,) = np.nonzero(self.fidelity == index)
            run, smaller = self.runs[rows[0]], self._smaller[rows[0]]
            mean = prior.mean(self.copied, math.log(run.tokens) + smaller, self._baseline)
            expected[rows] = 100 * mean[rows]
        return expected

    @property
    def known_bias(self) -> Array:
        """The part of the bias that all proxies of the Gemstones shapes had."""
        fitted, size, aspect = self._constants, self.places["size"][:, 0], self.places["aspect"][:, 0]
        return np.asarray(self.distance * (fitted["size_slope"] * size + fitted["aspect_slope"] * aspect))


def _in_order(by_seed: dict[int, ProxyRun]) -> Sequence[ProxyRun]:
    return [by_seed[seed] for seed in sorted(by_seed)]
