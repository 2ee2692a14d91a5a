"""The contract for objectives: a function that takes a Candidate and returns a Measurement."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

from nas.arguments import check_fields
from nas.errors import BadInput
from nas.hardware.figures import Figure, Predicted
from nas.metric_names import Source
from nas.plugins.runtimes import Runtime
from nas.settings import Proxy, Serving
from nas.shape import Shape

if TYPE_CHECKING:
    from nas.data import Corpus
    from nas.hardware.cost_model import CostModel
    from nas.model import Decoder

Goal = Literal["min", "max"]
Needs = Literal["shape", "model", "export", "trained"]
Role = Literal["quality", "timing", "size"]


class Candidate(Protocol):
    """One shape, with the settings to measure it under. Models are built when first asked for."""

    @property
    def shape(self) -> Shape:
        """The full-size target."""

    @property
    def proxy_shape(self) -> Shape:
        """The proxy that is trained for the target. It has the tokenizer's vocabulary and `proxy.params`."""

    @property
    def reference_shape(self) -> Shape:
        """The baseline, or else the space's first shape. `reference` is a model of it."""

    @property
    def tokens(self) -> int:
        """How long to train: the rung's tokens with `fidelity=True`, and otherwise the last rung's.

        Under equal FLOPs they are this shape's share.
        """

    @property
    def seed(self) -> int:
        """The search's seed, or with `noisy=True` that of the repeat."""

    @property
    def serving(self) -> Serving:
        """The settings of `[serving]`, or of the profile that the metric names."""

    @property
    def runtime(self) -> Runtime:
        """With `runtime_method`: the serving runtime. `model` and `reference` are then its own models."""

    @property
    def cost_model(self) -> "CostModel":
        """With `serving.hardware`: what predicts time, memory and cost on it."""

    @property
    def proxy(self) -> Proxy:
        """The settings of `[proxy]`, with the device and threads for training."""

    @property
    def options(self) -> Mapping[str, Any]:
        """The objective's defaults, overridden by its table in the spec."""

    @property
    def workdir(self) -> Path:
        """A folder for this objective, shape and seed, which is kept from one rung to the next."""

    @property
    def model(self) -> "Decoder":
        """With `needs="model"`: the target with random weights, on the serving device and in its dtype."""

    @property
    def reference(self) -> "Decoder":
        """With `needs="model"`: a model like `model` that is the same for every candidate of the search."""

    @property
    def export(self) -> Path:
        """With `needs="export"`: the target's Hugging Face folder, with random weights."""

    @property
    def trained(self) -> "Decoder":
        """With `needs="trained"`: the trained proxy, on `proxy.device`. It is the objective's own copy."""

    @property
    def training(self) -> Mapping[str, Any]:
        """With `needs="trained"`: the run's report, with `loss`, `curve` and more."""

    @property
    def corpus(self) -> "Corpus":
        """With `needs="trained"`: the tokens that the proxy was trained and validated on."""


@dataclass(frozen=True)
class Measurement:
    """An objective's value, with optional further results.

    `samples` are repeated readings of the value, and give its interval. `metrics` are further named
    values, addressed as `objective.name`. `details` is any JSON to keep, such as a learning curve.
    `reference` is the same reading taken on `Candidate.reference` at the same time: the search then
    reports the ratio of the two times one common reference reading, which cancels a machine's drift.
    `warnings` are shown with the search's results.
    """

    value: float
    samples: Sequence[float] = ()
    source: Source | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)
    reference: float | None = None
    warnings: Sequence[str] = ()


Function = Callable[[Candidate], float | Measurement | Figure]


@dataclass(frozen=True)
class Objective:
    """A function that measures a candidate. `nas.objective` makes one, and documents the fields."""

    function: Function
    name: str
    unit: str = ""
    goal: Goal = "min"
    needs: Needs = "shape"
    expensive: bool = False
    fidelity: bool = False
    noisy: bool = False
    pooled: bool = True
    exclusive: bool = False
    serving: bool = True
    stand_in: bool = False
    source: Source | None = None
    version: str = "1"
    timeout: float | None = None
    resources: Mapping[str, float] = field(default_factory=dict)
    options: Mapping[str, Any] | None = None
    inputs: Sequence[str] = ()
    metrics: Mapping[str, str | tuple[str, Goal]] = field(default_factory=dict)
    check: Callable[[Mapping[str, Any]], Sequence[str] | None] | None = None
    role: Role | None = None
    runtime_method: str | None = None
    prediction: Predicted | None = None

    def __post_init__(self) -> None:
        if isinstance(self.inputs, str):
            raise BadInput(f"inputs must be a list; write inputs=[{self.inputs!r}]")
        vars(self)["version"] = str(self.version)
        check_fields(self)
        if not (self.name.isidentifier() and self.name.isascii()):
            raise BadInput(f"an objective's name is letters, digits and underscores, not {self.name!r}")
        if self.timeout is not None and not 0 < self.timeout < math.inf:
            raise BadInput(f"an objective's timeout is a number of seconds above zero, not {self.timeout!r}")
        vars(self)["expensive"] = self.expensive or self.needs == "trained"
        if self.fidelity and not self.expensive:
            raise BadInput(f"{self.name}: only an expensive objective sees rungs; set expensive too")
        if (self.runtime_method or self.prediction) and not self.serving:
            raise BadInput(f"{self.name}: the runtime is a serving setting; remove serving=False")

    def __call__(self, candidate: Candidate) -> float | Measurement | Figure:
        return self.function(candidate)

    @property
    def default_source(self) -> Source:
        if self.source is not None:
            return self.source
        if self.needs == "trained" or self.fidelity:
            return "proxy"
        return "exact" if self.needs == "shape" and not (self.expensive or self.noisy) else "measured"
