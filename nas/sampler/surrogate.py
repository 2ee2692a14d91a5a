"""A Gaussian process for one metric, over shapes and rungs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import minimize
from sklearn.gaussian_process import GaussianProcessRegressor

from nas.sampler.features import Array
from nas.sampler.kernel import RungKernel, prior

# Hyperparameters are fitted again when the readings have grown by this factor, on at most so many.
REFIT_GROWTH = 1.2
REFIT_ROWS = 100
# The spread that is assumed until two readings differ.
FIRST_SPREAD = 0.5


class Prediction(NamedTuple):
    """A last-rung reading's mean and deviation, and how far a reading at each earlier rung would move it."""

    mean: Array
    deviation: Array
    revealed: Array


class Surrogate:
    def __init__(self, rungs: Sequence[int], steady: bool = False) -> None:
        self._steady = steady
        self._shortfalls = np.log(rungs[-1] / np.array(rungs))
        self._logs: Array | None = None
        self._refit_at = 0.0

    def predict(self, features: Array, rungs: Sequence[int], values: Array, targets: Array) -> Prediction:
        """What `targets` will read, given that `features` read `values` at the rungs of these indices."""
        if not len(values):
            nothing = np.zeros((len(self._shortfalls) - 1, len(targets)))
            return Prediction(np.zeros(len(targets)), np.full(len(targets), FIRST_SPREAD), nothing)
        rung_of = np.array(rungs)
        levels = {rung: values[rung_of == rung].mean() for rung in set(rungs)}
        centred = values - [levels[rung] for rung in rungs]
        unit = np.sqrt(np.square(centred).sum() / max(len(values) - len(levels), 1))
        if unit <= 1e-9 * np.abs(values).max():
            unit = FIRST_SPREAD
        process = self._fit(np.column_stack([features, self._shortfalls[rung_of]]), centred / unit)
        mean, deviation, revealed = self._posterior(process, targets)
        return Prediction(levels[max(levels)] + unit * mean, unit * deviation, unit * revealed)

    def _fit(self, rows: Array, values: Array) -> GaussianProcessRegressor:
        mean, deviation = prior(rows.shape[1] - 1, self._steady)

        def most_probable(
            unlikelihood: Callable[[Array], tuple[float, Array]], start: Array, bounds: Array
        ) -> tuple[Array, float]:
            def improbability(logs: Array) -> tuple[float, Array]:
                value, gradient = unlikelihood(logs)
                scores = (logs - mean) / deviation
                return value + float(scores @ scores) / 2, gradient + scores / deviation

            options = {"maxfun": 25, "ftol": 1e-3}
            found = minimize(improbability, start, jac=True, bounds=bounds, options=options)
            return found.x, found.fun

        if self._logs is None or len(values) >= self._refit_at:
            some = np.linspace(0, len(values) - 1, min(len(values), REFIT_ROWS)).astype(int)
            kernel = RungKernel(mean if self._logs is None else self._logs)
            fitted = GaussianProcessRegressor(kernel, optimizer=most_probable).fit(rows[some], values[some])
            self._logs, self._refit_at = fitted.kernel_.theta, REFIT_GROWTH * len(values)
        return GaussianProcessRegressor(RungKernel(self._logs), optimizer=None).fit(rows, values)

    def _posterior(self, process: GaussianProcessRegressor, targets: Array) -> Prediction:
        # `predict` gives all covariances or none, and only those between one shape's rungs are needed.
        kernel, seen = process.kernel_, process.X_train_

        def against(shortfall: float) -> tuple[Array, Array, Array]:
            rows = np.column_stack([targets, np.full(len(targets), shortfall)])
            cross = kernel(rows, seen)
            explained = solve_triangular(process.L_, cross.T, lower=True, check_finite=False)
            # An unknown level moves all shapes alike, so it counts only once some shape has a reading there.
            total = (
                kernel.diag(rows) if shortfall in seen[:, -1] else kernel.within(targets, *[shortfall] * 2)
            )
            return cross, explained, np.maximum(total - np.square(explained).sum(axis=0), 1e-12)

        cross, final, variance = against(0.0)
        revealed = np.zeros((len(self._shortfalls) - 1, len(targets)))
        for rung, shortfall in enumerate(self._shortfalls[:-1]):
            _, early, early_variance = against(shortfall)
            shared = kernel.within(targets, shortfall, 0.0) - (early * final).sum(axis=0)
            revealed[rung] = np.minimum(np.abs(shared) / np.sqrt(early_variance), np.sqrt(variance))
        return Prediction(cross @ process.alpha_, np.sqrt(variance), revealed)
