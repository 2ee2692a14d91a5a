"""The Gemstones runs (McLeish et al., arXiv 2502.06857): their shapes, size classes and losses."""

import csv
from dataclasses import dataclass
from pathlib import Path

from nas.shape import Layer, Shape

# The largest total of each size class.
CLASSES = {"50M": 80e6, "100M": 200e6, "500M": 700e6, "1B": 1.5e9, "2B": 3e9}


@dataclass(frozen=True)
class Model:
    shape: Shape
    losses: dict[int, float]  # by tokens

    @property
    def name(self) -> str:
        return f"{self.shape.depth}x{self.shape.d_model}"

    @property
    def size_class(self) -> str:
        return next(name for name, most in CLASSES.items() if self.shape.params.total < most)


def gemstone(depth: int, width: int) -> Shape:
    heads = width // 128
    return Shape(vocab=50_304, d_model=width, layers=(Layer(width, 4 * width, heads, heads // 2),) * depth)


def read_classes(path: Path) -> dict[str, list[Model]]:
    """The models of each size class, from shallow to deep."""
    curves: dict[tuple[int, int], dict[int, float]] = {}
    for row in csv.DictReader(path.read_text().splitlines()):
        curves.setdefault((int(row["depth"]), int(row["width"])), {})[int(row["tokens"])] = float(row["loss"])
    models = [Model(gemstone(*sizes), losses) for sizes, losses in sorted(curves.items())]
    return {name: [model for model in models if model.size_class == name] for name in CLASSES}


def middle(models: list[Model]) -> Model:
    return models[len(models) // 2]
