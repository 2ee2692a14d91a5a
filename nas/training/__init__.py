"""Proxy training. The exports are lazy, so that `nas.training.report` can be read without PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nas.training.report import RECIPE_VERSION, TrainingReport

if TYPE_CHECKING:
    from nas.training.basis import training_throughput
    from nas.training.loop import fit
    from nas.training.recipes import new_model
    from nas.training.run import train

__all__ = ["RECIPE_VERSION", "TrainingReport", "fit", "new_model", "train", "training_throughput"]

_HOMES = {"fit": "loop", "new_model": "recipes", "train": "run", "training_throughput": "basis"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
