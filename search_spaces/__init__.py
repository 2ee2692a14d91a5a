"""The built-in search spaces, to build on or to give to `nas.ShapeSampler`."""

from .aspect import Aspect
from .ff_trade import FFTrade
from .moe import MixtureOfExperts
from .width_schedule import WidthSchedule

__all__ = ["Aspect", "FFTrade", "MixtureOfExperts", "WidthSchedule"]
