"""All that follows from a search's readings, kept in step one trial at a time: tally, columns and fronts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from nas.metric_names import MetricName
from nas.pareto.dominance import undominated
from nas.pareto.where import Condition
from nas.store import columns
from nas.store.board import STOCK, Board
from nas.store.columns import PAGE, Column
from nas.store.records import SearchRecord, TrialRecord
from nas.store.standings import Standings
from nas.store.tally import Tallier

# For each objective, the sign that makes less better, and its column.
Axes = Sequence[tuple[int, Column]]


class Ledger:
    """It sets the search's `tally`, `front` and `stock_front`."""

    def __init__(self, search: SearchRecord) -> None:
        self._search, self._tallier = search, Tallier(search)
        self._room = max(PAGE, 2 * len(search.trials))
        self._columns: defaultdict[str, Column] = defaultdict(lambda: np.full(self._room, np.nan))
        self._unsaved: set[tuple[str, int]] = set()
        for trial in search.trials:
            self._set(trial, columns.facts(trial) | dict(columns.figures(search, trial)))
        search.tally = self._tallier.tally()
        self._fronts = (_Front(()), _Front((STOCK,)))
        search.front, search.stock_front = set(), set()
        self._update_fronts(None)

    def board(self) -> Board:
        """The search as it is now. Ask again after it changes."""
        return Board(Standings(self._search), self._column)

    def add(self, trial: TrialRecord) -> None:
        self._search.trials.append(trial)
        if trial.id > self._room:
            self._room *= 2
            for name, column in self._columns.items():
                self._columns[name] = np.pad(column, (0, self._room - len(column)), constant_values=np.nan)
        self._set(trial, columns.facts(trial))
        self._tallier.count(trial, 1)
        self._search.tally = self._tallier.tally()

    @contextmanager
    def changing(self, trial: TrialRecord) -> Iterator[None]:
        """Within this, give the trial more readings or another state."""
        self._tallier.count(trial, -1)
        yield
        self._tallier.count(trial, 1)
        self._search.tally = self._tallier.tally()
        self._set(trial, {columns.COMPLETED: np.nan} | dict(columns.figures(self._search, trial)))
        self._update_fronts(trial.id - 1)

    def take_pages(self) -> list[dict[str, object]]:
        """The pages that have changed since the last call."""
        unsaved, self._unsaved = sorted(self._unsaved), set()
        return [
            {
                "search_id": self._search.id,
                "name": name,
                "page": page,
                "numbers": self._column(name)[page * PAGE : (page + 1) * PAGE]
                .astype(columns.DTYPE)
                .tobytes(),
            }
            for name, page in unsaved
        ]

    def _column(self, name: str) -> Column:
        return self._columns[name][: len(self._search.trials)]

    def _set(self, trial: TrialRecord, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            column, row = self._columns[name], trial.id - 1
            if column[row] != value and not (np.isnan(value) and np.isnan(column[row])):
                column[row] = value
                self._unsaved.add((name, row // PAGE))

    def _update_fronts(self, row: int | None) -> None:
        board, search = self.board(), self._search
        standings = board.standings
        limited = (each.name for each in standings.limits if not standings.is_fact(each.name))
        # A new search's metrics are defined one by one.
        if all(MetricName.parse(name).base in search.metrics for name in (*standings.objectives, *limited)):
            search.front, search.stock_front = (front.update(board, row) for front in self._fronts)


class _Front:
    """A front that looks again at only those trials whose place on it can have changed.

    Its points hold timings as ratios, which a new reference time leaves as they are.
    """

    def __init__(self, where: Sequence[Condition]) -> None:
        self._where = where
        self._rows, self._points = np.empty(0, np.intp), np.empty((0, 0))
        self._eligible = np.zeros(0, np.bool_)
        self._limit_scales: list[float | None] = []

    def update(self, board: Board, changed: int | None) -> set[int]:
        """The members' ids, now that the trial of this row has changed, or any may have."""
        standings = board.standings
        axes = [
            (1 if standings.goal(name) == "min" else -1, board.column(name)) for name in standings.objectives
        ]
        entering = self._entering(board, changed)
        eligible = self._eligible[: standings.search.tally.trials]
        contenders = [self._rows[eligible[self._rows]], entering]
        for index in np.flatnonzero(~eligible[self._rows] | (self._rows == changed)):
            # What this member used to beat may be on the front now, unless it still beats it.
            freed, row = eligible & _behind(axes, self._points[index]), self._rows[index]
            if eligible[row]:
                now, reverse = _points(axes, np.array([row]))[0], [(-sign, each) for sign, each in axes]
                freed &= ~_behind(axes, now) | _behind(reverse, -now)
            contenders.append(np.flatnonzero(freed))
        if len(entering) or len(contenders) > 2:
            rows = np.unique(np.concatenate(contenders))
            self._rows = rows[undominated(_points(axes, rows))]
            self._points = _points(axes, self._rows)
        return set((self._rows + 1).tolist())

    def _entering(self, board: Board, changed: int | None) -> NDArray[np.intp]:
        """Bring `_eligible` up to date, and give the eligible rows that are new or have changed."""
        standings, names = board.standings, board.standings.objectives
        count = standings.search.tally.trials
        if count > len(self._eligible):
            self._eligible = np.pad(self._eligible, (0, 2 * count - len(self._eligible)))
        limit_scales = [standings.scales.get(each.name) for each in standings.limits]
        # A new reference time can take any trial across a limit in milliseconds.
        if changed is None or limit_scales != self._limit_scales:
            now = board.eligible(names, self._where)
            new = now & ~self._eligible[:count]
            if changed is not None:
                new[changed] = now[changed]
            self._eligible[:count], self._limit_scales = now, limit_scales
            return np.flatnonzero(new)
        rows = np.array([changed])
        self._eligible[rows] = board.eligible(names, self._where, rows)
        return np.asarray(rows[self._eligible[rows]])


def _points(axes: Axes, rows: NDArray[np.intp]) -> NDArray[np.float64]:
    return np.column_stack([sign * column[rows] for sign, column in axes])


def _behind(axes: Axes, point: NDArray[np.float64]) -> NDArray[np.bool_]:
    """The trials that are nowhere better than the point."""
    tests = [
        column >= value if sign > 0 else column <= -value
        for (sign, column), value in zip(axes, point, strict=True)
    ]
    return np.asarray(np.logical_and.reduce(tests))
