"""Reading a search lazily, within one transaction."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import fields, replace
from datetime import UTC
from functools import cache, cached_property, lru_cache, partial
from json import loads
from operator import itemgetter
from typing import Any

import sqlalchemy as sa

from nas.errors import NotFound
from nas.plugins.metric import Metric, Outcome
from nas.shape import Shape
from nas.spec.schema import STORED, Spec
from nas.store import columns, lease
from nas.store import tables as t
from nas.store.database import Database
from nas.store.estimator import Estimator
from nas.store.metric_table import MetricTable
from nas.store.migrations.definitions import with_role_and_kind
from nas.store.records import JobRecord, Reading, SearchRecord, SearchStats, TrialRecord, TrialState

SEARCH_FIELDS = [field.name for field in fields(SearchRecord) if field.name in t.searches.c]
_JOB_FIELDS = [field.name for field in fields(JobRecord)]
# Learning curves are most of a database, and only `details` reads them.
_OUTCOME_FIELDS = [field.name for field in fields(Outcome) if field.name != "details"]
_AS_TEXT = {name for name in _OUTCOME_FIELDS if isinstance(t.measurements.c[name].type, sa.JSON)}
READING = [
    sa.cast(t.measurements.c[name], sa.Text) if name in _AS_TEXT else t.measurements.c[name]
    for name in ("id", "tokens", "seed", *_OUTCOME_FIELDS)
]
IDS_AT_ONCE = 5_000
_SAMPLED_TRIALS, _SAMPLED_ROWS = 200, 4_096


class Snapshot:
    """A search as of one moment. `search` has its statistics and fronts, but no trials."""

    def __init__(self, connection: sa.Connection, search: SearchRecord) -> None:
        self._connection, self.search = connection, search
        self.estimator = Estimator(search, self.trial)
        self.table = MetricTable(self.estimator, cache(lambda name: columns.read(connection, search, name)))

    def first_rows(self) -> MetricTable:
        """The table of the first few thousand trials, which are enough to judge the noise by."""
        read = partial(columns.read, self._connection, self.search, pages=_SAMPLED_ROWS // columns.PAGE)
        return MetricTable(self.estimator, cache(read))

    def trials(self, ids: Iterable[int] | None = None) -> list[TrialRecord]:
        """These trials, in this order; by default all."""
        if ids is None:
            return list(self._read(None).values())
        wanted, found = [int(id) for id in ids], dict[int, TrialRecord]()
        for start in range(0, len(wanted), IDS_AT_ONCE):
            found |= self._read(wanted[start : start + IDS_AT_ONCE])
        return [found[id] for id in wanted]

    def trial(self, id: int) -> TrialRecord:
        if not 1 <= id <= (count := self.search.stats.trials):
            held = f"its trials run from 1 to {count}" if count else "it has none yet"
            raise NotFound(f"the search {self.search.name!r} has no trial {id}; {held}")
        return self.trials([id])[0]

    def ids(self, after: int, limit: int, states: Sequence[TrialState] = ()) -> list[int]:
        """The next trials after this id, of any state or of these."""
        query = sa.select(t.trials.c.id).filter_by(search_id=self.search.id).where(t.trials.c.id > after)
        if states:
            stored = set(states)
            if not self.search.held:
                stored = stored | {"running"} if "queued" in stored else stored - {"running"}
            query = query.where(t.trials.c.state.in_(sorted(stored)))
        return list(self._connection.scalars(query.order_by(t.trials.c.id).limit(limit)))

    def ids_of(self, shape_ids: Collection[str]) -> list[int]:
        """The trials that have these shapes."""
        query = sa.select(t.trials.c.id).filter_by(search_id=self.search.id).order_by(t.trials.c.id)
        return list(self._connection.scalars(query.where(t.trials.c.shape_id.in_(shape_ids))))

    def shape_ids(self, ids: Sequence[int]) -> dict[int, str]:
        query = sa.select(t.trials.c.id, t.trials.c.shape_id).filter_by(search_id=self.search.id)
        if len(ids) <= IDS_AT_ONCE:
            query = query.where(t.trials.c.id.in_(ids))
        return {row.id: row.shape_id for row in self._connection.execute(query)}

    def details(self, readings: Sequence[Reading]) -> list[dict[str, Any]]:
        table = t.measurements.c
        query = sa.select(table.id, table.details).where(table.id.in_([reading.id for reading in readings]))
        found = {row.id: row.details for row in self._connection.execute(query)}
        return [found[reading.id] for reading in readings]

    def sample(self) -> Iterator[TrialRecord]:
        """The first trials and the front, which show what kinds of shape it holds. Read on first use."""
        yield from self._sample

    @cached_property
    def _sample(self) -> list[TrialRecord]:
        first = range(1, min(self.search.stats.trials, _SAMPLED_TRIALS) + 1)
        return self.trials({*first, *sorted(self.search.front)[:_SAMPLED_TRIALS]})

    def faults(self, name: str) -> list[str]:
        """What an earlier version got wrong in this metric's values, judged by the `sample`."""
        spec, reference = self.search.spec.as_planned(self.search.inputs), self.search.inputs.get("reference")
        if reference is None:
            return []
        current = self.search.metrics[name].revised(Shape.from_dict(reference), spec.contexts)
        return self.search.faults(current, self.sample())

    def tokenizer(self) -> str | None:
        query = sa.select(t.searches.c.tokenizer).filter_by(id=self.search.id)
        text: str | None = self._connection.scalar(query)
        return text

    def _read(self, ids: Sequence[int] | None) -> dict[int, TrialRecord]:
        own, body = t.trials.c, sa.cast(t.shapes.c.body, sa.Text)
        listed = sa.select(own.id, body, own.knobs, own.baseline, own.state, own.reason, own.completed)
        listed = listed.join_from(t.trials, t.shapes).where(own.search_id == self.search.id).order_by(own.id)
        links = sa.select(*READING, t.readings.c.metric, t.readings.c.reused, t.readings.c.trial_id)
        links = links.join_from(t.readings, t.measurements).where(t.readings.c.search_id == self.search.id)
        if ids is not None:
            listed, links = listed.where(t.trials.c.id.in_(ids)), links.where(t.readings.c.trial_id.in_(ids))
        trials = {}
        for id, shape, knobs, baseline, stored, *rest in self._connection.execute(listed).all():
            state: TrialState = "queued" if stored == "running" and not self.search.held else stored
            trials[id] = TrialRecord(id, _shape(shape), knobs, baseline, state, *rest)
        for row in sorted(self._connection.execute(links).all(), key=itemgetter(0)):  # the oldest first
            *_, metric, reused, trial_id = row
            trials[trial_id].readings.append(to_reading(row, metric, reused))
        return trials


@lru_cache(maxsize=4096)
def _shape(body: str) -> Shape:
    """Shapes never change, and checking and counting one is most of the cost of reading a trial."""
    return Shape.from_dict(loads(body))


def to_reading(row: Sequence[Any], metric: str, reused: bool) -> Reading:
    """From a row that starts with the columns of READING."""
    return _reading(metric, reused, *row[: len(READING)])


@lru_cache(maxsize=8192)
def _reading(metric: str, reused: bool, id: int, tokens: int | None, seed: int, *cells: Any) -> Reading:
    """A running search is asked for nearly the same front again and again, so rows are decoded once."""
    outcome = {
        name: loads(cell) if name in _AS_TEXT and cell else cell
        for name, cell in zip(_OUTCOME_FIELDS, cells, strict=True)
    }
    return Reading(metric, tokens, seed, Outcome(**outcome), reused, id)


def read_search(database: Database, connection: sa.Connection, name: str) -> SearchRecord | None:
    """The search without its trials."""
    own = [t.searches.c[field] for field in (*SEARCH_FIELDS, "cancelled")]
    query = sa.select(*own, *lease.columns(database), *(t.jobs.c[field] for field in _JOB_FIELDS))
    row = connection.execute(query.outerjoin(t.jobs).where(t.searches.c.name == name)).first()
    if row is None:
        return None
    stored = {field: getattr(row, field) for field in SEARCH_FIELDS}
    stored.update(spec=Spec.model_validate(row.spec, context=STORED), stats=SearchStats(**row.stats))
    search = SearchRecord(**stored)
    search.created = (
        search.created.astimezone(UTC) if search.created.tzinfo else search.created.replace(tzinfo=UTC)
    )
    search.held = lease.is_held(row)
    if row.task is not None:
        search.job = JobRecord(**{field: getattr(row, field) for field in _JOB_FIELDS})

    definitions = (
        sa.select(t.metrics.c.definition).filter_by(search_id=search.id).order_by(t.metrics.c.position)
    )
    search.metrics = {
        stored["name"]: Metric(**with_role_and_kind(stored)) for stored in connection.scalars(definitions)
    }
    members = sa.select(t.front.c.trial_id, t.front.c.stock_only).filter_by(search_id=search.id)
    for id, stock_only in connection.execute(members):
        (search.stock_front if stock_only else search.front).add(id)

    if not search.held:  # its driver may have been killed before it could say so
        counts = dict(search.stats.counts)
        if running := counts.pop("running", 0):
            counts["queued"] = counts.get("queued", 0) + running
        search.stats, search.progress = replace(search.stats, counts=counts), None
        if search.state == "running":
            search.state = "cancelled" if row.cancelled else "interrupted"
    if search.job and search.job.pending and search.job.kind == "search" and search.state != "running":
        search.state, search.reason = "queued", None
    return search
