"""Metrics, and the outcomes of their measurements, as plain data."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from nas.hashing import digest
from nas.plugins.objectives import Goal, Role
from nas.plugins.revisions import for_shape, proxy_revisions, with_reference
from nas.settings import PYTORCH_RUNTIMES
from nas.shape import Shape
from nas.shape.shrinking import MIN_DEPTH

# instant: known for any shape at no cost. timed: measured before training. expensive: measured last.
Cost = Literal["instant", "timed", "expensive"]
# direct: measured by the search itself. step: measured at one of a ladder's sizes.
# derived: computed from all of the search's measurements.
Kind = Literal["direct", "step", "derived"]


@dataclass(frozen=True)
class Metric:
    """An objective as one search measures it. It holds all that queries need, so they load no plug-in.

    Attributes:
        version: What identifies the objective: its declared version, and hashes of its code and inputs.
        conditions: All else that can change a result, except the tokens, which vary by rung.
        tokens: Those of the last rung, if it is expensive.
        own_length: It ignores `tokens`, as a task that trains from scratch does.
        repeats: How many readings confirm a member of the front.
        pooled: All trials have the same noise.
        fields: The unit and goal of each further value that it declares.
        notes: What readers should know about a derived metric's current values.
        revisions: The corrections that it is measured with. Each is in the keys of some shapes only.
    """

    name: str
    objective: str
    unit: str
    goal: Goal
    cost: Cost
    version: dict[str, Any]
    conditions: dict[str, Any]
    tokens: int | None = None
    own_length: bool = False
    noisy: bool = False
    repeats: int = 1
    pooled: bool = True
    fields: dict[str, dict[str, str]] = field(default_factory=dict)
    role: Role | None = None
    kind: Kind = "direct"
    notes: list[str] = field(default_factory=list)
    revisions: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def setup(self) -> str:
        """Equal for measurements that may be compared, whichever search took them."""
        return digest([self.objective, self.version, self.conditions])

    @property
    def by_tokens(self) -> bool:
        """Whether `proxy.tokens` is how long it trains."""
        return self.tokens is not None and not self.own_length

    @property
    def is_gap(self) -> bool:
        """The other derived metric, a ladder's prediction, has no further values."""
        return self.kind == "derived" and bool(self.fields)

    def unit_of(self, field: str | None) -> str:
        return self.unit if field is None else self.fields.get(field, {}).get("unit", "")

    def goal_of(self, field: str | None) -> Goal:
        return "max" if self.fields.get(field or "", {}).get("goal", self.goal) == "max" else "min"

    def key(self, shape: Shape, tokens: int | None, seed: int) -> str:
        return digest([self.setup, shape.id, tokens, seed, *self.conditions_for(shape).values()])

    def conditions_for(self, shape: Shape) -> dict[str, str]:
        """What this shape's value depends on besides `conditions`. For most shapes, nothing."""
        revisions = for_shape(self.revisions, shape)
        return {"revisions": digest(revisions)} if revisions else {}

    def revised(self, reference: Shape, contexts: tuple[int, int], min_depth: int = MIN_DEPTH) -> "Metric":
        """With all the revisions that concern it, in a search with these serving and training contexts."""
        if self.kind == "derived":  # it is as right as the measurements that it is computed from
            return self
        conditions = self.conditions | self.conditions.get("training", {})
        revisions: dict[str, Any] = {}
        if self.noisy and "reference" in conditions and conditions.get("runtime") == "compiled":
            revisions["experts"] = True
        trains_target = self.own_length and {"hardware", "training"} <= self.conditions.keys()
        on_gpu = conditions.get("device") == "cuda"
        if on_gpu and "reference" in conditions and conditions.get("runtime") in PYTORCH_RUNTIMES:
            revisions["flash" if self.noisy else "workspace"] = True
        if on_gpu and (trains_target or conditions.get("equal") == "time"):
            revisions["step"] = True
        if not trains_target:
            revisions |= proxy_revisions(
                conditions, contexts if self.cost == "expensive" else None, min_depth
            )
        if reference.id in (conditions.get("reference"), conditions.get("anchor")):
            revisions = with_reference(revisions, reference)
        return replace(self, revisions=revisions)

    def changes_since(self, old: "Metric") -> list[str]:
        """Why this metric's measurements cannot be compared with the old one's. Empty if they can."""
        if old.setup == self.setup:
            return []
        parts = [key for key in ("version", "code") if old.version.get(key) != self.version.get(key)]
        was, now = old.version.get("inputs", {}), self.version.get("inputs", {})
        parts += [f"input {path}" for path in was | now if was.get(path) != now.get(path)]
        reasons = [f"its {part} has changed" for part in parts]
        reasons += map(str, changed_keys(old.conditions, self.conditions))
        return [f"{self.name}: {reason}" for reason in reasons or ["it is another objective"]]


class Change(NamedTuple):
    """A key of nested tables that has another value. None stands for a key that is not set."""

    path: tuple[str, ...]
    old: Any
    new: Any

    def __str__(self) -> str:
        old, new = ("not set" if value is None else value for value in (self.old, self.new))
        return f"{'.'.join(self.path)} was {old}, and is {new}"


def changed_keys(
    old: Mapping[str, Any], new: Mapping[str, Any], path: tuple[str, ...] = ()
) -> Iterator[Change]:
    for key in {**old, **new}:
        was, now = old.get(key), new.get(key)
        if isinstance(was, dict) or isinstance(now, dict):
            tables = [value if isinstance(value, dict) else {} for value in (was, now)]
            yield from changed_keys(tables[0], tables[1], (*path, key))
        elif was != now:
            yield Change((*path, key), was, now)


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


@dataclass(frozen=True)
class Killed(Outcome):
    """A failure with an outside cause, such as a pre-emption, so that another try may work."""

    signal: int | None = None


OUT_OF_MEMORY = Outcome("infeasible", error="out of memory")
