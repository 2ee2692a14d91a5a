"""Multi-objective, multi-fidelity Bayesian optimisation over shapes, and the Optuna study of a search.

Planning needs only the problem, so Optuna and scikit-learn are imported on first use.
"""

from typing import TYPE_CHECKING

from nas.lazy import exports

if TYPE_CHECKING:
    from nas.sampler.priors import loss_prior as loss_prior
    from nas.sampler.problem import Criterion as Criterion
    from nas.sampler.problem import Forecast as Forecast
    from nas.sampler.problem import Observed as Observed
    from nas.sampler.problem import Problem as Problem
    from nas.sampler.problem import Promote as Promote
    from nas.sampler.sampler import ShapeSampler as ShapeSampler
    from nas.sampler.study import Strategy as Strategy
else:
    __getattr__, __dir__, __all__ = exports(__name__, __file__)
