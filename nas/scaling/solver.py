"""Nonlinear least squares with Gaussian priors, batched over many fits.

SciPy's solvers take one problem per call. A law's bootstrap has hundreds, which take a second as one batch.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from nas.pareto.estimate import Noise

Array = NDArray[np.float64]
# From constants [fit, constant] to log losses [fit, row] and their gradients [fit, row, constant].
Curve = Callable[[Array], tuple[Array, Array]]


@dataclass(frozen=True)
class LeastSquares:
    """A fit to log `losses`. These, `weights`, `prior` and `noise` may have a leading axis of fits.

    With `tails`, residuals follow Student's t with so many degrees of freedom, which down-weights outliers.
    """

    curve: Curve
    losses: Array
    weights: Array
    prior: Array
    prior_sd: Array
    noise: Array | float = 0.03
    tails: float | None = None

    def solve(self, start: Array, steps: int = 60) -> Array:
        """Return the MAP constants from each row of `start`, by Levenberg-Marquardt."""
        constants, damping = start.copy(), np.full(len(start), 1e-3)
        fitted, gradients = self.curve(constants)
        cost = self._cost(constants, fitted)
        for _ in range(steps):
            precision = self.robust_weights(fitted) * self.weights / np.square(self.noise)
            weighted = gradients.mT * precision[:, None]
            slope = (weighted @ (self.losses - fitted)[..., None])[..., 0]
            slope += (self.prior - constants) / self.prior_sd**2
            curvature = weighted @ gradients + np.diag(self.prior_sd**-2) * (1 + damping[:, None, None])
            step = np.linalg.solve(curvature, slope[..., None])[..., 0]
            if (step * slope).sum(1).max() < 1e-3:
                break
            with np.errstate(all="ignore"):  # a step that overflows is refused below
                tried, tried_gradients = self.curve(constants + step)
                tried_cost = self._cost(constants + step, tried)
            better = tried_cost < cost
            constants[better] += step[better]
            fitted[better], gradients[better] = tried[better], tried_gradients[better]
            cost[better] = tried_cost[better]
            damping = np.where(better, damping / 3, np.maximum(damping * 6, 1))
        return constants

    def fit(self, guess: Noise) -> tuple[Array, Noise]:
        """Estimate the constants and the noise in turns. `guess` is the prior of the noise."""
        problem, constants = self, self.prior[None]
        for _ in range(25):
            constants = problem.solve(constants)
            fitted, gradients = self.curve(constants)
            weights = problem.robust_weights(fitted)[0] * self.weights
            information = gradients[0].T * weights @ gradients[0] / np.square(problem.noise)
            used = np.trace(np.linalg.solve(information + np.diag(self.prior_sd**-2), information))
            dof = guess.dof + max(self.weights.sum() - used, 0)
            squares = guess.dof * guess.sd**2 + weights @ (self.losses - fitted[0]) ** 2
            before, problem = problem.noise, replace(problem, noise=float(np.sqrt(squares / dof)))
            if np.allclose(problem.noise, before, rtol=0.02, atol=0):
                break
        return problem.solve(constants)[0], Noise(float(problem.noise), max(round(dof), 1))

    def sample_posterior(self, best: Array, noise: Noise, count: int, rng: np.random.Generator) -> Array:
        """Draw constants by randomised MAP: refit with noise added to both the losses and the priors."""
        sd = noise.sd * np.sqrt(noise.dof / rng.chisquare(noise.dof, (count, 1)))
        losses = self.losses + sd * _antithetic(rng, count, len(self.losses)) / np.sqrt(self.weights)
        perturbed = replace(self, losses=losses, prior=self.perturbed_priors(count, rng), noise=sd)
        return perturbed.solve(np.tile(best, (count, 1)), steps=20)

    def perturbed_priors(self, count: int, rng: np.random.Generator) -> Array:
        """Draw prior means, so that a constant which the data do not determine keeps its prior spread."""
        return self.prior + self.prior_sd * _antithetic(rng, count, len(self.prior))

    def robust_weights(self, fitted: Array) -> Array:
        """Return Student's t weights: about 1 for an ordinary row, and near 0 for an outlier."""
        if self.tails is None:
            return np.ones_like(fitted)
        return (self.tails + 1) / (self.tails + ((self.losses - fitted) / self.noise) ** 2)

    def _cost(self, constants: Array, fitted: Array) -> Array:
        squares = ((self.losses - fitted) / self.noise) ** 2
        if self.tails is not None:
            squares = (self.tails + 1) * np.log1p(squares / self.tails)
        return np.asarray(
            (self.weights * squares).sum(1) + (((constants - self.prior) / self.prior_sd) ** 2).sum(1)
        )


def interval(best: Array, draws: Array, margin: Array | float) -> tuple[Array, Array]:
    """Return the central 90% of the draws around `best`, widened in quadrature by `margin`."""
    low, high = np.quantile(draws - best, [0.05, 0.95], axis=0)
    return best - np.hypot(np.minimum(low, 0), margin), best + np.hypot(np.maximum(high, 0), margin)


def _antithetic(rng: np.random.Generator, count: int, size: int) -> Array:
    """Return normal draws in opposite pairs, which reduces the variance of their quantiles."""
    half = rng.standard_normal((count - count // 2, size))
    return np.concatenate([half, -half])[:count]
