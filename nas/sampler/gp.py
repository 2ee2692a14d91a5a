"""The surrogate model: a Gaussian process over shapes and rungs for each criterion."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from statistics import fmean
from typing import NamedTuple

import moocore
import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from scipy.special import ndtr
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Kernel

from nas.sampler.features import Array, Features
from nas.sampler.priors import PriorFeature
from nas.sampler.problem import Criterion, Observed, Problem
from nas.shape import Shape

# Log-normal hyperpriors: the median, and the standard deviation of the logarithm. Outputs are standardised.
PRIORS = {
    "linear": (0.15, 1.0),  # variance of the linear kernel
    "amplitude": (0.5, 1.0),  # variance of the Matern kernel
    "lengthscale": (3.0, 0.5),
    "nugget": (0.02, 1.2),  # variance of one shape's own effect, which all its rungs share
    "noise": (0.03, 1.2),  # variance of one reading
    "decay": (0.1, 1.0),  # of the correlation between rungs, per e-fold of tokens
    "growth": (1.0, 0.2),  # factor on the spread between shapes, per e-fold fewer tokens
}
# A timing follows a shape's size far more closely than the result of a training run does.
LOW_NOISE_PRIORS = {"nugget": (0.002, 1.2), "noise": (0.002, 1.2)}
RELEVANCE_PRIOR = (1.0, 0.6)  # of each feature's weight (automatic relevance determination)
# Each rung has a constant mean of its own, with this wide prior variance.
RUNG_MEAN_VARIANCE = 25.0
# Hyperparameters are fitted again when the data have grown by this factor, on at most so many rows.
REFIT_GROWTH, REFIT_ROWS = 1.2, 100
# The outputs' standard deviation until two readings differ.
DEFAULT_SD = 0.5
# The expected correlation between a prior and the metric that it is for.
PRIOR_SLOPE = 0.8
# An error that no run will remove is a risk, so a forecast counts as worse by this many standard deviations.
CAUTION = 0.5
# Exact inference is cubic in the data, so a long history is cut to this many shapes of each kind.
BEST, NEWEST, EVENLY_SPACED, BORROWED = 120, 40, 40, 100


def hyperprior(features: int, low_noise: bool = False) -> tuple[Array, Array]:
    """Return the means and standard deviations of the hyperparameters' logarithms."""
    priors = PRIORS | LOW_NOISE_PRIORS if low_noise else PRIORS
    medians, sds = np.array([*priors.values(), *[RELEVANCE_PRIOR] * features]).T
    return np.log(medians), sds


class RungKernel(Kernel):  # type: ignore[misc]
    """(Linear + Matern 5/2 + nugget) over shapes, times an exponential over rungs, plus rung means and noise.

    An input row holds a shape's features, then its rung's shortfall: log(last rung's tokens / its tokens).
    """

    theta: Array = np.empty(0)  # the log hyperparameters, in place of the base class's property

    def __init__(self, theta: Array) -> None:
        self.theta = theta

    @property
    def bounds(self) -> Array:
        mean, sd = hyperprior(len(self.theta) - len(PRIORS))
        return np.column_stack([mean - 5 * sd, mean + 4 * sd])

    def is_stationary(self) -> bool:
        return False

    def diag(self, rows: Array) -> Array:
        return self.between_rungs(rows[:, :-1], rows[:, -1], rows[:, -1]) + RUNG_MEAN_VARIANCE

    def between_rungs(self, features: Array, one: Array | float, other: Array | float) -> Array:
        """Return the covariance of each shape with itself at two shortfalls, without the rung means."""
        linear, amplitude, _, nugget, noise, decay, growth, *relevance = np.exp(self.theta)
        shapes = linear * np.square(features * relevance).sum(axis=1) + amplitude + nugget
        shapes += noise * (one == other)
        return np.asarray(shapes * growth ** (one + other) * np.exp(-decay * np.abs(one - other)))

    def __call__(
        self, rows: Array, others: Array | None = None, eval_gradient: bool = False
    ) -> Array | tuple[Array, Array]:
        linear, amplitude, lengthscale, nugget, noise, decay, growth, *relevance = np.exp(self.theta)
        columns = rows if others is None else others
        x, y = rows[:, :-1] * relevance, columns[:, :-1] * relevance
        apart, summed = np.abs(rows[:, -1:] - columns[:, -1]), rows[:, -1:] + columns[:, -1]
        k_rungs = np.exp(np.log(growth) * summed - decay * apart)
        r = cdist(x, y) * (5**0.5 / lengthscale)
        envelope = amplitude * k_rungs * np.exp(-r)
        k_linear, k_matern = linear * k_rungs * (x @ y.T), envelope * (1 + r + r**2 / 3)
        k_nugget = nugget * k_rungs * (r == 0)
        k_noise = np.diag(noise * k_rungs.diagonal()) if others is None else 0.0
        k = k_linear + k_matern + k_nugget + k_noise
        covariance: Array = k + RUNG_MEAN_VARIANCE * (apart == 0)
        if not eval_gradient:
            return covariance
        slope = envelope * (1 + r) / 3
        by_scalar = [k_linear, k_matern, slope * r**2, k_nugget, k_noise, -decay * apart * k, summed * k]
        by_relevance = (2 * linear * k_rungs)[..., None] * x[:, None] * y
        by_relevance -= (slope * 5 / lengthscale**2)[..., None] * np.square(x[:, None] - y)
        return covariance, np.dstack([*by_scalar, by_relevance])


class Posterior(NamedTuple):
    """The predictive mean and standard deviation at the last rung.

    `revealed[r]` is the standard deviation of the change in `mean` that a reading at rung r would cause.
    """

    mean: Array
    sd: Array
    revealed: Array


class GaussianProcess:
    """Regression of one metric on features and rungs, with MAP hyperparameters that are warm-started.

    With `prior_scale`, the last feature is a guess at the metric, in units of that scale.
    """

    def __init__(
        self, rungs: Sequence[int], low_noise: bool = False, prior_scale: float | None = None
    ) -> None:
        self._low_noise, self._prior_scale = low_noise, prior_scale
        self._shortfalls = np.log(rungs[-1] / np.array(rungs))
        self._logs: Array | None = None
        self._refit_at = 0.0

    def predict(self, features: Array, rungs: Sequence[int], values: Array, targets: Array) -> Posterior:
        """Return the posterior at `targets`, given `values` at `features` and the rung indices `rungs`."""
        slope = 0.0 if self._prior_scale is None else PRIOR_SLOPE
        default_scale = self._prior_scale or DEFAULT_SD
        if not len(values):
            revealed = np.zeros((len(self._shortfalls) - 1, len(targets)))
            sd = np.full(len(targets), default_scale * (1 - slope**2) ** 0.5)
            return Posterior(default_scale * slope * targets[:, -1], sd, revealed)
        rung_of = np.array(rungs)
        rung_means = {rung: values[rung_of == rung].mean() for rung in set(rungs)}
        centred = values - [rung_means[rung] for rung in rungs]
        scale = np.sqrt(np.square(centred).sum() / max(len(values) - len(rung_means), 1))
        if scale <= 1e-9 * np.abs(values).max():
            scale = default_scale
        residuals = centred / scale - slope * features[:, -1]
        regressor = self._fit(np.column_stack([features, self._shortfalls[rung_of]]), residuals)
        mean, sd, revealed = self._posterior(regressor, targets)
        mean += slope * targets[:, -1]
        return Posterior(rung_means[max(rung_means)] + scale * mean, scale * sd, scale * revealed)

    def _fit(self, rows: Array, values: Array) -> GaussianProcessRegressor:
        mean, sd = hyperprior(rows.shape[1] - 1, self._low_noise)

        def maximise_posterior(
            negative_log_likelihood: Callable[[Array], tuple[float, Array]], start: Array, bounds: Array
        ) -> tuple[Array, float]:
            def negative_log_posterior(logs: Array) -> tuple[float, Array]:
                value, gradient = negative_log_likelihood(logs)
                z = (logs - mean) / sd
                return value + float(z @ z) / 2, gradient + z / sd

            options = {"maxfun": 25, "ftol": 1e-3}
            found = minimize(negative_log_posterior, start, jac=True, bounds=bounds, options=options)
            return found.x, found.fun

        if self._logs is None or len(values) >= self._refit_at:
            subset = np.linspace(0, len(values) - 1, min(len(values), REFIT_ROWS)).astype(int)
            kernel = RungKernel(mean if self._logs is None else self._logs)
            regressor = GaussianProcessRegressor(kernel, optimizer=maximise_posterior)
            self._logs = regressor.fit(rows[subset], values[subset]).kernel_.theta
            self._refit_at = REFIT_GROWTH * len(values)
        return GaussianProcessRegressor(RungKernel(self._logs), optimizer=None).fit(rows, values)

    def _posterior(self, regressor: GaussianProcessRegressor, targets: Array) -> Posterior:
        # scikit-learn gives all covariances or none, and only those between one shape's rungs are needed.
        kernel, train = regressor.kernel_, regressor.X_train_

        def at(shortfall: float) -> tuple[Array, Array, Array]:
            rows = np.column_stack([targets, np.full(len(targets), shortfall)])
            cross = kernel(rows, train)
            whitened = solve_triangular(regressor.L_, cross.T, lower=True, check_finite=False)
            # The unknown mean of a rung without data moves all shapes alike, so its variance is left out.
            has_data = shortfall in train[:, -1]
            prior = kernel.diag(rows) if has_data else kernel.between_rungs(targets, shortfall, shortfall)
            return cross, whitened, np.maximum(prior - np.square(whitened).sum(axis=0), 1e-12)

        cross, final, variance = at(0.0)
        revealed = np.zeros((len(self._shortfalls) - 1, len(targets)))
        for rung, shortfall in enumerate(self._shortfalls[:-1]):
            _, early, early_variance = at(shortfall)
            covariance = kernel.between_rungs(targets, shortfall, 0.0) - (early * final).sum(axis=0)
            revealed[rung] = np.minimum(np.abs(covariance) / np.sqrt(early_variance), np.sqrt(variance))
        return Posterior(cross @ regressor.alpha_, np.sqrt(variance), revealed)


def _probability_between(low: float, high: float, mean: Array, sd: Array) -> Array:
    probability = ((low <= mean) & (mean <= high)).astype(float)
    uncertain = sd > 0
    mean, sd = mean[uncertain], sd[uncertain]
    probability[uncertain] = ndtr((high - mean) / sd) - ndtr((low - mean) / sd)
    return probability


class Surrogate:
    """Independent Gaussian processes for a problem's criteria, and one more for the chance of failure."""

    def __init__(self, problem: Problem, typical: Sequence[Shape]) -> None:
        self._problem, self._features, self._last = problem, Features(typical), problem.last_rung
        self._facts: dict[str, Mapping[str, float]] = {}
        self._priors = {
            criterion.name: PriorFeature(criterion.prior, typical, rising=criterion.goal == "min")
            for criterion in problem.criteria
            if criterion.prior is not None
        }
        self._processes = {
            criterion.name: GaussianProcess(
                problem.rungs if criterion.fidelity and self._last else [1],
                low_noise=criterion.cost == "timed",
                prior_scale=self._priors[criterion.name].scale if criterion.prior else None,
            )
            for criterion in problem.criteria
        }
        self._failures = GaussianProcess([1])

    def training_set(self, trials: Sequence[Observed], borrowed: Sequence[Observed]) -> list[Observed]:
        """Return the observations to fit: all of a short history, and a subset of a long one."""
        if len(trials) > BEST + NEWEST + EVENLY_SPACED:
            best = np.argsort(self._pareto_ranks(trials), kind="stable")[:BEST]
            spaced = np.linspace(0, len(trials) - 1, EVENLY_SPACED).astype(int)
            newest = range(len(trials) - NEWEST, len(trials))
            trials = [trials[index] for index in sorted({*best, *spaced, *newest})]
        return [*trials, *sorted(borrowed, key=lambda observed: -observed.rung)[:BORROWED]]

    def predict(
        self, data: Sequence[Observed], queries: Sequence[Observed], objectives: Sequence[Criterion]
    ) -> tuple[Posterior, Array]:
        """Return the posterior by query and objective, and each query's probability of being feasible.

        Objectives are negated where needed so that less is better, and are logarithms if always positive.
        """
        mean, sd = np.zeros((2, len(queries), len(objectives)))
        revealed = np.zeros((self._last, *mean.shape))
        feasible = self._success_probability(data, queries)
        for criterion in self._problem.criteria:
            posterior, within_limits = self._predict_criterion(criterion, data, queries)
            feasible *= within_limits
            if criterion in objectives:
                column = objectives.index(criterion)
                mean[:, column] = posterior.mean if criterion.goal == "min" else -posterior.mean
                sd[:, column] = posterior.sd
                revealed[: len(posterior.revealed), :, column] = posterior.revealed
        return Posterior(mean, sd, revealed), feasible

    def _predict_criterion(
        self, criterion: Criterion, data: Sequence[Observed], queries: Sequence[Observed]
    ) -> tuple[Posterior, Array]:
        """Return the posterior, exact where measured, and each query's probability of meeting the limits."""
        if criterion.predict is not None:
            mean, sd, lasting_sd = criterion.predict([query.shape for query in queries])
            sd = np.zeros(len(mean)) if criterion.cost == "instant" else sd
            within = _probability_between(*criterion.bounds, mean, sd)
            cautious = mean + (CAUTION if criterion.goal == "min" else -CAUTION) * lasting_sd
            return Posterior(cautious, sd, np.zeros((0, len(mean)))), within
        known = np.array([self._means(criterion, query).get(self._last, np.nan) for query in queries])
        rows = [(seen.shape, *item) for seen in data for item in self._means(criterion, seen).items()]
        values = np.array([value for _, _, value in rows])
        (low, high), unknown = criterion.bounds, np.isnan(known)
        within = ((low <= known) & (known <= high)).astype(float)
        if (values > 0).all() and (known[~unknown] > 0).all():
            known, values = np.log(known), np.log(values)
            low, high = (math.log(limit) if limit > 0 else -math.inf for limit in (low, high))
        last = self._last if criterion.fidelity else 0
        result = Posterior(known, np.zeros(len(known)), np.zeros((last, len(known))))
        if unknown.any():
            targets = self._features([query.shape for query in compress(queries, unknown)])
            features = self._features([shape for shape, _, _ in rows]) if rows else targets[:0]
            rungs = [rung if last else 0 for _, rung, _ in rows]
            process = self._processes[criterion.name]
            if prior := self._priors.get(criterion.name):
                seen = prior([shape for shape, _, _ in rows])
                wanted = prior([query.shape for query in compress(queries, unknown)])
                features, targets = np.column_stack([features, seen]), np.column_stack([targets, wanted])
            mean, sd, revealed = process.predict(features, rungs, values, targets)
            result.mean[unknown], result.sd[unknown], result.revealed[:, unknown] = mean, sd, revealed
            # Short runs alone do not say on which side of a limit the full runs will end.
            within[unknown] = _probability_between(low, high, mean, sd) if last in rungs else 1
        return result, within

    def _success_probability(self, data: Sequence[Observed], queries: Sequence[Observed]) -> Array:
        """Return the probability of not raising, diverging or running out of memory, by label regression."""
        labelled = [seen for seen in data if seen.rung >= 0 or self._failed(seen)]
        labels = np.array([self._failed(seen) for seen in labelled], dtype=float)
        if not labels.any():
            return np.ones(len(queries))
        features = self._features([seen.shape for seen in labelled])
        targets = self._features([query.shape for query in queries])
        mean, sd, _ = self._failures.predict(features, [0] * len(labelled), labels, targets)
        survived = [query.rung >= 0 and not self._failed(query) for query in queries]
        # Squared, since failures give the other models no data, which keeps their region attractive.
        return np.where(survived, 1.0, np.maximum(ndtr((0.5 - mean) / sd) ** 2, 1e-9))

    def _failed(self, observed: Observed) -> bool:
        """Whether it failed, or is infeasible for another cause than a limit."""
        if observed.state != "infeasible":
            return observed.state == "failed"
        for criterion in self._problem.criteria:
            value, (low, high) = self._means(criterion, observed).get(self._last), criterion.bounds
            if value is not None and not low <= value <= high:
                return False
        return True

    def _means(self, criterion: Criterion, observed: Observed) -> dict[int, float]:
        """Return the mean reading at each rung that has a finite one."""
        if criterion.cost == "instant":
            if (key := observed.shape.id) not in self._facts:
                self._facts[key] = self._problem.facts(observed.shape)
            value = float(self._facts[key][criterion.name])
            return {self._last: value} if math.isfinite(value) else {}
        by_rung = observed.readings.get(criterion.name, {}).items()
        return {rung: mean for rung, values in by_rung if values and math.isfinite(mean := fmean(values))}

    def _pareto_ranks(self, trials: Sequence[Observed]) -> Array:
        """Return each trial's non-domination rank among the feasible trials at the same rung."""
        ranks, objectives = np.full(len(trials), np.inf), self._problem.objectives
        feasible = [i for i, trial in enumerate(trials) if trial.state not in ("failed", "infeasible")]
        for rung in range(self._last + 1):
            if peers := [i for i in feasible if trials[i].rung == rung]:
                points = [[self._latest(objective, trials[i]) for objective in objectives] for i in peers]
                ranks[peers] = moocore.pareto_rank(np.array(points))
        return ranks

    def _latest(self, objective: Criterion, trial: Observed) -> float:
        means = self._means(objective, trial)
        value = means[max(means)] if means else 0.0
        return value if objective.goal == "min" else -value
