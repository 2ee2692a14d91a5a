"""A request for one measurement, with all that a worker needs to take it."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager, nullcontext, redirect_stdout
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from nas.data import Corpus
from nas.plugins.metric import Metric
from nas.plugins.objectives import Needs
from nas.plugins.parcel import Parcel
from nas.settings import Proxy, Serving
from nas.shape import Shape
from nas.training.report import RECIPE_VERSION


@dataclass(frozen=True)
class Setting:
    """What all of a search's measurements share. `reference` is what timings and budgets are relative to."""

    folder: Path
    proxy: Proxy
    tokens: int
    corpus: Corpus | None
    vocab: int | None
    reference: Shape
    files: Path = Path()
    fresh: bool = False

    def proxy_shape(self, shape: Shape) -> Shape:
        return shape if self.vocab is None else replace(shape, vocab=self.vocab)

    @property
    def training_conditions(self) -> dict[str, Any]:
        """All that changes a trained proxy, but for its shape, tokens and seed."""
        conditions = asdict(self.proxy) | {"recipe_version": RECIPE_VERSION}
        if self.proxy.equal != "tokens":
            conditions["anchor"] = self.reference.id
        return conditions | ({} if self.corpus is None else {"data": self.corpus.fingerprint})


@dataclass(frozen=True)
class Instrument:
    """An objective with its options, serving settings and resources settled.

    `required` are the further values that the search reads from it. One that runs `alone` shares
    the machine with no other measurement.
    """

    metric: Metric
    parcel: Parcel
    needs: Needs
    source: str
    fidelity: bool
    timeout: float | None
    resources: Mapping[str, float]
    alone: bool
    options: Mapping[str, Any]
    serving: Serving
    required: frozenset[str]

    @property
    def name(self) -> str:
        return self.metric.name


@dataclass(frozen=True)
class Request:
    setting: Setting
    instrument: Instrument
    shape: Shape
    tokens: int | None
    seed: int


@contextmanager
def within(folder: Path) -> Iterator[None]:
    """Run plug-in code in the spec's folder, if it is still there, with its prints on standard error."""
    with chdir(folder) if folder.is_dir() else nullcontext(), redirect_stdout(sys.stderr):
        yield
