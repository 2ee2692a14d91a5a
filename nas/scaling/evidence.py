"""Proxy runs as evidence about full-size shapes: what each should show, and how far off it may be."""

import math
from collections.abc import Hashable, Iterable, Sequence
from statistics import fmean, median_low, stdev
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nas.pareto.estimate import Noise, pooled
from nas.scaling import knobs
from nas.scaling.features import Features
from nas.scaling.prior import SMALLEST, Prior
from nas.scaling.solver import Array
from nas.settings import LONG_CONTEXT
from nas.shape import Shape
from nas.units import NORMAL_MARGIN

# The seed noise of one run in % of its loss, until repeats say more: that of the built-in trainer.
SEED_NOISE = Noise(0.3, 3)
# Exact inference is cubic in the data, so only this many proxies count: those nearest to the real run.
MOST_PROXIES = 500
# The biases of two fidelities lose a factor e of their correlation over this many e-folds of compute.
_BIAS_LENGTH = 8.0
# The variance of the unknown level of each fidelity's losses. Only differences within one are evidence.
_LEVEL = 1e4
# How much size matters to proxies at a distance of 1 is learned from each search's own runs. This is the
# standard deviation, in % for an e-fold, of its departure from the prior's.
_SIZE_SLOPE = 5.0
# With other shapes, text or trainers, the proxies' preference for width is off by this share.
_WIDTH_BIAS_ERROR = 0.3
# It was measured on proxies of about this size, and is taken to fade up to that of the published runs.
_MEASURED_SIZE = 150_000
# Rounding moves a tiny proxy's width and head size much, and its loss rises with the inverse square of both.
# At this width the rise is the fitted constant `narrow`. Heads cost nothing down to this size.
_NARROW_WIDTH, _LEAST_HEAD_DIM = 32, 8
# Both rises depend on the text and the embeddings, and so have this standard deviation, in %.
_NARROW_SD = 1.5
# A run has diverged if it ends this many standard deviations of seed noise above another seed's, or this
# many % above the other proxies of its fidelity, after allowing for size by Kaplan et al.'s exponent.
_DIVERGED_SDS, _DIVERGED_PERCENT, _SIZE_EXPONENT = 10, 30, 0.076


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

    @property
    def row(self) -> Hashable:
        """Equal for runs that differ only in their seed."""
        return self.fidelity, self.proxy.id

    @property
    def compute(self) -> float:
        """In proportion to its FLOPs."""
        return self.factor * self.tokens

    def shows(self, knob: knobs.Knob, target: "Target") -> bool:
        if knob.needs == "context":
            return self.context >= min(LONG_CONTEXT, target.context)
        if knob.needs == "vocabulary":
            return self.factor > 0.1 and self.proxy.vocab > target.baseline.vocab / 2
        return True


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
        runs: One run of each row. `seeds` says how many it has.
        copied: The full-size shapes that the proxies are copies of. `places` has their coordinates.
        shown: The same, but with the baseline's place in each knob that the proxy cannot show.
        expected: The loss that the prior expects of each proxy, up to its fidelity's level.
        early: How much of the prior's error in short runs each shows, as in `PriorError`.
        distance: How far each is from the real run, from 0 to about 1 for the smallest useful proxy.
    """

    def __init__(self, runs: Iterable[ProxyRun], prior: Prior, target: Target) -> None:
        groups = _by_row(runs)
        self._rows = {key: row for row, key in enumerate(groups)}
        self.runs = [group[0] for group in groups.values()]
        losses = [[100 * math.log(run.loss) for run in group if run.loss > 0] for group in groups.values()]
        self.losses = np.array([fmean(group) if group else math.nan for group in losses])
        self.seeds = np.array([len(group) for group in groups.values()])
        repeats = pooled(losses)
        squares = SEED_NOISE.dof * SEED_NOISE.sd**2 + repeats.dof * repeats.sd**2
        self.seed_variance = squares / (SEED_NOISE.dof + repeats.dof)

        fidelities = list(dict.fromkeys(run.fidelity for run in self.runs))
        self.fidelity = np.array([fidelities.index(run.fidelity) for run in self.runs])
        self._constants, self._baseline = (
            prior.published.proxies,
            Features.of([target.baseline], target.context),
        )
        self._smaller = -np.log([run.factor for run in self.runs])
        tokens = np.array([run.tokens for run in self.runs])
        self._compute = np.log([run.compute for run in self.runs])
        proxies = Features.joined([Features.of([run.proxy], run.context) for run in self.runs])
        self._narrow = np.square(_NARROW_WIDTH / np.exp(proxies.width))
        self._small_heads = np.maximum(np.square(_LEAST_HEAD_DIM / np.exp(proxies.head_dim)) - 1, 0)
        self.copied = proxies.scaled(self._smaller)
        self.places = knobs.places(self.copied, self._baseline)
        self.shown = {
            name: place * np.c_[[run.shows(knobs.KNOBS[name], target) for run in self.runs]]
            for name, place in self.places.items()
        }

        size = math.exp(self._baseline.size[0])
        # Runs of few tokens per parameter are unlike long ones, which hardly differ from each other.
        self._shorter = np.abs(
            (tokens * np.exp(self._smaller) / size) ** -0.5 - (target.tokens / size) ** -0.5
        )
        self.distance = np.abs(self._smaller) / 10
        self.expected, self.early = np.zeros((2, len(self)))
        for index in range(len(fidelities)):
            (rows,) = np.nonzero(self.fidelity == index)
            length = prior.tokens_at_size(math.log(tokens[rows[0]]), self._smaller[rows[0]])
            self.expected[rows] = 100 * prior.mean(self.copied, length, self._baseline)[rows]
            self.early[rows] = prior.error(length, self._baseline).early

    def __len__(self) -> int:
        return len(self.runs)

    def rows(self, runs: Iterable[ProxyRun]) -> NDArray[np.intp]:
        return np.array([self._rows[run.row] for run in runs], dtype=np.intp)

    def nuisance_covariance(self, factor: float = 1) -> Array:
        """That of each fidelity's level, and of the proxies' own slopes: along each knob, and in narrowness.

        Only the slope in aspect ratio has been measured. The others are taken to be as steep, either way.
        At a distance of 1, all are `factor` times that.
        """
        measured = self._constants["aspect_slope"]
        sds = dict.fromkeys(knobs.KNOBS, measured) | {
            "size": _SIZE_SLOPE,
            "aspect": _WIDTH_BIAS_ERROR * measured,
        }
        slopes = np.hstack([sd * self.distance[:, None] * self.places[name] for name, sd in sds.items()])
        slopes = np.column_stack([slopes, _NARROW_SD * self._narrow, _NARROW_SD * self._small_heads])
        slopes *= factor ** self.distance[:, None]
        return np.asarray(_LEVEL * (self.fidelity[:, None] == self.fidelity) + slopes @ slopes.T)

    def bias_covariance(self) -> Array:
        """The covariance of what the proxies show and their targets do not."""
        fitted = self._constants
        bias = np.hypot(fitted["by_size"] * self.distance, fitted["by_length"] * self._shorter)
        shapes = knobs.covariance(self.places, self.places, dict.fromkeys(knobs.KNOBS, 1.0))
        proxy_ids = np.array([run.proxy.id for run in self.runs])
        shapes += fitted["own"] ** 2 * (proxy_ids[:, None] == proxy_ids)
        alike = np.exp(-np.abs(self._compute[:, None] - self._compute) / _BIAS_LENGTH)
        return np.asarray(np.outer(bias, bias) * alike * shapes)

    def centred(self, values: Array) -> Array:
        """The values, less the mean of their fidelity."""
        return np.asarray(
            values - (np.bincount(self.fidelity, values) / np.bincount(self.fidelity))[self.fidelity]
        )

    @property
    def known_bias(self) -> Array:
        """Tiny proxies are too narrow, and so favour wide shapes."""
        size = self._baseline.size[0] - self._smaller
        tiny = np.interp(size, np.log([_MEASURED_SIZE, SMALLEST]), [1, 0])
        return np.asarray(
            self._constants["aspect_slope"] * tiny * self.distance * self.places["aspect"][:, 0]
            + self._constants["narrow"] * self._narrow
        )


def _by_row(runs: Iterable[ProxyRun]) -> dict[Hashable, list[ProxyRun]]:
    """Each proxy's runs at each fidelity. A run that several trials share counts once."""
    rows: dict[Hashable, dict[int, ProxyRun]] = {}
    for run in runs:
        rows.setdefault(run.row, {}).setdefault(run.seed, run)
    return {key: list(by_seed.values()) for key, by_seed in rows.items()}


def diverged(runs: Iterable[ProxyRun]) -> set[ProxyRun]:
    """The runs that ended far above comparable ones. One of them would make all others look like noise."""
    rows = [
        {
            run: 100 * (math.log(run.loss) + _SIZE_EXPONENT * math.log(run.proxy.params.non_embedding))
            for run in seeds
        }
        for seeds in _by_row(run for run in runs if run.loss > 0).values()
    ]
    repeats = [stdev(row.values()) for row in rows if len(row) > 1]
    noise = max(median_low(repeats or [0.0]), SEED_NOISE.sd)
    best: dict[Hashable, list[float]] = {}
    for row in rows:
        best.setdefault(next(iter(row)).fidelity, []).append(min(row.values()))
    usual = {fidelity: median_low(losses) for fidelity, losses in best.items()}
    margin = _DIVERGED_SDS * noise
    return {
        run
        for row in rows
        for run, loss in row.items()
        if loss > min(min(row.values()) + margin, usual[run.fidelity] + max(_DIVERGED_PERCENT, margin))
    }


def nearest(runs: Iterable[ProxyRun]) -> list[ProxyRun]:
    """The distinct runs of at most MOST_PROXIES proxies. Of those equally near, the later ones are kept."""
    groups = sorted(_by_row(runs).values(), key=lambda group: group[0].compute)
    return [run for group in groups[-MOST_PROXIES:] for run in group]


def raw_gap(ours: Sequence[ProxyRun], theirs: Sequence[ProxyRun]) -> tuple[float, float] | None:
    """Our proxy's loss in % above theirs, at the largest fidelity that both have, and its seed noise.

    The noise is the half-width of a 90% interval.
    """
    shared = {run.fidelity for run in ours} & {run.fidelity for run in theirs}
    if not shared:
        return None
    largest = max((run for run in ours if run.fidelity in shared), key=lambda run: run.compute).fidelity
    own, other = ({run.seed: run.loss for run in runs if run.fidelity == largest} for runs in (ours, theirs))
    margin = NORMAL_MARGIN * SEED_NOISE.sd * math.sqrt(1 / len(own) + 1 / len(other))
    return 100 * (fmean(own.values()) / fmean(other.values()) - 1), margin
