"""What a search does next: which shape to start, and which to train further."""

from nas.sampler.problem import Criterion, Observed, Problem, Promote, Step
from nas.sampler.sampler import ShapeSampler
from nas.sampler.strategy import Strategy

__all__ = ["Criterion", "Observed", "Problem", "Promote", "ShapeSampler", "Step", "Strategy"]
