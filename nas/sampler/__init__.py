"""Multi-objective, multi-fidelity Bayesian optimisation over shapes, and the Optuna study of a search."""

from nas.sampler.priors import loss_prior
from nas.sampler.problem import Criterion, Forecast, Observed, Problem, Promote
from nas.sampler.sampler import ShapeSampler
from nas.sampler.study import Strategy

__all__ = [
    "Criterion",
    "Forecast",
    "Observed",
    "Problem",
    "Promote",
    "ShapeSampler",
    "Strategy",
    "loss_prior",
]
