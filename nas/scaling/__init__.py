"""The prior and the estimator of full-size loss, and scaling laws. Nothing here trains or stores."""

from nas.scaling.fitting import fit
from nas.scaling.ladder import Point, Target, extrapolate_ladder
from nas.scaling.law import Law, predict
from nas.scaling.savings import Saving, Savings, Size, savings_at_equal_loss

__all__ = [
    "Law",
    "Point",
    "Saving",
    "Savings",
    "Size",
    "Target",
    "extrapolate_ladder",
    "fit",
    "predict",
    "savings_at_equal_loss",
]
