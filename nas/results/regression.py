"""Whether a search has fallen behind an earlier front: shape by shape, and in each metric's own terms.

Two searches of one space find different shapes by luck, so only those that both measured can fail the check.
If most of the earlier front has no match on the new one, it is inconclusive. If the space has changed or the
trials are fewer, each shape of the earlier front needs a match.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from nas import serialization
from nas.errors import BadInput, about, unknown
from nas.metric_names import MetricName
from nas.pareto.gap import gaps_among
from nas.pareto.where import SHAPE_FACTS, Condition
from nas.plugins.metric import changed_keys
from nas.results.changes import Pair, average, format_worsening, settings
from nas.results.layout import described
from nas.results.schemas import Change, Verdict
from nas.results.types import Trial, Trials
from nas.text import read_json
from nas.units import parse_fraction

DEFAULT_TOLERANCE = 0.05
# The chance that noise alone fails a check, over all its shapes and metrics and at a tolerance of zero.
# It is below the aim of 5%, since the earlier front's shapes were partly chosen for their luck.
FALSE_ALARMS = 0.03
_MOST_BYTES = 2**26
_PROXY_SIZES = ("tokens", "shrinking", "context")

Tolerance = float | str | Mapping[str, float | str]


@dataclass(frozen=True)
class Tolerances:
    """By what share each metric may get worse."""

    default: float
    own: Mapping[str, float]

    @classmethod
    def parse(cls, given: Tolerance) -> "Tolerances":
        """From `5%`, from `5%,loss=0.5%`, or from a dict of metrics."""
        parts: list[tuple[str, object]] = [("", given)]
        if isinstance(given, str):
            parts = [
                (name.strip(), share)
                for name, _, share in (part.rpartition("=") for part in given.split(","))
            ]
        elif isinstance(given, Mapping):
            parts = list(given.items())
        with about("tolerance"):
            if len(own := {name: parse_fraction(share) for name, share in parts}) < len(parts):
                raise BadInput("give one for all metrics, and at most one for each, like 5%,loss=0.5%")
        return cls(own.pop("", DEFAULT_TOLERANCE), own)

    def __str__(self) -> str:
        return ",".join([repr(self.default), *(f"{name}={share!r}" for name, share in self.own.items())])

    def of(self, name: str) -> float:
        return self.own.get(name, self.default)


def read_front(path: Path) -> Trials:
    data = read_json(path, _MOST_BYTES)
    try:
        return serialization.from_json(Trials, serialization.to_json(data))
    except ValidationError as error:
        first = error.errors()[0]
        cause = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
        raise BadInput(
            f"{path} is not a saved front ({cause}); write one with `nas front NAME --format json`"
        ) from None


class Regression:
    """`now` has the front, and any trials with the shapes of `then`. Those must meet `conditions`."""

    def __init__(
        self, now: Trials, then: Trials, conditions: Sequence[Condition], tolerances: Tolerances
    ) -> None:
        self._now, self._then, self._tolerances = now, then, tolerances
        self._members = [
            trial for trial in then if trial.on_front and _meets(trial, conditions, then.baseline)
        ]
        self._metrics = now.setup["metrics"] if now.setup else {}
        self._goals = {objective["name"]: objective["goal"] for objective in now.objectives}
        # A gap cannot show what befalls the baseline too, so the loss behind it is compared as well.
        has_gap = any(gaps_among(trial.metrics).keys() & self._goals.keys() for trial in now[:1])
        evidence = [name for name, metric in self._metrics.items() if has_gap and metric["role"] == "quality"]
        if strange := sorted(tolerances.own.keys() - {*self._goals, *evidence}):
            raise BadInput(f"tolerance: {unknown('objective', strange[0], [*self._goals, *evidence])}")
        # An automatic plan may choose other proxies each time.
        self._names = list(
            dict.fromkeys([*self._goals, *(name for name in evidence if self._same_run(name))])
        )

    def objections(self) -> list[str]:
        """How the objectives were measured otherwise than for the earlier front, as far as that shows."""
        return [f"{name}: {change}" for name in self._goals for change in self._differences(name)]

    def judge(self) -> tuple[Verdict, str, list[Change]]:
        other, ours, theirs = repr(self._then.search), self._now.setup, self._then.setup
        if theirs and theirs["flaw"]:
            return "inconclusive", theirs["flaw"], []
        if not (theirs or self._then):
            return "inconclusive", f"The saved front of {other} is empty.", []
        if not self._members:
            return "pass", f"{other} has no front to fall behind.", []
        if reason := next(self._incomparable(), None):
            return "inconclusive", f"{other} and {self._now.search!r} cannot be compared: {reason}.", []
        by_shape = {trial.shape.id: trial for trial in self._now}
        baseline = [trial for trial in filter(None, [self._then.baseline]) if trial.state == "complete"]
        earlier = {trial.shape.id: trial for trial in [*baseline, *self._members]}
        shared = [(old, by_shape[id]) for id, old in earlier.items() if id in by_shape]
        for old, new in shared:
            if new.state in ("failed", "infeasible") and new.failures:
                return (
                    "fail",
                    f"Trial {old.id} of {other}, {described(old)}, is now {new.state}: {new.reason}.",
                    [],
                )
        if not (front := [trial for trial in self._now if trial.on_front]):
            return "fail", f"{other} has a front, and this search has none.", []

        pairs = [pair for old, new in shared for pair in self._pairs(old, new, self._names)]
        complete = {new.shape.id for _, new in shared if new.state == "complete"}
        untried = [old for old in self._members if old.shape.id not in complete]
        by_luck = not (ours and theirs) or (
            ours["space"] == theirs["space"] and ours["trials"] >= theirs["trials"]
        )
        matched = [self._match(old, front) for old in untried]
        behind = sum(self._shortfall(own) > 0 for own in matched)
        judged = not (by_luck and pairs) or 2 * behind > len(self._members)
        matches = [pair for own in matched if judged for pair in own]
        verdict, reason = self._verdict(pairs, matches, by_luck)
        if untried and (by_luck or not matches):
            reason += (
                f" {len(untried)} of the {len(self._members)} shapes of its front were not measured again;"
                " one seed and run.reproducible make two searches try the same."
            )
        if self._now.reused:
            reason += (
                f" {self._now.reused} measurements were reused; to take them again, search with --fresh."
            )
        if drifted := [pair for pair in pairs if abs(pair.drift or 0) > self._tolerances.of(pair.name)]:
            moved = f"{drifted[0].name} moved by {drifted[0].drift:+.0%}"
            reason += f" The reference model's {moved}, which counts as the machine's drift."
        return verdict, reason, [pair.to_change() for pair in self._worst_first([*pairs, *matches])]

    def _verdict(self, pairs: Sequence[Pair], matches: Sequence[Pair], by_luck: bool) -> tuple[Verdict, str]:
        """A metric fails if it is past its tolerance and its noise, on average or for one shape."""
        groups = [own for name in self._names if (own := [pair for pair in pairs if pair.name == name])]
        groups.sort(key=lambda group: -self._excess(average(group)))
        singles = [[pair] for pair in self._worst_first([*pairs, *matches])]
        for tests in (groups, singles):  # each gets half of the false alarms
            level = FALSE_ALARMS / 2 / max(1, sum(average(group).is_noisy for group in tests))
            for group in tests:
                if self._excess(mean := average(group)) > 0 and mean.is_significant(level):
                    if by_luck and mean.old.shape != mean.new.shape:
                        return "inconclusive", self._sentence(group, ", which may be the sampler's luck")
                    return "fail", self._sentence(group, ", and beyond the noise" if mean.is_noisy else "")
        for group in [*groups, *(single for single in singles if single[0].noise is None)]:
            if self._excess(average(group)) > 0:
                return "inconclusive", self._sentence(group, ", but perhaps through noise")
        passed, (worst,) = (
            f"Nothing is worse than in {self._then.search!r} beyond its tolerance and noise.",
            singles[0],
        )
        return "pass", f"{passed} At most, {worst}." if worst.worsening > 0 else passed

    def _excess(self, pair: Pair) -> float:
        return round(pair.worsening - self._tolerances.of(pair.name), 12)

    def _worst_first(self, pairs: Iterable[Pair]) -> list[Pair]:
        return sorted(pairs, key=lambda pair: (pair.worsening > 0, self._excess(pair)), reverse=True)

    def _sentence(self, group: Sequence[Pair], doubt: str) -> str:
        worst, mean = self._worst_first(group)[0], average(group)
        overall = f", and {format_worsening(mean.worsening, mean.margin)} over {len(group)} shapes"
        tolerance = f"past the tolerance of {100 * self._tolerances.of(worst.name):g}%"
        return (
            f"Against {self._then.search!r}, {worst}{overall if len(group) > 1 else ''}: {tolerance}{doubt}."
        )

    def _match(self, old: Trial, front: Sequence[Trial]) -> list[Pair]:
        """Those with the member that falls least short of it."""
        return min((self._pairs(old, new, self._goals) for new in front), key=self._shortfall)

    def _shortfall(self, pairs: Sequence[Pair]) -> float:
        """How far the worst metric is past its tolerance and its noise."""
        return max(self._excess(pair) - (pair.margin or 0) for pair in pairs)

    def _pairs(self, old: Trial, new: Trial, names: Iterable[str]) -> list[Pair]:
        """A trial that was stopped early has no trained value to compare."""
        shared = (name for name in names if name in old.metrics and name in new.metrics)
        return [
            Pair.of(name, old, new, self._goals.get(name, "min"), self._is_noisy(name))
            for name in shared
            if new.state == "complete" or "tokens" not in new.metrics[name].conditions
        ]

    def _is_noisy(self, name: str) -> bool:
        metric = self._metrics.get(MetricName.parse(name).base)
        return metric is None or metric["noisy"]

    def _incomparable(self) -> Iterator[str]:
        goals = {objective["name"]: objective["goal"] for objective in self._then.objectives}
        for objective in self._now.objectives:
            name, unit, goal = objective["name"], objective["unit"], objective["goal"]
            if any(name not in trial.metrics for trial in self._members):
                yield f"{self._then.search!r} has not measured {name}"
            elif (self._members[0].metrics[name].unit, goals.get(name, goal)) != (unit, goal):
                yield f"{name} has another unit or goal"

    def _settings(self, name: str) -> list[dict[str, object]]:
        """The earlier and the new conditions of a metric. Empty unless both searches have a value."""
        found = (
            next((trial for trial in trials if trial.state == "complete" and name in trial.metrics), None)
            for trials in (self._members, self._now)
        )
        both = [settings(trial.metrics[name]) for trial in found if trial]
        return both if len(both) == 2 else []

    def _same_run(self, name: str) -> bool:
        """Whether its proxies had one size and length, whatever their data and recipe."""
        sizes = [[conditions.get(key) for key in _PROXY_SIZES] for conditions in self._settings(name)]
        return bool(sizes) and sizes[0] == sizes[1]

    def _differences(self, name: str) -> list[str]:
        both, base = self._settings(name), MetricName.parse(name).base
        changes = list(map(str, changed_keys(both[0], both[1]))) if both else []
        was, now = (
            self._then.setup["metrics"].get(base) if self._then.setup else None,
            self._metrics.get(base),
        )
        if was and now and was["version"] != now["version"]:
            changes.insert(0, "its version, code or inputs have changed")
        return changes


def _meets(trial: Trial, conditions: Sequence[Condition], baseline: Trial | None) -> bool:
    """A limit that the earlier search did not have must not count as a loss. What it lacks breaks none."""

    def value(of: Trial | None, name: str) -> float | None:
        if of is not None and name in of.metrics:
            return of.metrics[name].value
        return SHAPE_FACTS[name](of.shape) if of is not None and name in SHAPE_FACTS else None

    def unit(name: str) -> str:
        return trial.metrics[name].unit if name in trial.metrics else ""

    known = (one for one in conditions if all(value(trial, name) is not None for name in one.names))
    limits = (condition.limit(unit, lambda name: value(baseline, name)) for condition in known)
    return not any(limit.is_broken(limit.total(lambda name: value(trial, name))) for limit in limits)
