"""What one run of an objective gives, as plain data."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Outcome:
    """What one run of an objective gave. `error` is one line, and `traceback` the user's own.

    A prediction has its own `interval`: the ends, and the standard error of its difference from others.
    """

    state: Literal["ok", "infeasible", "failed"]
    value: float | None = None
    samples: list[float] = field(default_factory=list)
    reference: float | None = None
    source: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    error: str | None = None
    traceback: str | None = None
    seconds: float = 0.0
    interval: list[float] | None = None


class Killed(Outcome):
    """A failure from outside, such as a pre-emption, so that another try may work."""


OUT_OF_MEMORY = Outcome("infeasible", error="out of memory")
