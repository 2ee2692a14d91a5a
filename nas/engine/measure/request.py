"""A request for one measurement, with all that a worker needs to take it."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

from nas.data import Corpus
from nas.engine.fidelity import Fidelity
from nas.engine.measure.checkpoints import Checkpoints, checkpoint_file, proxy_folder, weights_file
from nas.errors import BadInput, working_folder_is_gone
from nas.hardware.cost_model import CostModel
from nas.hardware.devices import Hardware
from nas.hardware.figures import Predicted
from nas.plugins.metric import Metric
from nas.plugins.objectives import Needs
from nas.plugins.pickling import PickledPlugin, describe_failure
from nas.plugins.runtimes import Runtime
from nas.runtimes.pytorch import PyTorch
from nas.settings import Proxy, Serving, conditions_of
from nas.shape import Shape
from nas.training.report import RECIPE_VERSION

open_plugin = lru_cache(maxsize=64)(PickledPlugin.open)


@dataclass(frozen=True)
class RunContext:
    """What all of a search's measurements share.

    Attributes:
        folder: Where the spec's relative paths start.
        reference: The shape that timings, equal FLOPs and equal time are relative to.
        files: The folder for checkpoints. Without one, a worker uses a temporary folder.
        bucket: The S3 URL that such a temporary folder is mirrored to, if any.
        fresh: Reuse no proxy that another search trained.
    """

    folder: Path
    proxy: Proxy
    corpus: Corpus | None
    reference: Shape
    files: Path | None = None
    bucket: str | None = None
    fresh: bool = False

    @property
    def checkpoints(self) -> Checkpoints | None:
        place = self.bucket or self.files
        return Checkpoints(str(place)) if place else None

    def training_conditions(self, fidelity: Fidelity) -> dict[str, Any]:
        """All that changes a trained proxy, except its shape, tokens and seed."""
        conditions = conditions_of(self.proxy) | {"recipe_version": RECIPE_VERSION}
        if self.proxy.equal != "tokens":
            conditions["anchor"] = self.reference.id
        # A ladder's step at full size is the same run as that of a search with no proxy.params.
        shrinking = fidelity.shrinking
        if shrinking is not None and (shrinking.factor != 1 or self.reference.positions):
            conditions["shrinking"] = shrinking.factor
        if self.corpus is not None:
            conditions["data"] = self.corpus.fingerprint
        return conditions


@dataclass(frozen=True)
class BoundObjective:
    """An objective bound to one search's options, serving settings and resources.

    Attributes:
        source: The source of its results, unless they name their own.
        trains: It trains a proxy for as long as it is told, and so is measured at several fidelities.
        fidelities: Those at which it is measured. Only results at the last one are compared.
        resources: What it asks of Ray. Empty if it needs no worker.
        alone: No other measurement may run on the machine meanwhile.
        required: The further values that the search reads from its results.
        hardware: On a cluster, the kind of device that it times, and the conditions that a node must have.
        allowance: A model of more bytes than this is timed through a stand-in.
        runtime: The class of the serving runtime, if the objective calls it.
        modelled: The cost model's device: `serving.hardware`, or one that stands for the device that times.
        prediction: The cost model's method that gives its value or, if it is measured, screens shapes.
        charge: The share of its time that counts as compute: below 1 if the plan has it share a GPU.
        trusted: It is a built-in count or prediction, which cannot hang, and so needs no sandbox.
    """

    metric: Metric
    plugin: PickledPlugin
    needs: Needs
    source: str
    trains: bool
    fidelities: Sequence[Fidelity]
    timeout: float | None
    resources: Mapping[str, float]
    alone: bool
    options: Mapping[str, Any]
    serving: Serving
    required: frozenset[str]
    hardware: tuple[str, Mapping[str, str]] | None = None
    allowance: int | None = None
    runtime: PickledPlugin | None = None
    modelled: Hardware | None = None
    prediction: Predicted | None = None
    charge: float = 1.0
    trusted: bool = False

    @property
    def name(self) -> str:
        return self.metric.name

    @property
    def full_fidelity(self) -> Fidelity:
        return self.fidelities[-1]

    def load_runtime(self) -> Runtime:
        """The runtime that builds its models. That is PyTorch, unless it calls the serving runtime."""
        return shared_runtime(open_plugin(self.runtime) if self.runtime else PyTorch, self.serving)

    def load_cost_model(self) -> CostModel:
        assert self.modelled is not None
        return CostModel(self.modelled, self.load_runtime())


@lru_cache(maxsize=16)
def shared_runtime(cls: type[Runtime], serving: Serving) -> Runtime:
    """One instance per process, so that objectives share its libraries and its reference model."""
    return cls(serving)


@dataclass(frozen=True)
class Request:
    """`deadline` is the most seconds for building or training the model, and for a call with no timeout."""

    context: RunContext
    objective: BoundObjective
    shape: Shape
    fidelity: Fidelity
    seed: int
    deadline: float | None = None

    @property
    def proxy_files(self) -> list[str]:
        """Within the search's files: the weights and the checkpoint of any trained proxy."""
        if self.objective.needs != "trained":
            return []
        own = self.objective.metric.conditions_for(self.shape)
        conditions = self.context.training_conditions(self.fidelity) | own
        return [
            weights_file(self.shape, conditions, self.fidelity.tokens, self.seed),
            checkpoint_file(self.shape, conditions, self.seed),
        ]

    @property
    def folders(self) -> list[str]:
        """Within the search's files: the objective's working folder, and that of any trained proxy."""
        metric = self.objective.metric
        proxy = [proxy_folder(self.shape, self.seed)] if self.objective.needs == "trained" else []
        setup = "-".join([metric.setup, *metric.conditions_for(self.shape).values()])
        return [f"{self.shape.id}/{metric.name}-{setup}-{self.seed}", *proxy]


@contextmanager
def within(folder: Path) -> Iterator[None]:
    """Run plug-in code in the spec's folder, if it is still there, with its prints on standard error."""
    with _chdir(folder) if folder.is_dir() else nullcontext(), redirect_stdout(sys.stderr):
        yield


@contextmanager
def running_plugin(folder: Path, prefix: str = "") -> Iterator[None]:
    """As `within`, while a search is planned: a failure is then bad input, described after the `prefix`."""
    with within(folder):
        try:
            yield
        except BadInput:
            raise
        except Exception as error:
            raise BadInput(f"{prefix}{describe_failure(error)}") from error


def preload_torch() -> None:
    """If the working folder was deleted, load PyTorch from another. MKL would end the process."""
    if working_folder_is_gone():
        with _chdir(Path("/")):
            import_module("torch._dynamo")  # which PyTorch loads late, and which asks for the folder too


@contextmanager
def _chdir(folder: Path) -> Iterator[None]:
    """As `contextlib.chdir`, which cannot go back to a folder that was deleted or moved."""
    before = os.open(os.curdir, getattr(os, "O_PATH", os.O_RDONLY))
    try:
        os.chdir(folder)
        yield
    finally:
        os.chdir(before)
        os.close(before)
