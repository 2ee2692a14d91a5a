"""A module beside the plug-in. A fingerprint covers all of this file, and where its imports are defined."""

import random

from nas import BadInput, Layer, Serving, Shape
from nas.shape import hf_config
from nas.text import read_json
from nas.units import parse_count

__all__ = ["BadInput", "Layer", "Serving", "Shape", "hf_config", "law", "noise", "parse_count", "read_json"]


def law(params, tokens, depth):
    return 1.5 + 20 / params**0.3 + 30 / tokens**0.33 + 0.2 / depth


def noise(deviation, *seed):
    return random.Random(repr(seed)).gauss(0, deviation)
