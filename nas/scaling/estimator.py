"""The estimator of full-size loss: the prior, updated by proxy runs. All gaps are in % of the loss.

It is a Gaussian process on the prior's error. A proxy shows the truth, exaggerated, plus a bias and seed
noise. How far off the prior is, how much proxies exaggerate and how biased they are is not known, so the
posterior is averaged over a few hypotheses, by how well each explains the runs.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from nas.scaling import knobs
from nas.scaling.evidence import Evidence, ProxyRun, Target, diverged, nearest
from nas.scaling.features import Features
from nas.scaling.prior import FAR, Prior
from nas.scaling.solver import Array
from nas.shape import Shape
from nas.units import NORMAL_MARGIN, format_count

# Hypotheses, each with its probability. The first are factors on the law's error, since another recipe may
# have another best shape. The errors along other knobs are wide as they are.
PRIOR_ERRORS = {1.0: 0.94, 4.0: 0.05, 16.0: 0.01}
# A factor on the proxies' bias, and a further error of each proxy, in % at a distance of 1. Without that, one
# run with a loss spike could only be explained by a prior that is far off.
BIASES = {(0.7, 0.0): 0.6, (1.5, 0.0): 0.3, (4.0, 0.0): 0.07, (4.0, 3.0): 0.03}
# A factor on the trends of proxies at a distance of 1. They were measured at one context and on one text,
# and at a longer context deep proxies fall much further behind. That is likelier than a very wrong prior.
TRENDS = {1.0: 0.8, 8.0: 0.2}
# The factor by which proxies at a distance of 1 exaggerate. Nearer ones take a power of it.
EXAGGERATIONS = {1.0: 0.5, 2.5: 0.3, 6.0: 0.2}
# A knob counts as differing from the baseline's if that adds this much uncertainty, in %.
_NOTABLE = 0.15
# Tokens and sizes are searched up to this factor either way for the one that closes a gap.
MOST_FACTOR = 100
# Shapes this many e-folds apart share 1/e of their own errors. On Gemstones, no longer length fits as well.
_OWN_LENGTH = 0.2


@dataclass(frozen=True)
class Gap:
    """A shape's loss at full size, in % above the baseline's, with 90% intervals.

    Attributes:
        sd: The standard deviation of a normal distribution with an interval as wide.
        extra_tokens: The share of further tokens that would close the gap. None past MOST_FACTOR.
        uncovered: The knobs in which it differs from the baseline, and which no published runs cover.
    """

    value: float
    low: float
    high: float
    sd: float
    prior: float
    prior_low: float
    prior_high: float
    extra_tokens: float | None
    uncovered: tuple[str, ...]


class _Covariance(NamedTuple):
    """The prior's, in two parts: that of its law, which a hypothesis scales, and the rest."""

    of_law: Array
    rest: Array

    def at(self, prior_error: float) -> Array:
        return np.asarray(prior_error**2 * self.of_law + self.rest)


class _Hypothesis(NamedTuple):
    """`whiten` is the inverse Cholesky factor of the runs' covariance, and `residuals` are whitened."""

    log_weight: float
    prior_error: float
    exaggeration: Array
    whiten: Array
    residuals: Array

    def whitened(self, cross: _Covariance) -> Array:
        """The whitened covariances between the runs and some gaps."""
        return np.asarray((self.whiten * self.exaggeration) @ cross.at(self.prior_error))


class _Points(NamedTuple):
    """Shapes as the prior's error sees them. `gaps` are logarithms in %; for `early`, see `PriorError`."""

    places: knobs.Places
    gaps: Array
    early: Array


class _Mixture(NamedTuple):
    """Normal distributions, with a row for each hypothesis and a column for each shape."""

    weights: Array
    means: Array
    sds: Array

    def quantile(self, share: float) -> Array:
        from scipy.special import ndtr  # slow to import

        low, high = (self.means - 3 * self.sds).min(axis=0), (self.means + 3 * self.sds).max(axis=0)
        for _ in range(24):
            middle = (low + high) / 2
            below = self.weights @ ndtr((middle - self.means) / np.maximum(self.sds, 1e-12)) < share
            low, high = np.where(below, middle, low), np.where(below, high, middle)
        return np.asarray((low + high) / 2)

    def summary(self) -> tuple[Array, Array, Array]:
        """The mean and the 90% interval, as plain percentages."""
        mean, low, high = self.weights @ self.means, self.quantile(0.05), self.quantile(0.95)
        return _percent(mean), _percent(np.minimum(low, mean)), _percent(np.maximum(high, mean))


class LossEstimator:
    """Predicts how shapes compare with the `baseline` after `tokens`, when served at `context`.

    Its `runs` are those that count, which leaves out the `diverged` ones.
    """

    def __init__(
        self,
        baseline: Shape,
        tokens: int,
        context: int,
        prior: Prior | None = None,
        runs: Iterable[ProxyRun] = (),
    ) -> None:
        self.target, self.prior = Target(baseline, tokens, context), prior or Prior.default()
        runs = list(runs)
        self.diverged = diverged(runs)
        self.runs = nearest(run for run in runs if run not in self.diverged)
        self._baseline, self._log_tokens = Features.of([baseline], context), math.log(tokens)
        self._error = self.prior.error(self._log_tokens, self._baseline)

    def with_runs(self, runs: Iterable[ProxyRun]) -> "LossEstimator":
        """An estimator that knows these runs as well."""
        return LossEstimator(*self.target, self.prior, [*self.runs, *runs])

    def against(self, baseline: Shape) -> "LossEstimator":
        """The same estimator, with gaps to another shape of about the same size."""
        return LossEstimator(baseline, *self.target[1:], self.prior, self.runs)

    def log_prior(self, shapes: Sequence[Shape]) -> Array:
        """The prior's log loss, less the baseline's."""
        return self._prior_gaps(Features.of(shapes, self.target.context)) / 100

    def mean(self, shapes: Sequence[Shape]) -> Array:
        """Each gap, without the cost of its interval."""
        posterior = self._posterior(self._points(shapes))
        return _percent(posterior.weights @ posterior.means)

    def predict(self, shapes: Sequence[Shape]) -> tuple[Array, Array]:
        """Each gap's mean and standard deviation."""
        value, low, high = self._posterior(self._points(shapes)).summary()
        return value, (high - low) / 2 / NORMAL_MARGIN

    def gaps(self, shapes: Sequence[Shape]) -> list[Gap]:
        points = self._points(shapes)
        value, low, high = self._posterior(points).summary()
        columns = [value, low, high, (high - low) / 2 / NORMAL_MARGIN, *self._before_runs(points).summary()]
        extra = [None if math.isnan(share) else share for share in self.extra_tokens(value).tolist()]
        rows = zip(*(column.tolist() for column in columns), extra, self._uncovered(points), strict=True)
        return [Gap(*row) for row in rows]

    def extra_tokens(self, gaps: Array) -> Array:
        """The share of further tokens that lowers a loss by each gap. NaN past MOST_FACTOR."""
        steps = np.linspace(-1, 1, 81) * math.log(MOST_FACTOR)
        slopes = self.prior.token_slope(self._log_tokens + (steps[1:] + steps[:-1]) / 2, self._baseline)
        gained = np.cumsum([0, *slopes * np.diff(steps)])
        return np.expm1(_solve(gained - gained[len(steps) // 2], steps, gaps))

    def size_to_match(self, shape: Shape, gaps: Array) -> Array:
        """The factor on its non-embedding size that lowers the shape's loss by each gap. NaN if none does.

        The shape is scaled by the rule that makes proxies.
        """
        steps = np.linspace(-1, 1, 41) * math.log(MOST_FACTOR)
        scaled = Features.of([shape] * len(steps), self.target.context).scaled(steps)
        losses = self._prior_gaps(scaled) / 100
        return np.exp(_solve(losses[len(steps) // 2] - losses, steps, gaps))

    def covariance(self, shapes: Sequence[Shape]) -> Array:
        """The covariance of the gaps, under the likeliest hypothesis."""
        points = self._points(shapes)
        before = self._covariance(points, points)
        if not self.runs:
            return before.at(1)
        best = max(self._hypotheses, key=lambda hypothesis: hypothesis.log_weight)
        whitened = best.whitened(self._covariance(self._shown(self._evidence), points))
        return np.asarray(before.at(best.prior_error) - whitened.T @ whitened)

    def expected_sd(self, shapes: Sequence[Shape], planned: Sequence[ProxyRun]) -> Array:
        """Each gap's standard deviation, once the planned runs are in too."""
        return self.forecast(shapes, planned, [])[0]

    def forecast(
        self, shapes: Sequence[Shape], planned: Sequence[ProxyRun], options: Sequence[ProxyRun]
    ) -> tuple[Array, Array]:
        """`expected_sd`, and in a row for each of the `options`, what it would be with that run as well.

        It takes the prior and the proxies to be as good as they usually are.
        """
        points, known = self._points(shapes), nearest([*self.runs, *planned])
        variance = self._variance(points).at(1)
        if not known:  # one run alone shows no difference
            return np.sqrt(variance), np.sqrt(np.tile(variance, (len(options), 1)))
        evidence = Evidence([*known, *options], self.prior, self.target)
        shown = self._shown(evidence)
        among = (
            self._covariance(shown, shown).at(1) + evidence.bias_covariance() + evidence.nuisance_covariance()
        )
        cross = self._covariance(shown, points).at(1)
        (seen, seeds), new = np.unique(evidence.rows(known), return_counts=True), evidence.rows(options)
        lower = np.linalg.cholesky(among[np.ix_(seen, seen)] + np.diag(evidence.seed_variance / seeds))
        of_gaps, of_options = (
            np.linalg.solve(lower, part) for part in (cross[seen], among[np.ix_(seen, new)])
        )
        variance = variance - np.square(of_gaps).sum(axis=0)
        surprise = among[new, new] - np.square(of_options).sum(axis=0) + evidence.seed_variance
        revealed = np.square(cross[new] - of_options.T @ of_gaps) / surprise[:, None]
        return np.sqrt(np.maximum(variance, 0)), np.sqrt(np.maximum(variance - revealed, 0))

    def unshown_knobs(self) -> list[str]:
        """Those about which the runs say nothing."""
        return [
            name
            for name, knob in knobs.KNOBS.items()
            if not any(run.shows(knob, self.target) for run in self.runs)
        ]

    def range_notes(self) -> list[str]:
        """A sentence for each way in which the real run is far outside the prior's runs."""
        prior, (baseline, tokens, _) = self.prior, self.target
        notes = prior.law_notes(self._log_tokens, self._baseline)
        by_size, by_tokens = prior.beyond(self._log_tokens, self._baseline) if prior.use_published else (0, 0)
        if by_size > math.log(FAR):
            least, most = map(format_count, prior.published.params)
            notes.append(
                f"A model of {format_count(baseline.params.total)} parameters is far outside the published "
                f"runs ({least} to {most}), so the intervals are wider."
            )
        if by_tokens > math.log(FAR):
            least, most = map(format_count, prior.published_tokens(self._baseline))
            notes.append(
                f"A run of {format_count(tokens)} tokens is far outside the published runs ({least} to "
                f"{most} at this size), so the intervals are wider."
            )
        return notes

    @cached_property
    def log_likelihood(self) -> float:
        """Of the runs' losses, up to a constant."""
        return float(np.logaddexp.reduce([hypothesis.log_weight for hypothesis in self._hypotheses]))

    @cached_property
    def _evidence(self) -> Evidence:
        return Evidence(self.runs, self.prior, self.target)

    @cached_property
    def _hypotheses(self) -> list[_Hypothesis]:
        evidence, hypotheses = self._evidence, []
        shown = self._shown(evidence)
        truth, bias = self._covariance(shown, shown), evidence.bias_covariance()
        noise = np.diag(evidence.seed_variance / evidence.seeds)
        nuisance = {trend: evidence.nuisance_covariance(trend) + noise for trend in TRENDS}
        for choices in product(*(table.items() for table in (PRIOR_ERRORS, BIASES, TRENDS, EXAGGERATIONS))):
            (prior_error, (bias_factor, erratic), trend, at_one), probabilities = zip(*choices, strict=True)
            exaggeration = at_one**evidence.distance
            covariance = np.outer(exaggeration, exaggeration) * truth.at(prior_error)
            covariance += (
                bias_factor**2 * bias + nuisance[trend] + np.diag(np.square(erratic * evidence.distance))
            )
            whiten = np.linalg.inv(np.linalg.cholesky(covariance))
            expected = exaggeration * evidence.expected + evidence.known_bias
            residuals = whiten @ evidence.centred(evidence.losses - expected)
            log_weight = np.log([*probabilities, *whiten.diagonal()]).sum() - residuals @ residuals / 2
            hypotheses.append(_Hypothesis(log_weight, prior_error, exaggeration, whiten, residuals))
        return hypotheses

    def _before_runs(self, points: _Points) -> _Mixture:
        sds = np.sqrt(list(map(self._variance(points).at, PRIOR_ERRORS)))
        return _Mixture(np.array(list(PRIOR_ERRORS.values())), np.broadcast_to(points.gaps, sds.shape), sds)

    def _posterior(self, points: _Points) -> _Mixture:
        if not self.runs:
            return self._before_runs(points)
        cross, variance = self._covariance(self._shown(self._evidence), points), self._variance(points)
        weights, means, variances = [], [], []
        for hypothesis in self._hypotheses:
            if (weight := math.exp(hypothesis.log_weight - self.log_likelihood)) > 1e-4:
                whitened = hypothesis.whitened(cross)
                weights.append(weight)
                means.append(points.gaps + hypothesis.residuals @ whitened)
                variances.append(variance.at(hypothesis.prior_error) - np.square(whitened).sum(axis=0))
        return _Mixture(np.divide(weights, sum(weights)), np.array(means), np.sqrt(np.maximum(variances, 0)))

    def _points(self, shapes: Sequence[Shape]) -> _Points:
        features = Features.of(shapes, self.target.context)
        early = np.full(len(shapes), self._error.early)
        return _Points(knobs.places(features, self._baseline), self._prior_gaps(features), early)

    def _shown(self, evidence: Evidence) -> _Points:
        return _Points(evidence.shown, self._prior_gaps(evidence.copied), evidence.early)

    def _prior_gaps(self, shapes: Features) -> Array:
        means = self.prior.mean(Features.joined([self._baseline, shapes]), self._log_tokens, self._baseline)
        return np.asarray(100 * (means[1:] - means[0]))

    def _variance(self, points: _Points) -> _Covariance:
        """The diagonal of `_covariance`."""
        error = self._error
        of_law = knobs.variance(points.places, {"aspect": error.aspect, "size": error.size})
        own = 2 * error.own**2 * _apart(np.square(_joined(points)).sum(axis=1))
        assumed = knobs.variance(points.places, knobs.ASSUMED_SDS)
        early = 1 + points.early**2
        return _Covariance(early * of_law + (error.share * points.gaps) ** 2, assumed + early * own)

    def _covariance(self, rows: _Points, columns: _Points) -> _Covariance:
        """Of the prior's errors in the gaps: along each knob, in proportion to the gap, and a shape's own."""
        error, ours, theirs = self._error, _joined(rows), _joined(columns)
        of_law = knobs.covariance(rows.places, columns.places, {"aspect": error.aspect, "size": error.size})
        # A run shows only the part of a shorter one's error that has lasted until its own length.
        early = 1 + np.minimum.outer(rows.early, columns.early) ** 2
        of_law = early * of_law + error.share**2 * np.outer(rows.gaps, columns.gaps)
        own = _apart(np.square(ours).sum(axis=1))[:, None] + _apart(np.square(theirs).sum(axis=1))
        own -= _apart(knobs.squared_distances(ours, theirs))
        assumed = knobs.covariance(rows.places, columns.places, knobs.ASSUMED_SDS)
        return _Covariance(of_law, assumed + early * error.own**2 * own)

    def _uncovered(self, points: _Points) -> list[tuple[str, ...]]:
        differs = {
            name: knobs.variance(points.places, {name: sd}) > _NOTABLE**2
            for name, sd in knobs.ASSUMED_SDS.items()
            if not knobs.KNOBS[name].covered
        }
        return [tuple(name for name in differs if differs[name][row]) for row in range(len(points.gaps))]


def _joined(points: _Points) -> Array:
    return np.hstack(list(points.places.values()))


def _apart(squared_distance: Array) -> Array:
    """1 for unlike shapes, and 0 for a shape and itself."""
    return np.asarray(-np.expm1(-np.sqrt(squared_distance) / _OWN_LENGTH))


def _percent(log_percent: Array) -> Array:
    """Rounded, so that the baseline's own gap is exactly zero, and meets a limit of zero."""
    return np.asarray(np.round(100 * np.expm1(log_percent / 100), 6) + 0.0)


def _solve(gained: Array, steps: Array, gaps: Array) -> Array:
    """The step at which the fall in log loss reaches each gap."""
    rising = np.maximum.accumulate(gained)
    return np.asarray(np.interp(np.log1p(np.asarray(gaps) / 100), rising, steps, left=np.nan, right=np.nan))
