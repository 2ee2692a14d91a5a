"""Fronts, picks and pages of trials. Trials are selected by their columns, and only those shown are read."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nas.errors import NoMatch
from nas.pareto.dominance import best, knee, ranked
from nas.pareto.estimate import Difference, Estimate, tied
from nas.pareto.gap import difference, is_baselines
from nas.pareto.where import Condition
from nas.results import schemas
from nas.results.compare import make_comparable
from nas.results.query import Query
from nas.results.types import Trial, Trials
from nas.results.warnings import front_warnings, nearest_miss
from nas.store import Estimator, MetricTable, Snapshot, TrialRecord, columns
from nas.store.metric_table import STOCK
from nas.store.records import TrialState

MOST_SHOWN = 1_000


class Key(NamedTuple):
    """A trial: the position of its search among those queried, and its id."""

    search: int
    id: int


class EstimatedTrial:
    """A stored trial with its estimate of each metric."""

    def __init__(self, estimator: Estimator, record: TrialRecord) -> None:
        self.estimator, self.record = estimator, record
        self.metrics = {
            name: estimate for name in estimator.names if (estimate := estimator.estimate(record, name))
        }

    @property
    def warnings(self) -> list[str]:
        return list(
            dict.fromkeys(text for reading in self.record.readings for text in reading.outcome.warnings)
        )

    def confirmed(self, names: Sequence[str]) -> bool:
        """Whether it is complete, and each noisy value has been repeated as often as the spec asks."""
        for name in names:
            metric, estimate = self.estimator.metric(name), self.metrics.get(name)
            if metric.noisy and (estimate is None or estimate.n < max(metric.repeats, 2)):
                return False
        return self.record.state == "complete"

    def borderline(self, condition: Condition) -> bool:
        """Whether the condition's bound lies inside the interval."""
        estimate = self.metrics.get(condition.name)
        if estimate is None or estimate.low is None or estimate.high is None:
            return False
        return estimate.low < condition.threshold(estimate.unit) < estimate.high


class Selection(NamedTuple):
    """Trials by rank, and within a rank by their objectives."""

    keys: list[Key]
    points: NDArray[np.float64]
    ranks: NDArray[np.intp]

    @property
    def front(self) -> NDArray[np.float64]:
        return np.asarray(self.points[self.ranks == 1])


class Answer:
    """The result of one query on one search, or jointly on several."""

    def __init__(self, snapshots: Sequence[Snapshot], query: Query) -> None:
        self._snapshots, self._query, self._first = snapshots, query, snapshots[0]
        self._started = bool(self._first.search.inputs)
        self._weights = query.weighted_objectives(self._first.estimator) if self._started else {}
        self._where = query.conditions(self._first.estimator) if self._started else []
        self.names = list(self._weights)
        compared = [*self.names, *(condition.name for condition in self._where)]
        self._joint_warnings = make_comparable(snapshots, compared) if len(snapshots) > 1 else []
        self._loaded: dict[Key, EstimatedTrial] = {}

    def front(self) -> Trials:
        return self.trials(self.shown)

    def pick(self) -> Trial:
        if self._recommended is None:
            raise NoMatch(self._why_empty())
        return self._to_trials([self._recommended])[self._recommended]

    def trial(self, id: int) -> Trial:
        self._first.trial(id)  # raises NotFound
        return self._to_trials([Key(0, id)])[Key(0, id)]

    def page(self, after: int, limit: int, states: Sequence[TrialState]) -> Trials:
        ids = self._first.ids(after, limit + 1, states)
        page = self.trials([Key(0, id) for id in ids[:limit]])
        return replace(page, next=str(ids[limit - 1]) if len(ids) > limit else None)

    def trials(self, keys: Sequence[Key]) -> Trials:
        """These trials, with the recommendation, the baseline and the warnings."""
        best_stock = self._choose(self._select(stock=True))
        found = self._to_trials([*keys, *filter(None, [self._recommended, best_stock, self._baseline])])
        estimator = self._first.estimator
        return Trials(
            search=self._first.search.name,
            objectives=[
                schemas.Objective(name=name, unit=estimator.unit(name), goal=estimator.goal(name))
                for name in self.names
            ],
            trials=[found[key] for key in keys],
            recommended=found[self._recommended] if self._recommended else None,
            best_stock=found[best_stock] if best_stock else None,
            baseline=found[self._baseline] if self._baseline else None,
            reused=sum(snapshot.search.stats.reused for snapshot in self._snapshots),
            warnings=self._warnings(),
        )

    def load(self, keys: Sequence[Key]) -> list[EstimatedTrial]:
        """Read these trials, each at most once."""
        for search, snapshot in enumerate(self._snapshots):
            missing = {key.id for key in keys if key.search == search and key not in self._loaded}
            for record in snapshot.trials(missing):
                self._loaded[Key(search, record.id)] = EstimatedTrial(snapshot.estimator, record)
        return [self._loaded[key] for key in keys]

    @cached_property
    def shown(self) -> list[Key]:
        """The selection. A large one is thinned evenly, but keeps its extremes and the recommended trial."""
        keys = self._selection.keys
        if len(keys) <= MOST_SHOWN or self._recommended is None:
            return keys
        kept = {*self._selection.front.argmin(0).tolist(), keys.index(self._recommended)}
        kept |= set(np.linspace(0, len(keys) - 1, MOST_SHOWN - len(kept)).astype(int).tolist())
        return [keys[index] for index in sorted(kept)]

    @cached_property
    def _selection(self) -> Selection:
        return self._select(stock=False)

    @cached_property
    def _ranks(self) -> dict[Key, int]:
        return dict(zip(self._selection.keys, self._selection.ranks.tolist(), strict=True))

    @cached_property
    def _members(self) -> list[Key]:
        return [key for key in self.shown if self._ranks[key] == 1]

    @cached_property
    def _recommended(self) -> Key | None:
        return self._choose(self._selection)

    @cached_property
    def _baseline(self) -> Key | None:
        return None if (id := self._first.search.stats.baseline) is None else Key(0, id)

    def _choose(self, among: Selection) -> Key | None:
        if not among.keys:
            return None
        if self._query.knee:
            return among.keys[knee(among.front)]
        return among.keys[best(among.front, list(self._weights.values()), self._selection.front)]

    def _select(self, stock: bool) -> Selection:
        if not self._started:
            return Selection([], np.empty((0, 0)), np.empty(0, np.intp))
        fronts = 1 if stock else self._query.ranks
        keys, blocks = [], []
        for search, snapshot in enumerate(self._snapshots):
            rows = self._best_rows(snapshot, stock, fronts)
            keys += [Key(search, row + 1) for row in rows.tolist()]
            blocks.append(self._points(snapshot, rows))
        points = np.vstack(blocks)
        if len(self._snapshots) > 1:
            kept = self._distinct(keys)
            keys, points = [keys[index] for index in kept], points[kept]
        ranks = ranked(points, fronts)
        order = np.lexsort((*points.T[::-1], ranks))
        order = order[ranks[order] > 0]
        return Selection([keys[index] for index in order], points[order], ranks[order])

    def _best_rows(self, snapshot: Snapshot, stock: bool, fronts: int) -> NDArray[np.intp]:
        """The rows of one search's own best fronts."""
        if self._asks_for_stored_front:
            ids = snapshot.search.stock_front if stock else snapshot.search.front
            return np.array(sorted(ids), np.intp) - 1
        where = [*self._where, STOCK] if stock else self._where
        (rows,) = snapshot.table.eligible(self.names, where).nonzero()
        return np.asarray(rows[ranked(snapshot.table.points(rows, self.names), fronts) > 0])

    @property
    def _asks_for_stored_front(self) -> bool:
        plain = len(self._snapshots) == 1 and self._query.ranks == 1 and not self._where
        return plain and set(self.names) == set(self._first.estimator.objectives)

    def _points(self, snapshot: Snapshot, rows: NDArray[np.intp]) -> NDArray[np.float64]:
        if not self._asks_for_stored_front or len(rows) > MOST_SHOWN:
            return snapshot.table.points(rows, self.names)
        signs = [snapshot.estimator.sign(name) for name in self.names]
        trials = self.load([Key(0, row + 1) for row in rows.tolist()])  # cheaper than whole columns
        values = [trial.metrics[name].value for trial in trials for name in self.names]
        return np.asarray(np.reshape(values, (-1, len(signs))) * signs)

    def _distinct(self, keys: Sequence[Key]) -> list[int]:
        """The indices to keep: of a shape that several searches hold, the copy with the most repeats."""
        repeats, shape_ids = [], []
        for search, snapshot in enumerate(self._snapshots):
            repeats.append(
                np.nansum([snapshot.table.column(columns.repeats(name)) for name in self.names], 0)
            )
            shape_ids.append(snapshot.shape_ids([key.id for key in keys if key.search == search]))
        kept: dict[str, int] = {}
        for index in np.argsort([-repeats[key.search][key.id - 1] for key in keys], kind="stable").tolist():
            kept.setdefault(shape_ids[keys[index].search][keys[index].id], index)
        return sorted(kept.values())

    def _to_trials(self, keys: Sequence[Key]) -> dict[Key, Trial]:
        keys = list(dict.fromkeys(keys))
        self.load([*keys, *self._members, *filter(None, [self._baseline])])
        metrics = (metric for snapshot in self._snapshots for metric in snapshot.search.metrics.values())
        derived = [metric.name for metric in metrics if metric.kind == "derived"]
        compared = list(dict.fromkeys([*self.names, *derived]))
        ties = {name: self._ties(name, keys) for name in compared}
        eligible = self._eligible([key for key in keys if key not in self._ranks])
        trials = {}
        for key in keys:
            trial = self._loaded[key]
            record, estimator = trial.record, trial.estimator
            conditions = [*estimator.limits, *self._where]
            trials[key] = Trial(
                id=record.id,
                state=record.state,
                reason=record.reason,
                shape=record.shape,
                metrics=trial.metrics,
                knobs=record.values,
                baseline=record.baseline,
                search=estimator.search.name,
                eligible=key in self._ranks or key in eligible,
                rank=self._ranks.get(key),
                confirmed=trial.confirmed(self.names),
                ties={name: others[key] for name, others in ties.items() if others.get(key)},
                borderline=[str(condition) for condition in conditions if trial.borderline(condition)],
                against_baseline=self._against_baseline(key, compared),
                failures=_failures(record),
                proxy_shape=estimator.search.scaled(record.shape),
                name=estimator.search.name_of(record.shape),
                warnings=trial.warnings,
            )
        return trials

    def _eligible(self, keys: Sequence[Key]) -> set[Key]:
        eligible: set[Key] = set()
        for search in {key.search for key in keys}:
            own = [key for key in keys if key.search == search]
            table = _table_of(self._snapshots[search].estimator, [self._loaded[key].record for key in own])
            rows = np.array([key.id - 1 for key in own])
            eligible.update(compress(own, table.eligible(self.names, self._where, rows)))
        return eligible

    def _ties(self, name: str, keys: Sequence[Key]) -> dict[Key, list[int | str]]:
        """For each complete trial with an interval in this metric, the members that it ties with."""
        ours = {}
        for key in keys:
            estimate = self._loaded[key].metrics.get(name)
            if estimate and estimate.low is not None and self._loaded[key].record.state == "complete":
                ours[key] = estimate
        members = [key for key in self._members if name in self._loaded[key].metrics]
        matrix = _tied(list(ours.values()), [self._loaded[key].metrics[name] for key in members])
        labels = [[self._label(key, search) for key in members] for search in range(len(self._snapshots))]
        return {
            key: [label for label in compress(labels[key.search], row) if label != key.id]
            for key, row in zip(ours, matrix.tolist(), strict=True)
        }

    def _label(self, key: Key, search: int) -> int | str:
        """How the trials of `search` refer to this one."""
        return key.id if key.search == search else f"{self._snapshots[key.search].search.name}:{key.id}"

    def _against_baseline(self, key: Key, names: Sequence[str]) -> dict[str, Difference]:
        if self._baseline is None or key == self._baseline:
            return {}
        trial, baseline = self._loaded[key], self._loaded[self._baseline]
        if trial.record.state != "complete" or baseline.record.state != "complete":
            return {}
        return {
            name: difference(trial.metrics[name], baseline.metrics[name], baseline.estimator.goal(name))
            for name in names
            if name in trial.metrics and name in baseline.metrics
        }

    def _why_empty(self) -> str:
        search = self._first.search
        if not self._started:
            status = ": ".join(filter(None, [search.state, search.reason]))
            return f"The search has no trials yet: it is {status}."
        return " ".join(
            self._about(snapshot, nearest_miss(snapshot, self.names, self._where))
            for snapshot in self._snapshots
        )

    def _warnings(self) -> list[str]:
        if not self._started:
            return [self._why_empty()]
        selected = len(self._selection.keys)
        warnings = [] if selected else [self._why_empty()]
        if len(self.shown) < selected:
            warnings.append(
                f"Only {len(self.shown):,} of {selected:,} members are shown, spread evenly; "
                "narrow the front with a condition."
            )
        for search, snapshot in enumerate(self._snapshots):
            members = [self._loaded[key] for key in self._members if key.search == search]
            unconfirmed = [trial.record.id for trial in members if not trial.confirmed(self.names)]
            warned = {trial.record.id: trial.warnings for trial in members}
            first = members[0].metrics if members else None
            own = front_warnings(snapshot, self.names, unconfirmed, first, warned)
            warnings += [self._about(snapshot, warning) for warning in own]
        return warnings + self._joint_warnings

    def _about(self, snapshot: Snapshot, sentence: str) -> str:
        return f"{snapshot.search.name}: {sentence}" if len(self._snapshots) > 1 else sentence


def _tied(ours: Sequence[Estimate], theirs: Sequence[Estimate]) -> NDArray[np.bool_]:
    """A gap's interval may be lopsided, so it decides its tie with the baseline itself."""
    matrix = tied(ours, theirs)
    for rows, others, view in ((ours, theirs, matrix), (theirs, ours, matrix.T)):
        for index, estimate in enumerate(rows):
            if is_baselines(estimate):
                view[index] = [difference(other, estimate, "min").verdict == "tie" for other in others]
    return matrix


def _table_of(estimator: Estimator, records: Sequence[TrialRecord]) -> MetricTable:
    """A table with only these trials' rows filled in, so that no stored column need be read."""
    search, rows = estimator.search, [record.id - 1 for record in records]
    entries = [columns.facts(record) | dict(columns.metric_values(search, record)) for record in records]

    def column(name: str) -> columns.Column:
        values = np.full(search.stats.trials, np.nan)
        values[rows] = [entry.get(name, np.nan) for entry in entries]
        return values

    return MetricTable(estimator, column)


def _failures(record: TrialRecord) -> list[Mapping[str, Any]]:
    return [
        {
            "metric": reading.metric,
            "seed": reading.seed,
            "error": reading.outcome.error,
            "traceback": reading.outcome.traceback,
        }
        for reading in record.readings
        if not reading.ok
    ]
