"""Architectures as plain data with exact counts. Nothing here loads PyTorch."""

from nas.shape.counts import Params
from nas.shape.shape import MAX_LAYERS, Layer, Shape

__all__ = ["MAX_LAYERS", "Layer", "Params", "Shape"]
