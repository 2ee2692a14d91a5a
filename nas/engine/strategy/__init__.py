"""What a search does next: which shape to start, and which to train further."""

from nas.engine.strategy.problem import Criterion, Observed, Problem, Promote, Step
from nas.engine.strategy.sampler import ShapeSampler
from nas.engine.strategy.strategy import Strategy

__all__ = ["Criterion", "Observed", "Problem", "Promote", "ShapeSampler", "Step", "Strategy"]
