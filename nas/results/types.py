"""Trials as users see them: each figure with its interval, and what is and is not settled."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from statistics import fmean
from typing import TYPE_CHECKING, Any, overload

from nas.pareto.estimate import Difference, Estimate
from nas.shape import Params, Shape
from nas.shape.summary import summary

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True)
class Trial:
    """One shape of a search, and its metrics by name.

    It is `eligible` for the front if it is complete and meets the limits and conditions. `rank` is 1 on the
    front, 2 on the next-best one, and None if it is on none that was asked for. It is `confirmed` if its
    noisy objectives were repeated as often as the spec asks. `ties` names, for each such objective, the
    members of the front that noise does not tell it from; those of another search are written SEARCH:ID.
    `borderline` lists the limits that lie within its intervals. `proxy_shape` is what was trained in its
    place, if the search sets `proxy.params`.
    """

    id: int
    state: str
    reason: str | None
    shape: Shape
    metrics: Mapping[str, Estimate]
    knobs: Mapping[str, Any] | None
    baseline: bool
    search: str
    eligible: bool
    rank: int | None
    confirmed: bool
    ties: Mapping[str, list[int | str]]
    borderline: list[str]
    against_baseline: Mapping[str, Difference]
    failures: list[Mapping[str, Any]]
    proxy_shape: Shape | None = None

    @property
    def on_front(self) -> bool:
        """Whether its rank is 1."""
        return self.rank == 1

    @property
    def stock(self) -> bool:
        """Whether stock model classes can hold its shape."""
        return self.shape.stock

    @property
    def params(self) -> Params:
        """The target's parameters."""
        return self.shape.params

    def __repr__(self) -> str:
        values = "".join(
            f", {name} {each.value:.4g}" for name, each in self.metrics.items() if "." not in name
        )
        return f"<Trial {self.id} {self.state}: {summary(self.shape)}{values}>"

    def to_dict(self) -> dict[str, Any]:
        """What `nas pick` prints as JSON."""
        first = {"id": self.id, "state": self.state, "reason": self.reason, "shape": self.shape.to_dict()}
        first |= {"stock": self.stock, "params": self.params.to_dict()}
        first |= {"metrics": {name: each.to_dict() for name, each in self.metrics.items()}}
        first |= {"against_baseline": {name: vars(each) for name, each in self.against_baseline.items()}}
        first |= {"on_front": self.on_front, "proxy_shape": self.proxy_shape and self.proxy_shape.to_dict()}
        return first | {key: value for key, value in vars(self).items() if key not in first}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Trial":
        metrics = {name: Estimate.from_dict(each) for name, each in data["metrics"].items()}
        given = {each.name: data[each.name] for each in fields(cls)}
        given.update(shape=Shape.from_dict(data["shape"]), metrics=metrics)
        given["against_baseline"] = {
            name: Difference(**{key.name: each[key.name] for key in fields(Difference)})
            for name, each in data["against_baseline"].items()
        }
        given["proxy_shape"] = data["proxy_shape"] and Shape.from_dict(data["proxy_shape"])
        return cls(**given)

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
            "search": self.search,
            "on_front": self.on_front,
            "rank": self.rank,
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
    """A sequence of trials, either a front or all of a search's, with what a reader should know of them.

    Over HTTP it may be one page of them, and `next` then leads to the one after.
    """

    search: str
    objectives: list[dict[str, str]]
    trials: list[Trial]
    recommended: Trial | None
    best_stock: Trial | None
    baseline: Trial | None
    reused: int
    warnings: list[str]
    next: str | None = None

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
        """What `nas front` prints as JSON."""
        return {
            "search": self.search,
            "objectives": self.objectives,
            "trials": [trial.to_dict() for trial in self.trials],
            "next": self.next,
            "recommended": self.recommended and self.recommended.to_dict(),
            "best_stock": self.best_stock and self.best_stock.to_dict(),
            "baseline": self.baseline and self.baseline.to_dict(),
            "reused": self.reused,
            "warnings": self.warnings,
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Trials":
        given = {each.name: data[each.name] for each in fields(cls)}
        for name in ("recommended", "best_stock", "baseline"):
            given[name] = given[name] and Trial.from_dict(given[name])
        given["trials"] = list(map(Trial.from_dict, data["trials"]))
        return cls(**given)

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each trial, with the columns of `--format csv`."""
        import pandas

        return pandas.DataFrame([trial.to_row() for trial in self.trials])


@dataclass(frozen=True)
class Check:
    """A gate's `verdict` (pass, fail or inconclusive), and the `findings` that it rests on.

    Each finding has the `check` that it is of (search, limits or regression), a `verdict` and a `reason`.
    It is true only if it passes.
    """

    search: str
    verdict: str
    findings: list[dict[str, str]]

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    def to_dict(self) -> dict[str, Any]:
        """What `nas check` prints as JSON."""
        return dict(vars(self))
