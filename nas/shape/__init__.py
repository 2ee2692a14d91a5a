"""Architectures as plain data with exact counts. Nothing here loads PyTorch."""

from nas.shape.explanation import Explanation, explain
from nas.shape.huggingface import from_hf_config, hf_config
from nas.shape.layer import MAX_LAYERS, MAX_SIZE, Layer
from nas.shape.loading import ImportedShape, import_shape, load_shape
from nas.shape.patterns import global_share, patterned
from nas.shape.presets import PRESETS
from nas.shape.schedules import MIN_DEPTH, SCHEDULES, scheduled_widths
from nas.shape.shape import Params, Shape
from nas.shape.shrinking import scale_windows
from nas.shape.sizing import Sizing

__all__ = [
    "MAX_LAYERS",
    "MAX_SIZE",
    "MIN_DEPTH",
    "PRESETS",
    "SCHEDULES",
    "Explanation",
    "ImportedShape",
    "Layer",
    "Params",
    "Shape",
    "Sizing",
    "explain",
    "from_hf_config",
    "global_share",
    "hf_config",
    "import_shape",
    "load_shape",
    "patterned",
    "scale_windows",
    "scheduled_widths",
]
