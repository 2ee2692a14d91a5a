"""All of a search's trials as arrays of means, and the one definition of which may be on a front."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from nas.pareto.where import Condition, Limit, names_in
from nas.store import columns
from nas.store.columns import Column
from nas.store.estimator import Estimator

Rows = NDArray[np.intp] | slice
Mask = NDArray[np.bool_]
ALL = slice(None)
STOCK = Condition(("stock",), "==", "true").limit(lambda _: "")


class MetricTable:
    """A trial's row is its id minus one. `column` gives the values of one of `nas.store.columns`."""

    def __init__(self, estimator: Estimator, column: Callable[[str], Column]) -> None:
        self.estimator, self.column = estimator, column

    def means(self, name: str, rows: Rows = ALL) -> Column:
        if self.estimator.is_fact(name):
            return self.column(columns.fact(name))[rows]
        return self.column(name)[rows] * self.estimator.scales.get(name, 1)

    def totals(self, condition: Condition, rows: Rows = ALL) -> Column:
        return np.asarray(condition.total(lambda name: self.means(name, rows)))

    def measured(self, names: Sequence[str], rows: Rows = ALL) -> Mask:
        """The complete trials that have all of these values."""
        mask = ~np.isnan(self.column(columns.COMPLETED)[rows])
        for name in names:
            if not self.estimator.is_fact(name):
                mask &= ~np.isnan(self.column(name)[rows])
        return mask

    def contenders(self, names: Sequence[str], where: Sequence[Condition], rows: Rows = ALL) -> Mask:
        """The trials that are eligible if they meet the limits and `where`."""
        search = self.estimator.search
        mask = self.measured([*names, *names_in([*self.estimator.conditions, *where])], rows)
        if search.inputs.get("baseline_objection") and search.stats.baseline:
            numbers = np.arange(search.stats.trials) if isinstance(rows, slice) else rows
            mask &= numbers != search.stats.baseline - 1
        return mask

    def eligible(self, names: Sequence[str], where: Sequence[Limit] = (), rows: Rows = ALL) -> Mask:
        """The trials that may be on a front."""
        mask = self.contenders(names, where, rows)
        for limit in (*self.estimator.limits, *where):
            mask &= limit.holds(self.totals(limit, rows))
        return mask

    def rows_by_completion(self, names: Sequence[str]) -> NDArray[np.intp]:
        """The rows of the eligible trials, in the order in which they were completed."""
        rows = np.flatnonzero(self.eligible(names))
        return rows[np.argsort(self.column(columns.COMPLETED)[rows], kind="stable")]

    def shortfalls(self, limits: Sequence[Limit]) -> NDArray[np.float64]:
        """By limit and trial, how far it is from being met: negative if it is, and NaN if unknown."""
        found = [limit.shortfall(self.totals(limit)) for limit in limits]
        return np.reshape(found, (len(limits), self.estimator.search.stats.trials))

    def points(self, rows: Rows, names: Sequence[str]) -> NDArray[np.float64]:
        """The trials' means, with those to be maximised negated."""
        return np.column_stack([self.estimator.sign(name) * self.means(name, rows) for name in names])
