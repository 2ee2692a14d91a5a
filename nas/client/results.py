"""Trials as users see them: each figure with its interval, and what is and is not settled."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any, overload

from nas.pareto.estimate import Estimate
from nas.pareto.where import Condition
from nas.shape import Params, Shape
from nas.shape.summary import summary
from nas.store import Standings, TrialRecord

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True)
class Trial:
    """One shape of a search, and its metrics by name.

    `confirmed` is whether its noisy objectives were repeated as often as the spec asks. `ties` names,
    for each such objective, the members of the front that noise does not tell it from. `borderline`
    lists the limits that lie within its intervals. `against_baseline` gives each objective's `change`,
    that as a `share` of the baseline's value, and a `verdict`: better, worse or tie.
    """

    id: int
    state: str
    reason: str | None
    shape: Shape
    metrics: Mapping[str, Estimate]
    knobs: Mapping[str, Any] | None
    baseline: bool
    on_front: bool
    confirmed: bool
    ties: Mapping[str, list[int]]
    borderline: list[str]
    against_baseline: Mapping[str, Mapping[str, Any]]
    failures: list[Mapping[str, Any]]

    @property
    def stock(self) -> bool:
        return self.shape.stock

    @property
    def params(self) -> Params:
        return self.shape.params

    def __repr__(self) -> str:
        values = "".join(
            f", {name} {each.value:.4g}" for name, each in self.metrics.items() if "." not in name
        )
        return f"<Trial {self.id} {self.state}: {summary(self.shape)}{values}>"

    def to_dict(self) -> dict[str, Any]:
        first = {"id": self.id, "state": self.state, "reason": self.reason, "shape": self.shape.to_dict()}
        first |= {"stock": self.stock, "params": self.params.to_dict()}
        first |= {"metrics": {name: each.to_dict() for name, each in self.metrics.items()}}
        return first | {key: value for key, value in vars(self).items() if key not in first}

    def to_row(self) -> dict[str, Any]:
        """The trial as one flat row of a table."""
        shape = self.shape
        row = {
            "id": self.id,
            "state": self.state,
            "reason": self.reason,
            "shape": summary(shape),
            "depth": shape.depth,
            "d_model": shape.d_model,
            "width": shape.mean_width,
            "d_ff": fmean(layer.d_ff for layer in shape.layers),
            "params": shape.params.total,
            "stock": self.stock,
            "baseline": self.baseline,
            "on_front": self.on_front,
            "confirmed": self.confirmed,
        }
        for name, each in self.metrics.items():
            row[name] = each.value
            if each.source != "exact":
                row |= {
                    f"{name}_low": each.low,
                    f"{name}_high": each.high,
                    f"{name}_n": each.n,
                    f"{name}_source": each.source,
                }
            if "tokens" in each.conditions and "." not in name:
                row[f"{name}_tokens"] = each.conditions["tokens"]
        return row


@dataclass(frozen=True)
class Trials(Sequence[Trial]):
    """A front, or all of a search's trials, with what a reader should know of them."""

    search: str
    objectives: list[dict[str, str]]
    trials: list[Trial]
    recommended: Trial | None
    best_stock: Trial | None
    baseline: Trial | None
    reused: int
    warnings: list[str]

    @overload
    def __getitem__(self, index: int) -> Trial: ...
    @overload
    def __getitem__(self, index: slice) -> list[Trial]: ...
    def __getitem__(self, index: int | slice) -> Trial | list[Trial]:
        return self.trials[index]

    def __len__(self) -> int:
        return len(self.trials)

    def __iter__(self) -> Iterator[Trial]:
        return iter(self.trials)

    def __repr__(self) -> str:
        return "\n".join(
            [f"<{len(self)} trials of {self.search!r}>", *map(repr, self.trials), *self.warnings]
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "search": self.search,
            "objectives": self.objectives,
            "trials": [trial.to_dict() for trial in self.trials],
            "next": None,
            "recommended": self.recommended and self.recommended.id,
            "best_stock": self.best_stock and self.best_stock.to_dict(),
            "baseline": self.baseline and self.baseline.to_dict(),
            "reused": self.reused,
            "warnings": self.warnings,
        }

    def to_pandas(self) -> "pandas.DataFrame":
        import pandas

        return pandas.DataFrame([trial.to_row() for trial in self.trials])


class Presenter:
    """Makes Trials out of records, for one set of objectives and conditions."""

    def __init__(self, standings: Standings, objectives: Sequence[str], where: Sequence[Condition]) -> None:
        self._standings, self._objectives = standings, objectives
        self._conditions = [*standings.limits, *where]
        self._names = standings.names()
        self._estimates: dict[int, dict[str, Estimate]] = {}
        self.front = standings.front(objectives, where)
        self.baseline = next((trial for trial in standings.search.trials if trial.baseline), None)

    def trial(self, record: TrialRecord) -> Trial:
        complete, metrics = record.state == "complete", self._metrics(record)
        return Trial(
            id=record.id,
            state=record.state,
            reason=record.reason,
            shape=record.shape,
            metrics=metrics,
            knobs=record.values,
            baseline=record.baseline,
            on_front=any(record is each for each in self.front),
            confirmed=complete and self._standings.confirmed(record, self._objectives),
            ties=self._ties(record) if complete else {},
            borderline=[str(each) for each in self._conditions if _straddles(metrics.get(each.name), each)],
            against_baseline=self._against_baseline(record) if complete else {},
            failures=[
                {
                    "metric": each.metric,
                    "seed": each.seed,
                    "error": each.outcome.error,
                    "traceback": each.outcome.traceback,
                }
                for each in record.readings
                if not each.ok
            ],
        )

    def _metrics(self, record: TrialRecord) -> dict[str, Estimate]:
        if record.id not in self._estimates:
            found = ((name, self._standings.estimate(record, name)) for name in self._names)
            self._estimates[record.id] = {name: each for name, each in found if each is not None}
        return self._estimates[record.id]

    def _ties(self, record: TrialRecord) -> dict[str, list[int]]:
        ours = self._metrics(record)
        ties = {
            name: [
                each.id
                for each in self.front
                if each is not record and ours[name].ties(self._metrics(each)[name])
            ]
            for name in self._objectives
            if name in ours and ours[name].low is not None
        }
        return {name: ids for name, ids in ties.items() if ids}

    def _against_baseline(self, record: TrialRecord) -> dict[str, dict[str, Any]]:
        if self.baseline is None or self.baseline is record or self.baseline.state != "complete":
            return {}
        ours, theirs, found = self._metrics(record), self._metrics(self.baseline), {}
        for name in (each for each in self._objectives if each in ours and each in theirs):
            change = ours[name].value - theirs[name].value
            better = (change < 0) == (self._standings.goal(name) == "min")
            found[name] = {
                "change": change,
                "share": change / abs(theirs[name].value) if theirs[name].value else None,
                "verdict": "tie" if ours[name].ties(theirs[name]) else "better" if better else "worse",
            }
        return found


def _straddles(estimate: Estimate | None, condition: Condition) -> bool:
    if estimate is None or estimate.low is None or estimate.high is None:
        return False
    return estimate.low < condition.threshold(estimate.unit) < estimate.high
