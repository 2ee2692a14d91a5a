"""Fit the constants of the full-size estimator, and write nas/scaling/published.json.

    python benchmarks/full_size_fit.py GEMSTONES.csv ROUTING.csv

full_size.py calls the same functions with one size class left out.
"""

import argparse
import csv
import json
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, replace
from pathlib import Path

import gemstone_proxies
import numpy as np
from gemstones import Model, middle, read_classes
from scipy.optimize import least_squares, minimize

from nas.scaling.estimator import LossEstimator
from nas.scaling.evidence import ProxyRun
from nas.scaling.prior import Prior
from nas.scaling.published import CONSTANTS, Published
from nas.settings import Proxy

Classes = Mapping[str, list[Model]]

CONTEXT = 2048
# The positions of the checkpoints that are fitted: about evenly spaced in log tokens, from 2B to 350B.
CHECKPOINTS = (0, 1, 2, 4, 6, 9, 14, 19, 29, 39, 59, 79, 119, 174)
# Users need differences between shapes. What all shapes of a class have in common counts by this factor.
LEVEL_WEIGHT = 0.3
# The law's constants: where a fit starts, and the deviation of a weak prior around that.
LAW = {
    "floor": (1.65, 1.65),
    "by_size": (-0.5, 1),
    "size_power": (0.3, 0.3),
    "by_tokens": (-1.2, 1),
    "tokens_power": (0.5, 0.5),
    "softness": (1.35, 1.35),
    "tilt": (0, 0.03),
    "curvature": (0, 0.03),
    "tilt_by_size": (0, 0.03),
    "tilt_early": (0, 0.03),
}
ERROR = {"aspect": 0.2, "size": 0.4, "own": 0.1, "share": 0.15, "early_tokens": 6e9}
BIAS = {"by_size": 0.7, "by_length": 0.7, "own": 0.3}
SLOPES = ("aspect_slope", "narrow")
LEARNED_ROUTERS = ("Dense", "S-Base", "RL-R")


def fit_law(classes: Classes, fixed: Mapping[str, float] | None = None) -> Published:
    """The law and its slope in tokens. Constants in `fixed` keep that value, which gives simpler forms."""
    rows, fixed = [], fixed or {}
    for number, models in enumerate(classes.values()):
        for model in models:
            shape, curve = model.shape, sorted(model.losses.items())
            for place in CHECKPOINTS:
                rows.append(
                    [shape.aspect_ratio, shape.params.total, *curve[place], 1000 * number + place + 1]
                )
    table = np.array(rows)
    aspect, params, tokens, losses, _ = np.log(table).T
    group = np.unique(table[:, 4], return_inverse=True)[1]
    ranges = {
        name: [column.min(), column.max()]
        for name, column in zip(("params", "tokens"), table.T[1:], strict=False)
    }
    published = Published(law=(), slope=(), experts=(1, 0), error=ERROR, proxies={}, **ranges)
    noise = 0.0036 * np.hypot(1, 5e9 / table[:, 2])  # early checkpoints are far noisier
    start, sd = np.array([(fixed[name], 1e-6) if name in fixed else prior for name, prior in LAW.items()]).T

    def residuals(scores: np.ndarray) -> np.ndarray:
        errors = replace(published, law=start + sd * scores).log_loss(aspect, params, tokens) - losses
        level = (np.bincount(group, errors) / np.bincount(group))[group]
        return np.concatenate([(errors - (1 - LEVEL_WEIGHT) * level) / noise, scores])

    law = start + sd * least_squares(residuals, np.zeros(len(LAW)), loss="soft_l1").x

    # From each checkpoint from 6B tokens on to one of about three times as many.
    by_model = np.column_stack([params, tokens, losses]).reshape(-1, len(CHECKPOINTS), 3)
    first, last = by_model[:, 2:-3].reshape(-1, 3).T, by_model[:, 5:].reshape(-1, 3).T
    slopes = (first[2] - last[2]) / (last[1] - first[1])

    def slope_errors(slope: np.ndarray) -> np.ndarray:
        return np.log(
            replace(published, slope=slope).token_slope(first[0], (first[1] + last[1]) / 2) / slopes
        )

    slope = least_squares(slope_errors, np.zeros(3), loss="soft_l1", f_scale=0.1).x
    return replace(published, law=law.tolist(), slope=slope.tolist())


def without(classes: Classes, name: str) -> Classes:
    return {other: models for other, models in classes.items() if other != name}


def real_gaps(models: list[Model], baseline: Model, tokens: int) -> np.ndarray:
    """In % of the baseline's loss."""
    return np.array([100 * (model.losses[tokens] / baseline.losses[tokens] - 1) for model in models])


def _best(cost: Callable[[dict[str, float]], float], start: Mapping[str, float], free: Collection[str] = ()):
    """The MAP constants, under log-normal priors around `start`. The `free` ones may have either sign."""

    def constants(scores: np.ndarray) -> dict[str, float]:
        positive = {
            name: value * math.exp(score) for (name, value), score in zip(start.items(), scores, strict=False)
        }
        return positive | {
            name: 2 * float(score) for name, score in zip(free, scores[len(start) :], strict=True)
        }

    def posterior(scores: np.ndarray) -> float:
        return cost(constants(scores)) + scores @ scores / 2

    found = minimize(posterior, np.zeros(len(start) + len(free)), method="L-BFGS-B", options={"ftol": 1e-3})
    return constants(found.x)


def fit_error(classes: Classes) -> dict[str, float]:
    """The prior's error, from how far off the law is on each class when it is fitted without that one."""
    cases = []
    for name, models in classes.items():
        published, baseline = fit_law(without(classes, name)), middle(models)
        others = [model for model in models if model is not baseline]
        for tokens in np.take(sorted(baseline.losses), CHECKPOINTS[::3] + CHECKPOINTS[-1:]).tolist():
            estimator = LossEstimator(baseline.shape, tokens, CONTEXT, Prior(published))
            shapes = [model.shape for model in others]
            errors = real_gaps(others, baseline, tokens) - estimator.predict(shapes)[0]
            cases.append((published, estimator.target, shapes, errors))

    def cost(error: dict[str, float]) -> float:
        total = 0.0
        for published, target, shapes, errors in cases:
            covariance = LossEstimator(*target, Prior(replace(published, error=error))).covariance(shapes)
            total += errors @ np.linalg.solve(covariance, errors) + np.linalg.slogdet(covariance)[1]
        return total / 2 / 2  # the checkpoints of one model are correlated, so each counts half

    return _best(cost, ERROR)


def proxy_runs(models: list[Model], sizes: Collection[int], lengths: Collection[int]) -> list[ProxyRun]:
    """The stored proxy runs of one class."""
    losses, runs = gemstone_proxies.losses(), []
    for size in sizes:
        shrinking = gemstone_proxies.shrinking(models, size)
        for model in models:
            for tokens in lengths:
                if loss := losses.get(gemstone_proxies.Run(model.name, size, tokens)):
                    runs.append(
                        ProxyRun(shrinking(model.shape), shrinking.factor, tokens, Proxy.context, loss)
                    )
    return runs


def fit_proxies(classes: Classes, published: Published) -> dict[str, float]:
    """The proxies' bias, from how they depart from a law that has seen their targets' real losses."""
    cases = [
        (middle(models), proxy_runs(models, gemstone_proxies.SIZES, gemstone_proxies.LENGTHS))
        for models in classes.values()
    ]

    def cost(proxies: dict[str, float]) -> float:
        prior = Prior(replace(published, proxies=proxies))
        return -sum(
            LossEstimator(baseline.shape, max(baseline.losses), CONTEXT, prior, runs).log_likelihood
            for baseline, runs in cases
        )

    return _best(cost, BIAS, SLOPES)


def read_routing(path: Path) -> np.ndarray:
    """Rows of the dense model's size, the active and the total non-embedding parameters, and the loss."""
    rows = []
    for run in csv.DictReader(path.read_text().splitlines()):
        if run["router"] in LEARNED_ROUTERS:
            total, dense = float(run["non_embedding_params"]), float(run["active_non_embedding_params"])
            experts, active = int(run["experts"]), int(run["active_experts"])
            # The table's active count is that of one expert at the usual d_ff.
            used = total if experts == 1 else dense + (active - 1) * (total - dense) / (experts - 1)
            rows.append([dense, used, total, float(run["loss"])])
    return np.array(rows)


def routed_loss(constants: np.ndarray, runs: np.ndarray) -> np.ndarray:
    floor, factor, exponent, power, saturation = constants
    sparsity = np.log(runs[:, 2] / runs[:, 1])
    size = np.log(runs[:, 1] / 1e8) + power * sparsity / (1 + saturation * sparsity)
    return floor + factor * np.exp(-exponent * size)


def fit_routing(runs: np.ndarray) -> np.ndarray:
    """The constants of `routed_loss`. The last two are those of `Published.effective_size`."""

    def residuals(constants: np.ndarray) -> np.ndarray:
        return np.log(routed_loss(constants, runs) / runs[:, 3]) / 0.005

    return least_squares(residuals, [1.5, 1.2, 0.25, 0.5, 0], loss="soft_l1").x


def fit_gemstones(classes: Classes) -> Published:
    """All constants but those of experts."""
    published = replace(fit_law(classes), error=fit_error(classes))
    return replace(published, proxies=fit_proxies(classes, published))


def _rounded(value):
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    return list(map(_rounded, value)) if isinstance(value, list) else float(f"{value:.4g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("gemstones", type=Path)
    parser.add_argument("routing", type=Path)
    arguments = parser.parse_args()
    experts = fit_routing(read_routing(arguments.routing))[3:].tolist()
    published = replace(fit_gemstones(read_classes(arguments.gemstones)), experts=experts)
    lines = (f' "{key}": {json.dumps(value)}' for key, value in _rounded(asdict(published)).items())
    CONSTANTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(CONSTANTS.read_text())


if __name__ == "__main__":
    main()
