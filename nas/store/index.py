"""What queries read in place of all trials: statistics, columns and fronts, updated incrementally."""

import math
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nas.metric_names import MetricName
from nas.pareto.dominance import undominated
from nas.pareto.estimate import Noise, relative, squares
from nas.pareto.where import Limit, names_in
from nas.store import columns
from nas.store.columns import PAGE, Column, final_values
from nas.store.estimator import Estimator
from nas.store.metric_table import STOCK, MetricTable
from nas.store.records import SearchRecord, SearchStats, TrialRecord

# For each objective, the sign that makes less better, and its column.
Axes = Sequence[tuple[int, Column]]

FEW_TRIALS, MOST_WARNINGS = 8, 10


class FrontIndex:
    """Keeps the search's `stats`, `front` and `stock_front`, and its columns, up to date in memory."""

    def __init__(self, search: SearchRecord) -> None:
        self._search, self._counter = search, StatsCounter(search)
        self._capacity = max(PAGE, 2 * len(search.trials))
        self._columns: defaultdict[str, Column] = defaultdict(lambda: np.full(self._capacity, np.nan))
        self._unsaved: set[tuple[str, int]] = set()
        for trial in search.trials:
            self._set(trial, columns.facts(trial) | dict(columns.metric_values(search, trial)))
        search.stats = self._counter.stats()
        search.front, search.stock_front = set(), set()
        self._deferred = False
        self._find_fronts()

    def table(self) -> MetricTable:
        """A view of the current values. Get a new one after any change."""
        return MetricTable(Estimator(self._search), self._column)

    def add(self, trial: TrialRecord) -> None:
        self._search.trials.append(trial)
        if trial.id > self._capacity:
            self._capacity *= 2
            for name, column in self._columns.items():
                self._columns[name] = np.pad(column, (0, len(column)), constant_values=np.nan)
        self._set(trial, columns.facts(trial))
        self._counter.count(trial, 1)
        self._search.stats = self._counter.stats()

    @contextmanager
    def changing(self, trial: TrialRecord) -> Iterator[None]:
        """Change the trial's readings or state within this block."""
        self._counter.count(trial, -1)
        yield
        self._counter.count(trial, 1)
        self._search.stats = self._counter.stats()
        self._set(trial, {columns.COMPLETED: np.nan} | dict(columns.metric_values(self._search, trial)))
        if not self._deferred:
            self._update_fronts(trial.id - 1)

    @contextmanager
    def changing_many(self) -> Iterator[None]:
        """The fronts are found anew after this block, which is quicker than following each change."""
        self._deferred = True
        yield
        self._deferred = False
        self._find_fronts()

    def take_pages(self) -> list[dict[str, object]]:
        """The pages that have changed since the last call."""
        unsaved, self._unsaved = sorted(self._unsaved), set()
        rows = []
        for name, page in unsaved:
            numbers = self._column(name)[page * PAGE : (page + 1) * PAGE].astype(columns.DTYPE).tobytes()
            rows.append({"search_id": self._search.id, "name": name, "page": page, "numbers": numbers})
        return rows

    def _column(self, name: str) -> Column:
        return self._columns[name][: len(self._search.trials)]

    def _set(self, trial: TrialRecord, values: dict[str, float]) -> None:
        for name, value in values.items():
            column, row = self._columns[name], trial.id - 1
            if column[row] != value and not (math.isnan(value) and math.isnan(column[row])):
                column[row] = value
                self._unsaved.add((name, row // PAGE))

    def _find_fronts(self) -> None:
        self._fronts = (_Front(()), _Front((STOCK,)))
        self._update_fronts(None)

    def _update_fronts(self, row: int | None) -> None:
        table, search = self.table(), self._search
        estimator = table.estimator
        limited = (name for name in names_in(estimator.conditions) if not estimator.is_fact(name))
        # A new search's metrics are defined one by one.
        if all(MetricName.parse(name).base in search.metrics for name in (*estimator.objectives, *limited)):
            search.front, search.stock_front = (front.update(table, row) for front in self._fronts)


class _Front:
    """An incremental Pareto front: an update compares only the trials whose membership can have changed.

    Its points hold timings as ratios, so a new reference time does not move them.
    """

    def __init__(self, where: Sequence[Limit]) -> None:
        self._where = where
        self._rows, self._points = np.empty(0, np.intp), np.empty((0, 0))
        self._eligible = np.zeros(0, np.bool_)
        self._bounds: list[float | None] = []

    def update(self, table: MetricTable, changed: int | None) -> set[int]:
        """The members' ids, after the trial in this row has changed. With None, any may have."""
        estimator = table.estimator
        axes = [(estimator.sign(name), table.column(name)) for name in estimator.objectives]
        entering = self._entering(table, changed)
        eligible = self._eligible[: estimator.search.stats.trials]
        contenders = [self._rows[eligible[self._rows]], entering]
        for index in np.flatnonzero(~eligible[self._rows] | (self._rows == changed)):
            # What this member used to beat may be on the front now, unless it still beats it.
            freed, row = eligible & _dominated(axes, self._points[index]), self._rows[index]
            if eligible[row]:
                now, reverse = _points(axes, np.array([row]))[0], [(-sign, column) for sign, column in axes]
                freed &= ~_dominated(axes, now) | _dominated(reverse, -now)
            contenders.append(np.flatnonzero(freed))
        if len(entering) or len(contenders) > 2:
            rows = np.unique(np.concatenate(contenders))
            self._rows = rows[undominated(_points(axes, rows))]
            self._points = _points(axes, self._rows)
        return set((self._rows + 1).tolist())

    def _entering(self, table: MetricTable, changed: int | None) -> NDArray[np.intp]:
        """Bring `_eligible` up to date, and give the eligible rows that are new or have changed."""
        estimator, names = table.estimator, table.estimator.objectives
        count = estimator.search.stats.trials
        if count > len(self._eligible):
            self._eligible = np.pad(self._eligible, (0, 2 * count - len(self._eligible)))
        # A new reference time, or a new value of the baseline, can take any trial across a limit.
        bounds = [estimator.scales.get(name) for name in names_in(estimator.conditions)]
        bounds += [limit.threshold if limit.is_known else None for limit in estimator.limits]
        if changed is None or bounds != self._bounds:
            now = table.eligible(names, self._where)
            new = now & ~self._eligible[:count]
            if changed is not None:
                new[changed] = now[changed]
            self._eligible[:count], self._bounds = now, bounds
            return np.flatnonzero(new)
        rows = np.array([changed])
        self._eligible[rows] = table.eligible(names, self._where, rows)
        return np.asarray(rows[self._eligible[rows]])


def _points(axes: Axes, rows: NDArray[np.intp]) -> NDArray[np.float64]:
    return np.column_stack([sign * column[rows] for sign, column in axes])


def _dominated(axes: Axes, point: NDArray[np.float64]) -> NDArray[np.bool_]:
    """The trials that the point weakly dominates."""
    tests = [
        column >= value if sign > 0 else column <= -value
        for (sign, column), value in zip(axes, point, strict=True)
    ]
    return np.asarray(np.logical_and.reduce(tests))


class StatsCounter:
    """Maintains SearchStats in constant time. To change a trial, count it with -1 before and 1 after."""

    def __init__(self, search: SearchRecord) -> None:
        self._search = search
        self._counts: Counter[str] = Counter()
        self._measured: Counter[str] = Counter()
        self._measurements = self._reused = self._largest_proxy = 0
        self._baseline: int | None = None
        self._kv_ratios: set[int] = set()
        self._proxies: dict[str, int] = {}
        self._twins: dict[str, set[int]] = {}
        self._fields: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._squares: dict[str, tuple[float, int]] = {}
        # By a value's name, its first reading and the proxy: the repeats of each trial that has those.
        self._repeats: defaultdict[Hashable, dict[int, Sequence[float]]] = defaultdict(dict)
        self._references: defaultdict[str, _Spread] = defaultdict(_Spread)
        # For each metric and for each text: the trials concerned, with their first error.
        self._failures: defaultdict[str, dict[int, str | None]] = defaultdict(dict)
        self._warnings: dict[str, dict[int, str | None]] = {}
        for trial in search.trials:
            self.count(trial, 1)

    def count(self, trial: TrialRecord, sign: int) -> None:
        self._counts[trial.state] += sign
        self._measurements += sign * len(trial.readings)
        self._baseline = trial.id if trial.baseline else self._baseline
        for reading in trial.readings:
            outcome = reading.outcome
            self._reused += sign * reading.reused
            if reading.ok:
                self._fields[reading.metric].update(dict.fromkeys(outcome.metrics))
            if outcome.reference:
                self._references[reading.metric].count(outcome.reference, sign)
            if outcome.source == "proxy":
                proxy = self._search.scaled(trial.shape) or trial.shape
                self._largest_proxy = max(self._largest_proxy, proxy.params.non_embedding)
                if (first := self._proxies.setdefault(proxy.id, trial.id)) != trial.id:
                    self._twins.setdefault(proxy.id, {first}).add(trial.id)
                self._kv_ratios.add(round(trial.shape.layers[0].attention.compression))
            if not reading.ok and trial.state == "infeasible":  # a result, not a failure
                self._failures[reading.metric].pop(trial.id, None)
            elif not reading.ok:
                self._failures[reading.metric].setdefault(trial.id, outcome.error)
            for text in outcome.warnings:
                if text in self._warnings or len(self._warnings) < MOST_WARNINGS:
                    self._warnings.setdefault(text, {})[trial.id] = text
        for name, values in final_values(self._search, trial).items():
            self._measured[name] += sign * (trial.state == "complete")
            if len(values) > 1:
                self._count_repeats(trial, name, values, sign)

    def _count_repeats(self, trial: TrialRecord, name: str, values: Sequence[float], sign: int) -> None:
        """Twins that share their runs count once, by the one that has the most repeats."""
        metric = self._search.metrics[MetricName.parse(name).base]
        if metric.cost != "expensive":
            self._add_squares(name, values, sign)
            return
        # Any two trials may have one accuracy. Steps have proxies of their own, but measure only losses.
        proxy = None if metric.kind == "step" else self._search.scaled(trial.shape) or trial.shape
        twins = self._repeats[name, values[0], proxy and proxy.id]
        self._add_squares(name, _longest(twins.values()), -1)
        if sign > 0:
            twins[trial.id] = values
        else:
            del twins[trial.id]
        self._add_squares(name, _longest(twins.values()), 1)

    def _add_squares(self, name: str, values: Sequence[float], sign: int) -> None:
        if values:
            total, dof = self._squares.get(name, (0.0, 0))
            own = squares(relative(values) if name in self._references else values)
            self._squares[name] = total + sign * own, dof + sign * (len(values) - 1)

    def stats(self) -> SearchStats:
        return SearchStats(
            counts={state: count for state, count in self._counts.items() if count},
            measurements=self._measurements,
            reused=self._reused,
            baseline=self._baseline,
            valued=list(self._fields),
            fields={name: list(fields) for name, fields in self._fields.items() if fields},
            measured=dict(self._measured),
            squares=dict(self._squares),
            references={name: spread.summary() for name, spread in self._references.items()},
            failures={name: _group(trials) for name, trials in self._failures.items() if trials},
            warnings={text: _group(trials) for text, trials in self._warnings.items()},
            largest_proxy=self._largest_proxy,
            kv_ratios=sorted(self._kv_ratios),
            twins=sorted(map(sorted, self._twins.values()))[:MOST_WARNINGS],
        )


def _longest(repeats: Iterable[Sequence[float]]) -> Sequence[float]:
    return max(repeats, key=lambda values: (len(values), values), default=())


def _group(trials: dict[int, str | None]) -> dict[str, Any]:
    ids = sorted(trials) if len(trials) <= FEW_TRIALS else []
    return {"count": len(trials), "ids": ids, "text": trials[ids[0]] if ids else next(iter(trials.values()))}


class _Spread:
    """The running median and relative standard deviation of the reference readings."""

    def __init__(self) -> None:
        self._sorted: list[float] = []
        self._sum = self._squares = 0.0

    def count(self, value: float, sign: int) -> None:
        if sign > 0:
            insort(self._sorted, value)
        else:
            del self._sorted[bisect_left(self._sorted, value)]
        self._sum += sign * value
        self._squares += sign * value * value

    def summary(self) -> tuple[float, float, int]:
        values, count = self._sorted, len(self._sorted)
        mean = self._sum / count
        spread = Noise.of_squares(self._squares - count * mean * mean, count - 1).sd / mean
        return (values[count // 2] + values[(count - 1) // 2]) / 2, spread, count
