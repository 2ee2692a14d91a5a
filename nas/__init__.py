"""Search for the transformer shapes that are not beaten on loss, latency and KV-cache size.

Names are imported on first use, so that queries never load PyTorch or Ray.
"""

from typing import TYPE_CHECKING

from nas.lazy import exports

if TYPE_CHECKING:
    from nas import data as data
    from nas import export as export
    from nas import model as model
    from nas import shape as shape
    from nas import testing as testing
    from nas import text as text
    from nas import training as training
    from nas import units as units
    from nas.advice.advise import advise as advise
    from nas.advice.types import Advice as Advice
    from nas.advice.types import Suggestion as Suggestion
    from nas.client.api import delete as delete
    from nas.client.api import dry_run as dry_run
    from nas.client.api import list_objectives as list_objectives
    from nas.client.api import list_runtimes as list_runtimes
    from nas.client.api import list_spaces as list_spaces
    from nas.client.api import load as load
    from nas.client.api import load_runtime as load_runtime
    from nas.client.api import resume as resume
    from nas.client.api import search as search
    from nas.client.api import searches as searches
    from nas.client.api import time_shapes as time_shapes
    from nas.client.hardware import calibrate as calibrate
    from nas.client.hardware import list_hardware as list_hardware
    from nas.client.hardware import load_cost_model as load_cost_model
    from nas.client.search import Search as Search
    from nas.engine.events import Progress as Progress
    from nas.errors import BadInput as BadInput
    from nas.errors import Busy as Busy
    from nas.errors import Infeasible as Infeasible
    from nas.errors import NasError as NasError
    from nas.errors import NoMatch as NoMatch
    from nas.errors import NotFound as NotFound
    from nas.errors import StillRunning as StillRunning
    from nas.errors import Taken as Taken
    from nas.errors import Unreachable as Unreachable
    from nas.hardware.cost_model import CostModel as CostModel
    from nas.hardware.figures import Figure as Figure
    from nas.hardware.figures import Prediction as Prediction
    from nas.hardware.roofline import Roofline as Roofline
    from nas.pareto.estimate import Difference as Difference
    from nas.pareto.estimate import Estimate as Estimate
    from nas.plugins import Budget as Budget
    from nas.plugins import Candidate as Candidate
    from nas.plugins import Choice as Choice
    from nas.plugins import Knob as Knob
    from nas.plugins import Measurement as Measurement
    from nas.plugins import Objective as Objective
    from nas.plugins import Range as Range
    from nas.plugins import Runtime as Runtime
    from nas.plugins import Space as Space
    from nas.plugins import objective as objective
    from nas.plugins import runtime as runtime
    from nas.plugins import space as space
    from nas.results.compare import Comparison as Comparison
    from nas.results.types import Check as Check
    from nas.results.types import Trial as Trial
    from nas.results.types import Trials as Trials
    from nas.sampler import ShapeSampler as ShapeSampler
    from nas.scaling import Law as Law
    from nas.scaling import Saving as Saving
    from nas.scaling import Savings as Savings
    from nas.scaling import fit as fit
    from nas.scaling import predict as predict
    from nas.settings import Proxy as Proxy
    from nas.settings import Serving as Serving
    from nas.shape import Layer as Layer
    from nas.shape import Shape as Shape
    from nas.shape import explain as explain
    from nas.shape import load_shape as load_shape
    from nas.spec import Spec as Spec
else:
    __getattr__, __dir__, __all__ = exports(__name__, __file__)
