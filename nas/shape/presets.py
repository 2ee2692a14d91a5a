"""Well-known models, from the configs in presets.toml."""

import math
import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from nas.shape.huggingface import from_hf_config
from nas.shape.shape import Shape
from nas.units import format_count


def _configs() -> dict[str, dict[str, Any]]:
    configs: dict[str, dict[str, Any]] = {}
    for name, table in tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8")).items():
        earlier = configs[table.pop("like")] if "like" in table else {}
        configs[name] = earlier | {key: None if value == "none" else value for key, value in table.items()}
    return configs


PRESET_CONFIGS: Mapping[str, Mapping[str, Any]] = _configs()
PRESETS: Mapping[str, Shape] = {name: from_hf_config(config) for name, config in PRESET_CONFIGS.items()}


def nearest_presets(shape: Shape) -> list[str]:
    """The names of those of the shape's own generation, the nearest in size, depth and width first."""
    own, places = _place(shape), _places(shape.family, shape.hybrid)
    return sorted(places, key=lambda name: math.dist(places[name], own))


@cache
def _places(family: str, hybrids: bool) -> dict[str, list[float]]:
    """GPT-2 and its kind are offered only to a shape of their family, and hybrids only to a hybrid."""
    return {
        name: _place(known)
        for name, known in PRESETS.items()
        if known.family in (family, "llama") and (hybrids or not known.hybrid)
    }


def _place(shape: Shape) -> list[float]:
    size = shape.params.non_embedding
    return [
        math.log(value) for value in (size, size / (size - shape.params.idle), shape.depth, shape.mean_width)
    ]


def describe_preset(name: str) -> str:
    """Such as `gpt2 (12 x 768, 124M)`."""
    known = PRESETS[name]
    return f"{name} ({known.depth} x {known.d_model}, {format_count(known.params.total)})"
