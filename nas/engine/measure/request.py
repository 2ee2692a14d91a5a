"""A request for one measurement, with all that a worker needs to take it."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nas.data import Corpus
from nas.engine.measure.checkpoints import proxy_folder
from nas.plugins.metric import Metric
from nas.plugins.objectives import Needs
from nas.plugins.pickling import PickledPlugin
from nas.settings import Proxy, Serving, conditions_of
from nas.shape import Shape
from nas.shape.shrinking import Shrinking
from nas.training.report import RECIPE_VERSION


@dataclass(frozen=True)
class RunContext:
    """What all of a search's measurements share. `reference` is what timings and budgets are relative to.

    `files` is the folder for checkpoints. Without one, a worker lends its own, mirrored to any `bucket`.
    """

    folder: Path
    proxy: Proxy
    tokens: int
    corpus: Corpus | None
    vocab: int | None
    reference: Shape
    files: Path | None = None
    bucket: str | None = None
    fresh: bool = False
    shrinking: Shrinking | None = None

    def proxy_shape(self, shape: Shape) -> Shape:
        if self.shrinking is not None:
            return self.shrinking(shape)
        return shape if self.vocab is None else replace(shape, vocab=self.vocab)

    def shrinking_to(self, params: int) -> Shrinking:
        """The rule that gives the reference's proxy about so many parameters."""
        return Shrinking.to(params, self.reference, self.vocab or self.reference.vocab, self.proxy.context)

    @property
    def training_conditions(self) -> dict[str, Any]:
        """All that changes a trained proxy, but for its shape, tokens and seed."""
        conditions = conditions_of(self.proxy) | {"recipe_version": RECIPE_VERSION}
        if self.proxy.equal != "tokens":
            conditions["anchor"] = self.reference.id
        # A ladder's step at full size is the same run as that of a search with no proxy.params.
        if self.shrinking is not None and (self.shrinking.factor != 1 or self.reference.positions):
            conditions["shrinking"] = self.shrinking.factor
        return conditions | ({} if self.corpus is None else {"data": self.corpus.fingerprint})


@dataclass(frozen=True)
class BoundObjective:
    """An objective with its options, serving settings and resources settled.

    `required` are the further values that the search reads from it. One that runs `alone` shares
    the machine with no other measurement. On a cluster, `hardware` is the kind of device that it times,
    with the conditions that a node must have. A model of more bytes than `allowance` gets a stand-in.
    One with its own `shrinking` measures a step of the ladder.
    """

    metric: Metric
    parcel: PickledPlugin
    needs: Needs
    source: str
    fidelity: bool
    timeout: float | None
    resources: Mapping[str, float]
    alone: bool
    options: Mapping[str, Any]
    serving: Serving
    required: frozenset[str]
    hardware: tuple[str, Mapping[str, str]] | None = None
    allowance: int | None = None
    shrinking: Shrinking | None = None

    @property
    def name(self) -> str:
        return self.metric.name


@dataclass(frozen=True)
class Request:
    """`limit` is the most seconds for building or training the model, and for a call with no timeout."""

    setting: RunContext
    instrument: BoundObjective
    shape: Shape
    tokens: int | None
    seed: int
    limit: float | None = None

    @property
    def folders(self) -> list[str]:
        """Within the search's files: the objective's working folder, and that of any trained proxy."""
        metric = self.instrument.metric
        proxy = [proxy_folder(self.shape, self.seed)] if self.instrument.needs == "trained" else []
        return [f"{self.shape.id}/{metric.name}-{metric.setup}-{self.seed}", *proxy]


@contextmanager
def within(folder: Path) -> Iterator[None]:
    """Run plug-in code in the spec's folder, if it is still there, with its prints on standard error."""
    with chdir(folder) if folder.is_dir() else nullcontext(), redirect_stdout(sys.stderr):
        yield
