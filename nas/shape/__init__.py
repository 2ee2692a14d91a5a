"""Architectures as plain data with exact counts. Nothing here loads PyTorch."""

from nas.shape.counts import Params
from nas.shape.explanation import Explanation, explain
from nas.shape.hf_export import hf_config
from nas.shape.hf_import import from_hf_config
from nas.shape.loading import load_shape
from nas.shape.presets import PRESETS
from nas.shape.schedules import MIN_DEPTH, SCHEDULES, scheduled_widths
from nas.shape.shape import MAX_LAYERS, Layer, Shape
from nas.shape.sizing import Sizing

__all__ = [
    "MAX_LAYERS",
    "MIN_DEPTH",
    "PRESETS",
    "SCHEDULES",
    "Explanation",
    "Layer",
    "Params",
    "Shape",
    "Sizing",
    "explain",
    "from_hf_config",
    "hf_config",
    "load_shape",
    "scheduled_widths",
]
