"""Effective rank (Roy and Vetterli, 2007)."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def effective_rank(singular_values: NDArray[Any]) -> float:
    """The exponential of the entropy of the values' shares: k if k of them are equal and the rest zero."""
    positive = singular_values[singular_values > 0].astype(float)
    if not len(positive):
        return 0.0
    shares = positive / positive.sum()
    return float(np.exp(-shares @ np.log(shares)))
