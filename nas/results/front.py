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
from nas.pareto.estimate import Difference, Estimate, chance_no_worse, tied
from nas.pareto.gap import difference, is_baselines
from nas.pareto.recommendation import OUTGROWN, Axis, Baseline, recommend
from nas.pareto.where import names_in
from nas.results import schemas
from nas.results.compare import make_comparable, setup_of
from nas.results.estimated import EstimatedTrial
from nas.results.query import Query
from nas.results.types import Trial, Trials
from nas.results.warnings import Note, front_warnings, nearest_miss
from nas.store import Estimator, MetricTable, Snapshot, TrialRecord, columns
from nas.store.metric_table import STOCK
from nas.store.records import TrialState

MOST_SHOWN = 1_000


class Key(NamedTuple):
    """A trial: the position of its search among those queried, and its id."""

    search: int
    id: int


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
        self._where = query.limits(self._first.estimator) if self._started else []
        self.names = list(self._weights)
        self._joint_warnings = []
        if len(snapshots) > 1:
            self._joint_warnings = make_comparable(snapshots, [*self.names, *names_in(self._where)])
            self._where = list(map(self._first.estimator.limit, self._where))  # on the common scale
        self._loaded: dict[Key, EstimatedTrial] = {}

    def front(self) -> Trials:
        return self.trials(self.shown)

    def pick(self) -> Trial:
        if self._recommended is None:
            raise NoMatch(f"{self._why_empty()} {self._choice[1]}")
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
        stock = self._select(stock=True)
        best_stock = self._choose(stock)[0] if stock.keys else None
        found = self._to_trials([*keys, *filter(None, [self._recommended, best_stock, self._baseline])])
        estimator, warnings = self._first.estimator, self._warnings()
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
            warnings=[note.text for note in warnings],
            reason=self._choice[1],
            notes=[note.text for note in warnings if note.decisive],
            setup=setup_of(self._first.search) if self._started else None,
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
    def _choice(self) -> tuple[Key | None, str]:
        return self._choose(self._selection) if self._selection.keys else (None, self._why_none())

    @property
    def _recommended(self) -> Key | None:
        return self._choice[0]

    @cached_property
    def _baseline(self) -> Key | None:
        return self._baseline_of(0)

    def _baseline_of(self, search: int) -> Key | None:
        return None if (id := self._snapshots[search].search.stats.baseline) is None else Key(search, id)

    @cached_property
    def axes(self) -> list[Axis]:
        """The objectives, starting with the one that a recommendation holds: the best measure of quality."""
        estimator = self._first.estimator

        def preference(name: str) -> tuple[bool, ...]:
            metric = estimator.metric(name)
            return metric.kind == "derived", metric.role == "quality", metric.cost == "expensive"

        held = sorted(self.names, key=preference, reverse=True)[:1]
        return [
            Axis(name, estimator.sign(name), _is_gap(estimator, name))
            for name in dict.fromkeys([*held, *self.names])
        ]

    @cached_property
    def baseline_to_match(self) -> EstimatedTrial | None:
        """None if it lacks a value, or is so far below the budget that every shape has a lower loss."""
        if self._baseline is None:
            return None
        (baseline,), search = self.load([self._baseline]), self._first.search
        budget, size = search.spec.budget, getattr(baseline.record.shape.params, search.spec.budget.count)
        outgrown = search.spec.baseline and budget.params and size < OUTGROWN * budget.params
        usable = baseline.record.state == "complete" and baseline.metrics.keys() >= set(self.names)
        return baseline if usable and not (outgrown and search.spec.space.kind != "list") else None

    def _choose(self, among: Selection) -> tuple[Key, str]:
        if self._query.knee:
            return among.keys[knee(among.front)], "It is where the front bends most."
        if self._query.weights:
            row = best(among.front, list(self._weights.values()), self._selection.front)
            first, *others = (axis for axis in self.axes if self._weights[axis.name])
            if not others:
                return among.keys[row], f"It has the {first.best} {first.name}."
            reason = "By these weights, its worst shortfall from the front's best is the least."
            return among.keys[row], reason
        front = among.front[:, [self.names.index(axis.name) for axis in self.axes]].tolist()
        row, reason = recommend(front, self.axes, self._to_match(among.keys[: len(front)]))
        return among.keys[row], reason

    def _to_match(self, members: Sequence[Key]) -> Baseline | None:
        if (baseline := self.baseline_to_match) is None or self._baseline is None:
            return None
        # Several searches may hold the baseline's shape, and the front has it once.
        loaded = self.load(members[:MOST_SHOWN])
        copies = {
            self._baseline,
            *(
                key
                for key, trial in zip(members, loaded, strict=False)
                if trial.record.shape == baseline.record.shape
            ),
        }

        def gains(row: int) -> bool:
            self.load([members[row]])
            return any(
                change.verdict == "better"
                for change in self._against_baseline(members[row], self.names).values()
            )

        return Baseline(
            point=[float(axis.sign * baseline.metrics[axis.name].value) for axis in self.axes],
            row=next((row for row, key in enumerate(members) if key in copies), None),
            allowed=bool(self._eligible([self._baseline])),
            chance=lambda row: self._chance(members[row]),
            gains=gains,
        )

    def _chance(self, key: Key) -> float | None:
        if self._baseline is None or key == self._baseline:
            return None
        trial, baseline = self.load([key, self._baseline])
        name, estimator = self.axes[0].name, baseline.estimator
        if not all(one.record.state == "complete" and name in one.metrics for one in (trial, baseline)):
            return None
        noisy = estimator.metric(name).noisy
        return chance_no_worse(trial.metrics[name], baseline.metrics[name], estimator.goal(name), noisy)

    def _why_none(self) -> str:
        """The baseline is worth keeping if it fails only limits that ask to improve on it."""
        estimator, keep = self._first.estimator, False
        if self._started and self._first.search.state == "finished" and (baseline := self.baseline_to_match):
            limits = [*estimator.limits, *self._where]
            plain = [limit for limit in limits if not (limit.relative or _is_gap(estimator, limit.names[0]))]
            keep = len(plain) < len(limits) and not estimator.misses(baseline.record, plain)
        return "Keep the baseline: no shape meets the limits." if keep else "No shape can be recommended."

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
        if not (keys := list(dict.fromkeys(keys))):
            return {}
        baselines = [self._baseline_of(search) for search in range(len(self._snapshots))]
        self.load([*keys, *self._members, *filter(None, baselines)])
        loaded = [key and self._loaded[key] for key in baselines]
        # A search's own limits are relative to its own baseline, and the query's to the first search's.
        limits = [
            [
                *((limit, own) for limit in snapshot.estimator.limits),
                *((limit, loaded[0]) for limit in self._where),
            ]
            for snapshot, own in zip(self._snapshots, loaded, strict=True)
        ]
        metrics = (metric for snapshot in self._snapshots for metric in snapshot.search.metrics.values())
        derived = [metric.name for metric in metrics if metric.kind == "derived"]
        compared = list(dict.fromkeys([*self.names, *derived]))
        ties = {name: self._ties(name, keys) for name in compared}
        eligible = self._eligible([key for key in keys if key not in self._ranks])
        trials = {}
        for key in keys:
            trial = self._loaded[key]
            record, estimator = trial.record, trial.estimator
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
                borderline=[
                    str(limit) for limit, base in limits[key.search] if trial.borderline(limit, base)
                ],
                against_baseline=self._against_baseline(key, compared),
                failures=_failures(record),
                proxy_shape=estimator.search.scaled(record.shape),
                name=estimator.search.name_of(record.shape),
                warnings=trial.warnings,
                chance=self._chance(key),
                why=self._choice[1] if key == self._recommended else None,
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
        searches, places = range(len(self._snapshots)), {key: place for place, key in enumerate(members)}
        labels = np.array([[self._label(key, search) for key in members] for search in searches], object)
        for key, row in zip(ours, matrix, strict=True):
            if key in places:
                row[places[key]] = False
        return {key: labels[key.search][row].tolist() for key, row in zip(ours, matrix, strict=True)}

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

    def _warnings(self) -> list[Note]:
        if not self._started:
            return [Note(self._why_empty())]
        selected = len(self._selection.keys)
        warnings = [] if selected else [Note(self._why_empty())]
        if len(self.shown) < selected:
            thinned = f"Only {len(self.shown):,} of {selected:,} members are shown, spread evenly"
            warnings.append(Note(f"{thinned}; narrow the front with a condition."))
        deciding = list(filter(None, [self._recommended, self._baseline]))
        for search, snapshot in enumerate(self._snapshots):
            members = [self._loaded[key] for key in self._members if key.search == search]
            unconfirmed = [trial.record.id for trial in members if not trial.confirmed(self.names)]
            warned = {trial.record.id: trial.warnings for trial in members}
            first = members[0].metrics if members else None
            chosen = {key.id: self._loaded[key].warnings for key in deciding if key.search == search}
            own = front_warnings(snapshot, self.names, unconfirmed, first, warned, chosen)
            warnings += [note._replace(text=self._about(snapshot, note.text)) for note in own]
        return warnings + list(map(Note, self._joint_warnings))

    def _about(self, snapshot: Snapshot, sentence: str) -> str:
        return f"{snapshot.search.name}: {sentence}" if len(self._snapshots) > 1 else sentence


def _is_gap(estimator: Estimator, name: str) -> bool:
    metric = estimator.search.metrics.get(name)
    return metric is not None and metric.is_gap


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
