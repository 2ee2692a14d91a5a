"""Finding the measurements of shapes that have the same proxy."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import sqlalchemy as sa

from nas.plugins.metric import Metric
from nas.store import tables as t
from nas.store.database import Database, with_retries
from nas.store.read import READING, to_reading
from nas.store.records import Reading, SearchRecord


class TwinReading(NamedTuple):
    """The `reading` has its details. It is `reused` if the search that asks did not take it."""

    shape_id: str
    reading: Reading


def twin_readings(
    database: Database, search: SearchRecord, metric: Metric, run_id: str, seed: int
) -> list[TwinReading]:
    """Comparable measurements of any length whose details have this id. The search's own come first."""
    table, links = t.measurements.c, t.readings.c
    own = sa.exists().where(links.measurement_id == table.id, links.search_id == search.id, ~links.reused)
    query = sa.select(*READING, table.details, table.shape_id, own.label("own")).where(
        table.setup == metric.setup,
        table.seed == seed,
        # As text, since PostgreSQL refuses to look into some JSON that it stores.
        sa.cast(table.details, sa.Text).contains(run_id),
    )

    def read() -> Sequence[Any]:
        with database.reading() as connection:
            return connection.execute(query).all()

    found = []
    for row in sorted(with_retries(read), key=lambda row: (not row.own, row.id)):
        reading = to_reading(row, metric.name, reused=not row.own)
        outcome = replace(reading.outcome, details=row.details)
        found.append(TwinReading(row.shape_id, replace(reading, outcome=outcome)))
    return found
