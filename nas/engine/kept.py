"""Where trained proxies are kept. Nothing here loads PyTorch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nas.shape import Shape
from nas.units import digest


def weights_path(files: Path, shape: Shape, conditions: Mapping[str, Any], tokens: int, seed: int) -> Path:
    return files / shape.id / f"{digest([conditions, tokens, seed])}.safetensors"


def copies(path: Path) -> list[Path]:
    """The files that hold this run: its own, then those in the folders of other searches."""
    return sorted(path.parents[2].glob(f"*/{path.parent.name}/{path.name}"), key=lambda each: each != path)
