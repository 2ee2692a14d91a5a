"""Each trial's means and shape facts, stored as pages of packed columns. They are derived from readings."""

from collections.abc import Iterator
from statistics import fmean

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from nas.metric_names import MetricName
from nas.pareto.where import SHAPE_FACTS
from nas.store import tables as t
from nas.store.estimator import unscaled
from nas.store.records import SearchRecord, TrialRecord

Column = NDArray[np.float64]

PAGE = 512
DTYPE = np.dtype("<f8")
# No metric's name has a "#". A trial that lacks a value has NaN.
COMPLETED = "#completed"


def fact(name: str) -> str:
    return f"#{name}"


def repeats(name: str) -> str:
    return f"{MetricName.parse(name).base}#repeats"


def facts(trial: TrialRecord) -> dict[str, float]:
    return {fact(name): float(of(trial.shape)) for name, of in SHAPE_FACTS.items()}


def final_values(search: SearchRecord, trial: TrialRecord) -> dict[str, list[float]]:
    """The trial's readings at the last rung, by the name of each value; timings as ratios."""
    found: dict[str, list[float]] = {}
    for reading in trial.readings:
        if reading.ok and reading.tokens == search.metrics[reading.metric].tokens:
            found.setdefault(reading.metric, []).append(unscaled(reading, None))
            for field, value in reading.outcome.metrics.items():
                name = MetricName.parse(reading.metric)._replace(field=field)
                found.setdefault(str(name), []).append(value)
    return found


def metric_values(search: SearchRecord, trial: TrialRecord) -> Iterator[tuple[str, float]]:
    """The trial's entries in all columns, except the facts of its shape."""
    if trial.state == "complete":
        yield COMPLETED, trial.completed or 0.0
    for name, values in final_values(search, trial).items():
        yield name, fmean(values)
        if name in search.metrics and search.metrics[name].noisy:
            yield repeats(name), len(values)


def read(connection: sa.Connection, search: SearchRecord, name: str, pages: int = 2**20) -> Column:
    """A number for each trial of the first `pages`, in order. Pages may be short, or missing."""
    column = np.full(min(search.stats.trials, pages * PAGE), np.nan)
    query = sa.select(t.columns.c.page, t.columns.c.numbers).filter_by(search_id=search.id, name=name)
    for page, packed in connection.execute(query.where(t.columns.c.page < pages)):
        numbers = np.frombuffer(packed, DTYPE)
        column[page * PAGE : page * PAGE + len(numbers)] = numbers
    return column
