"""Search for the transformer shapes that are not beaten on loss, latency and KV-cache size.

Names are imported on first use, so that queries never load PyTorch or Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nas import testing as testing
    from nas.client import Check as Check
    from nas.client import Search as Search
    from nas.client import Trial as Trial
    from nas.client import Trials as Trials
    from nas.client import delete as delete
    from nas.client import dry_run as dry_run
    from nas.client import list_objectives as list_objectives
    from nas.client import list_spaces as list_spaces
    from nas.client import load as load
    from nas.client import resume as resume
    from nas.client import search as search
    from nas.client import searches as searches
    from nas.client import time_shapes as time_shapes
    from nas.client.advice import Advice as Advice
    from nas.client.advice import advise as advise
    from nas.engine.strategy import ShapeSampler as ShapeSampler
    from nas.errors import BadInput as BadInput
    from nas.errors import Infeasible as Infeasible
    from nas.errors import NasError as NasError
    from nas.errors import NoMatch as NoMatch
    from nas.errors import StillRunning as StillRunning
    from nas.plugins import Budget as Budget
    from nas.plugins import Candidate as Candidate
    from nas.plugins import Choice as Choice
    from nas.plugins import Knob as Knob
    from nas.plugins import Measurement as Measurement
    from nas.plugins import Objective as Objective
    from nas.plugins import Range as Range
    from nas.plugins import Space as Space
    from nas.plugins import objective as objective
    from nas.plugins import space as space
    from nas.scaling import Law as Law
    from nas.scaling import fit as fit
    from nas.scaling import predict as predict
    from nas.settings import Proxy as Proxy
    from nas.settings import Serving as Serving
    from nas.shape import Layer as Layer
    from nas.shape import Shape as Shape
    from nas.shape import explain as explain
    from nas.shape import load_shape as load_shape
    from nas.spec import Spec as Spec

_EXPORTS = {
    "nas.client": [
        "Check",
        "Search",
        "Trial",
        "Trials",
        "delete",
        "dry_run",
        "list_objectives",
        "list_spaces",
        "load",
        "resume",
        "search",
        "searches",
        "time_shapes",
    ],
    "nas.engine.strategy": ["ShapeSampler"],
    "nas.errors": ["BadInput", "Infeasible", "NasError", "NoMatch", "StillRunning"],
    "nas.plugins": [
        "Budget",
        "Candidate",
        "Choice",
        "Knob",
        "Measurement",
        "Objective",
        "Range",
        "Space",
        "objective",
        "space",
    ],
    "nas.client.advice": ["Advice", "advise"],
    "nas.scaling": ["Law", "fit", "predict"],
    "nas.settings": ["Proxy", "Serving"],
    "nas.shape": ["Layer", "Shape", "explain", "load_shape"],
    "nas.spec": ["Spec"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "testing":
        return import_module("nas.testing")
    if name not in _HOMES:
        raise AttributeError(f"module 'nas' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
