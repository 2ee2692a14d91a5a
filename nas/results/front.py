"""Fronts, picks and pages of trials. Trials are chosen by their columns, and only those shown are read."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from nas.errors import NoMatch
from nas.pareto.dominance import best, knee, ranked
from nas.results.join import join
from nas.results.presenter import Entry, Presenter
from nas.results.query import Query
from nas.results.types import Trial, Trials
from nas.results.warnings import caveats, nearest_miss
from nas.store import Estimator, SearchRecord, Snapshot, columns
from nas.store.metric_table import STOCK
from nas.store.records import TrialState

MOST_SHOWN = 1_000

Key = tuple[int, int]  # the index of a search among those asked about, and a trial's id


class Selection(NamedTuple):
    """Trials by rank, and within a rank by their objectives."""

    keys: list[Key]
    points: NDArray[np.float64]
    ranks: NDArray[np.intp]

    @property
    def front(self) -> NDArray[np.float64]:
        return np.asarray(self.points[self.ranks == 1])


class Answer:
    """What one query gives on one search, or jointly on several."""

    def __init__(self, snapshots: Sequence[Snapshot], query: Query) -> None:
        self._snapshots, self._query, self._first = snapshots, query, snapshots[0]
        self._started = bool(self._first.search.inputs)
        estimator = self._first.estimator
        self._weights = query.weighed(estimator) if self._started else {}
        self._where = query.conditions(estimator) if self._started else []
        self.names = list(self._weights)
        compared = [*self.names, *(each.name for each in self._where)]
        self._warnings = join(snapshots, compared) if len(snapshots) > 1 else []
        self._entries: dict[Key, Entry] = {}

    def front(self) -> Trials:
        return self.among(None)

    def pick(self) -> Trial:
        if self._chosen is None:
            raise NoMatch(self._miss())
        return self._present([self._chosen])[0]

    def trial(self, id: int) -> Trial:
        self._first.trial(id)
        return self._present([(0, id)])[0]

    def page(self, after: int, limit: int, states: Sequence[TrialState]) -> Trials:
        ids = self._first.ids(after, limit + 1, states)
        return replace(self.among(ids[:limit]), next=str(ids[limit - 1]) if len(ids) > limit else None)

    def among(self, ids: Sequence[int] | None) -> Trials:
        """These trials of the first search, or else the fronts, with all that a reader should know."""
        keys = self.shown if ids is None else [(0, id) for id in ids]
        stock = self._select(stock=True)
        notable = [self._chosen, self._choose(stock) if stock.keys else None, self._baseline]
        found = self._present([*keys, *filter(None, notable)])
        extra = iter(found[len(keys) :])
        recommended, best_stock, baseline = (key and next(extra) for key in notable)
        estimator = self._first.estimator
        return Trials(
            search=self._first.search.name,
            objectives=[
                {"name": name, "unit": estimator.unit(name), "goal": estimator.goal(name)}
                for name in self.names
            ],
            trials=found[: len(keys)],
            recommended=recommended,
            best_stock=best_stock,
            baseline=baseline,
            reused=sum(snapshot.search.stats.reused for snapshot in self._snapshots),
            warnings=self._caveats(),
        )

    @cached_property
    def selection(self) -> Selection:
        return self._select(stock=False)

    @cached_property
    def shown(self) -> list[Key]:
        """The selection, thinned evenly if it is large, but for the ends of the front and the chosen one."""
        keys = self.selection.keys
        if len(keys) <= MOST_SHOWN or self._chosen is None:
            return keys
        kept = {*self.selection.front.argmin(0).tolist(), keys.index(self._chosen)}
        kept |= set(np.linspace(0, len(keys) - 1, MOST_SHOWN - len(kept)).astype(int).tolist())
        return [keys[index] for index in sorted(kept)]

    def entries(self, keys: Sequence[Key]) -> list[Entry]:
        for index, snapshot in enumerate(self._snapshots):
            ids = {id for source, id in keys if source == index and (source, id) not in self._entries}
            self._entries |= {
                (index, each.id): Entry(snapshot.estimator, each) for each in snapshot.trials(ids)
            }
        return [self._entries[key] for key in keys]

    @cached_property
    def _ranks(self) -> dict[Key, int]:
        return dict(zip(self.selection.keys, self.selection.ranks.tolist(), strict=True))

    @cached_property
    def _members(self) -> list[Key]:
        return [key for key in self.shown if self._ranks[key] == 1]

    @cached_property
    def _chosen(self) -> Key | None:
        return self._choose(self.selection) if self.selection.keys else None

    @property
    def _baseline(self) -> Key | None:
        return None if (id := self._first.search.stats.baseline) is None else (0, id)

    def _choose(self, among: Selection) -> Key:
        if self._query.knee:
            return among.keys[knee(among.front)]
        return among.keys[best(among.front, list(self._weights.values()), self.selection.front)]

    def _select(self, stock: bool) -> Selection:
        if not self._started:
            return Selection([], np.empty((0, 0)), np.empty(0, np.intp))
        depth = 1 if stock else self._query.ranks
        rows = [self._contenders(snapshot, stock, depth) for snapshot in self._snapshots]
        keys = [(index, row + 1) for index, each in enumerate(rows) for row in each.tolist()]
        points = np.vstack(
            [self._points(snapshot, each) for snapshot, each in zip(self._snapshots, rows, strict=True)]
        )
        if len(self._snapshots) > 1:
            kept = self._distinct(keys)
            keys, points = [keys[index] for index in kept], points[kept]
        ranks = ranked(points, depth)
        order = np.lexsort((*points.T[::-1], ranks))
        order = order[ranks[order] > 0]
        return Selection([keys[index] for index in order], points[order], ranks[order])

    def _contenders(self, snapshot: Snapshot, stock: bool, depth: int) -> NDArray[np.intp]:
        """The rows of one search's own best fronts."""
        if self._is_stored(snapshot):
            return (
                np.array(sorted(snapshot.search.stock_front if stock else snapshot.search.front), np.intp) - 1
            )
        (rows,) = snapshot.table.eligible(self.names, [*self._where, *[STOCK] * stock]).nonzero()
        return np.asarray(rows[ranked(snapshot.table.points(rows, self.names), depth) > 0])

    def _is_stored(self, snapshot: Snapshot) -> bool:
        plain = len(self._snapshots) == 1 and self._query.ranks == 1 and not self._where
        return plain and set(self.names) == set(snapshot.estimator.objectives)

    def _points(self, snapshot: Snapshot, rows: NDArray[np.intp]) -> NDArray[np.float64]:
        if not self._is_stored(snapshot) or len(rows) > MOST_SHOWN:
            return snapshot.table.points(rows, self.names)
        signs = [1 if snapshot.estimator.goal(name) == "min" else -1 for name in self.names]
        entries = self.entries([(0, row + 1) for row in rows.tolist()])  # cheaper than whole columns
        values = [each.metrics[name].value for each in entries for name in self.names]
        return np.asarray(np.reshape(values, (-1, len(signs))) * signs)

    def _distinct(self, keys: Sequence[Key]) -> list[int]:
        """Of a shape that several searches hold, the copy that was repeated most."""
        runs = [
            sum(np.nan_to_num(snapshot.table.column(columns.repeats(name))) for name in self.names)
            for snapshot in self._snapshots
        ]
        shapes = [
            snapshot.shape_ids([id for source, id in keys if source == index])
            for index, snapshot in enumerate(self._snapshots)
        ]
        copies: dict[str, int] = {}
        for index, (source, id) in sorted(
            enumerate(keys), key=lambda each: -np.asarray(runs[each[1][0]])[each[1][1] - 1]
        ):
            copies.setdefault(shapes[source][id], index)
        return sorted(copies.values())

    def _present(self, keys: Sequence[Key]) -> list[Trial]:
        distinct = list(dict.fromkeys(keys))
        self.entries([*distinct, *self._members, *filter(None, [self._baseline])])
        ranks = {
            (self._snapshots[source].search.name, id): rank for (source, id), rank in self._ranks.items()
        }
        baseline = self._baseline and self._entries[self._baseline]
        presenter = Presenter(self.names, self._where, self.entries(self._members), baseline, ranks)
        made = dict(zip(distinct, presenter.trials(self.entries(distinct)), strict=True))
        return [made[key] for key in keys]

    def _miss(self) -> str:
        search = self._first.search
        if not self._started:
            story = ": ".join(filter(None, [search.state, search.reason]))
            return f"The search has no trials yet: it is {story}."
        return " ".join(
            self._of(snapshot, nearest_miss(snapshot, self.names, self._where))
            for snapshot in self._snapshots
        )

    def _caveats(self) -> list[str]:
        found = [] if self.selection.keys else [self._miss()]
        if len(self.shown) < len(self.selection.keys):
            found.append(
                f"Only {len(self.shown):,} of {len(self.selection.keys):,} members are shown, spread evenly; "
                "narrow the front with a condition."
            )
        for index, snapshot in enumerate(self._snapshots) if self._started else ():
            members = [self._entries[key] for key in self._members if key[0] == index]
            found += [self._of(snapshot, each) for each in caveats(snapshot, self.names, members)]
        return found + self._warnings

    def _of(self, snapshot: Snapshot, sentence: str) -> str:
        return f"{snapshot.search.name}: {sentence}" if len(self._snapshots) > 1 else sentence


def summary(search: SearchRecord) -> dict[str, Any]:
    estimator, stats, job = Estimator(search), search.stats, None
    if search.job is not None:
        pending = "running" if search.held else "queued"
        state = pending if search.job.pending else "done" if search.job.error is None else "failed"
        job = {
            "kind": search.job.kind,
            "state": state,
            "error": search.job.error,
            "exit_status": search.job.exit_status,
        }
    return {
        "name": search.name,
        "state": search.state,
        "spec": search.spec.to_dict(),
        "counts": {state: stats.counts.get(state, 0) for state in get_args(TrialState)},
        "reason": search.reason,
        "created": search.created.isoformat(timespec="seconds"),
        "trials_wanted": search.trials_wanted or search.spec.run.trials,
        "active": search.active,
        "progress": search.progress,
        "job": job,
        "revision": search.revision,
        "front": sorted(search.front),
        "measurements": stats.measurements,
        "reused": stats.reused,
        "seconds": search.seconds,
        "compute_seconds": search.compute,
        "data_fingerprint": search.inputs.get("data"),
        "metrics": {
            name: asdict(metric) | {"noise": noise.sd if (noise := estimator.noise(name)).dof else None}
            for name, metric in search.metrics.items()
        },
        "environment": search.environment,
    }


def measurements(snapshot: Snapshot, id: int) -> list[dict[str, Any]]:
    readings = snapshot.trial(id).readings
    return [
        {"metric": each.metric, "tokens": each.tokens, "seed": each.seed, "reused": each.reused}
        | asdict(replace(each.outcome, details=details))
        | {"conditions": snapshot.search.metrics[each.metric].conditions}
        for each, details in zip(readings, snapshot.details(readings), strict=True)
    ]
