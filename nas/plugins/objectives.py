"""Objectives, and what they return."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from nas.errors import BadInput, unknown
from nas.plugins.candidate import Candidate

Goal = Literal["min", "max"]
Needs = Literal["shape", "model", "export", "trained"]
Role = Literal["quality", "timing", "size"]
Source = Literal["exact", "measured", "proxy", "predicted"]


@dataclass(frozen=True)
class Measurement:
    """A value, and all else that one run of an objective found.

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


Function = Callable[[Candidate], float | Measurement]


@dataclass(frozen=True)
class Objective:
    """A function that measures a candidate. `nas.objective` makes one, and explains the fields."""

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

    def __post_init__(self) -> None:
        for name, kind in (("goal", Goal), ("needs", Needs), ("source", Source), ("role", Role)):
            value = getattr(self, name)
            if value not in get_args(kind) and not (value is None and name in ("source", "role")):
                raise unknown(name, value, get_args(kind))
        if not (self.name.isidentifier() and self.name.isascii()):
            raise BadInput(f"an objective's name is letters, digits and underscores, not {self.name!r}")
        if self.timeout is not None and not 0 < self.timeout < math.inf:
            raise BadInput(f"an objective's timeout is a number of seconds above zero, not {self.timeout!r}")
        if isinstance(self.inputs, str):
            raise BadInput(f"inputs must be a list; write inputs=[{self.inputs!r}]")
        vars(self).update(expensive=self.expensive or self.needs == "trained", version=str(self.version))
        if self.fidelity and not self.expensive:
            raise BadInput(f"{self.name}: only an expensive objective sees rungs; set expensive too")

    def __call__(self, candidate: Candidate) -> float | Measurement:
        return self.function(candidate)

    @property
    def default_source(self) -> Source:
        if self.source is not None:
            return self.source
        if self.needs == "trained" or self.fidelity:
            return "proxy"
        return "exact" if self.needs == "shape" and not (self.expensive or self.noisy) else "measured"
