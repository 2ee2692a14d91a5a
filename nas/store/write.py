"""The one way that results reach the database: through the driver that holds the search's lease."""

import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, fields, replace
from datetime import UTC, datetime
from typing import Any, TypeVar

import sqlalchemy as sa

from nas.errors import Busy, NasError
from nas.plugins.metric import Metric, Outcome
from nas.shape import Shape
from nas.store import lease, queue
from nas.store import tables as t
from nas.store.database import with_retries
from nas.store.index import FrontIndex
from nas.store.metric_table import MetricTable
from nas.store.records import Reading, SearchRecord, SearchState, TrialRecord, Verdict
from nas.store.store import Store

T = TypeVar("T")

HEARTBEAT_SECONDS = 1.0
_OUTCOME_FIELDS = [field.name for field in fields(Outcome)]


class SearchWriter:
    """Holds a search in memory, and writes each change together with the front that follows from it.

    With an `owner`, it takes over the lease that a job runner claimed. When the search is cancelled or
    taken over, it interrupts the main thread. `progress` is stored with the next heartbeat.
    """

    def __init__(self, store: Store, name: str, owner: str | None = None) -> None:
        self.store, self._database, self._name = store, store.database, name
        self._owner, self._job = owner or lease.new_owner(), owner is not None
        self.cancelled = False
        self.progress: dict[str, Any] | None = None
        self._closed, self._closing = threading.Event(), threading.Lock()
        with self._database.writing() as connection:
            row = lease.lock(self._database, connection, name)
            if row.owner != owner or owner is None:
                lease.require_free(row)
            values = lease.taken(self._database, self._owner) | {"cancelled": self._job and row.cancelled}
            self.was_finished = row.state == "finished"
            self._row = t.searches.update().filter_by(id=row.id)
            connection.execute(self._row.values(values))
            connection.execute(
                t.trials.update().filter_by(search_id=row.id, state="running").values(state="queued")
            )
        threading.Thread(target=self._heartbeat, daemon=True).start()
        self.search: SearchRecord = store.load(name)
        self._staged: Counter[int] = Counter()
        self._together: dict[int, TrialRecord] | None = None
        self._clock = time.monotonic()
        self._rebuild(lambda _: None)

    @property
    def seconds(self) -> float:
        """The wall time spent on the search so far."""
        return self.search.seconds + time.monotonic() - self._clock

    def table(self) -> MetricTable:
        return self._index.table()

    def update(self, **changes: Any) -> None:
        """Change fields of the search itself."""
        row = {name: value.to_dict() if name == "spec" else value for name, value in changes.items()}
        vars(self.search).update({name: value for name, value in changes.items() if name != "tokenizer"})
        if "seconds" in changes:
            self._clock = time.monotonic()
        self._write(lambda connection: connection.execute(self._row, row))

    def require_lease(self) -> None:
        """Raises Busy if another driver has taken over."""
        self._write(lambda _: None)

    def add_trial(self, shape: Shape, values: dict[str, Any] | None, baseline: bool = False) -> TrialRecord:
        return self.add_trials([(shape, values)], baseline)[0]

    def add_trials(
        self, shapes: Sequence[tuple[Shape, dict[str, Any] | None]], baseline: bool = False
    ) -> list[TrialRecord]:
        """Queue these shapes, with their knobs' values, in one transaction."""
        first, common = len(self.search.trials) + 1, {"search_id": self.search.id, "baseline": baseline}
        trials = [
            TrialRecord(id, shape, values, baseline) for id, (shape, values) in enumerate(shapes, first)
        ]
        rows: list[dict[str, Any]] = [
            common | {"id": trial.id, "shape_id": trial.shape.id, "knobs": trial.values, "state": "queued"}
            for trial in trials
        ]

        def write(connection: sa.Connection) -> None:
            # In one order, or two searches that add the same shapes could lock each other out.
            bodies = [
                {"id": shape.id, "body": shape.to_dict()}
                for shape, _ in sorted(shapes, key=lambda pair: pair[0].id)
            ]
            connection.execute(self._database.insert(t.shapes).on_conflict_do_nothing(), bodies)
            connection.execute(t.trials.insert(), rows)

        for trial in trials:
            self._index.add(trial)
        self._write(write)
        return trials

    def stage(self, trial: TrialRecord, readings: Sequence[Reading], charge: float = 1.0) -> None:
        """Add readings to a trial in memory, so that its state can be judged. `commit` stores them.

        `charge` is the share of their time that counts as compute.
        """
        with self._index.changing(trial):
            trial.readings += readings
        self._staged[trial.id] += len(readings)
        seconds = sum(reading.outcome.seconds for reading in readings if reading.id is None)
        self.search.compute += charge * seconds

    def commit(self, trial: TrialRecord, verdict: Verdict) -> None:
        """Store the trial's staged readings, its state and the front, in one transaction."""
        if verdict != (trial.state, trial.reason):
            with self._index.changing(trial):
                trial.state, trial.reason = verdict
                trial.completed = (trial.completed or time.time()) if trial.state == "complete" else None
        if self._together is None:
            self._store([trial])
        else:
            self._together[trial.id] = trial

    @contextmanager
    def together(self, count: int) -> Iterator[None]:
        """The commits of `count` trials within this block share one transaction, at its end."""
        if count < 2:
            yield
            return
        trials = self._together = dict[int, TrialRecord]()
        with self._index.changing_many():
            yield
        self._together = None
        self._store(list(trials.values()))

    def _store(self, trials: Sequence[TrialRecord]) -> None:
        new = {
            trial.id: trial.readings[len(trial.readings) - self._staged.pop(trial.id, 0) :]
            for trial in trials
        }
        states = [
            {"trial": trial.id, "state": trial.state, "reason": trial.reason, "completed": trial.completed}
            for trial in trials
        ]

        def write(connection: sa.Connection) -> dict[int, list[Reading]]:
            connection.execute(
                t.trials.update().filter_by(search_id=self.search.id, id=sa.bindparam("trial")), states
            )
            return self._link(connection, new)

        self._keep(self._write(write))

    def define(self, metric: Metric, readings: Mapping[int, Sequence[Reading]]) -> None:
        """Add or replace a metric, and give it just these readings, by trial. They may be stored or new."""
        search = self.search
        search.metrics[metric.name] = metric
        unused: set[int | None] = set()
        if metric.kind == "derived":  # no other search can use its values, so those that it drops are deleted
            unused = _ids(search.readings_of(metric.name)) - _ids(readings)
        for trial in search.trials:
            trial.readings = [reading for reading in trial.readings if reading.metric != metric.name]
            trial.readings += readings.get(trial.id, ())
        row = {
            "search_id": search.id,
            "name": metric.name,
            "position": list(search.metrics).index(metric.name),
            "definition": asdict(metric),
        }

        def write(connection: sa.Connection) -> dict[int, list[Reading]]:
            connection.execute(t.metrics.delete().filter_by(search_id=search.id, name=metric.name))
            connection.execute(t.metrics.insert(), row)
            connection.execute(t.readings.delete().filter_by(search_id=search.id, metric=metric.name))
            connection.execute(t.measurements.delete().where(t.measurements.c.id.in_(unused)))
            return self._link(connection, readings)

        self._keep(self._rebuild(write))

    def redefine(self, metric: Metric, retried: Collection[int]) -> None:
        """Define a metric, and drop the readings that must be taken again.

        Those are all of them if its setup has changed. Otherwise they are those of the shapes that a
        revision changes, and the failed ones of the `retried` trials.
        """
        old = self.search.metrics.get(metric.name)
        stored = self.search.readings_of(metric.name) if old and old.setup == metric.setup else {}
        kept = {
            id: [reading for reading in readings if reading.outcome.state != "failed" or id not in retried]
            for id, readings in stored.items()
            if not self.search.faults(metric, [self.search.trials[id - 1]])
        }
        self.define(metric, kept)

    def close(
        self, state: SearchState | None, reason: str | None, error: NasError | None = None, over: bool = True
    ) -> None:
        """Give up the lease. If the job is `over`, end it, with `error` if it failed.

        Without a `state`, the search keeps its own. Nothing else is written from memory, since an
        interruption may have left it inconsistent.
        """
        with self._closing:
            self._closed.set()

        def write() -> None:
            with self._database.writing() as connection:
                self._renew(connection, {})
                if over and (self._job or self.cancelled):
                    queue.end(connection, self.search.id, error)
                elif state == "finished":
                    queue.mark_done(connection, self.search.id)
                asked = {} if over else {"cancelled": t.searches.c.cancelled}  # kept for the next runner
                ending = {} if state is None else {"state": state, "reason": reason}
                connection.execute(self._row.values(lease.RELEASED | asked | ending))

        with_retries(write) if over else write()

    def _link(
        self, connection: sa.Connection, readings: Mapping[int, Sequence[Reading]]
    ) -> dict[int, list[Reading]]:
        """Give these trials their readings, and store the new ones. Returns them with their ids."""
        pairs = [(id, reading) for id, given in readings.items() for reading in given]
        rows = [self._measurement(id, reading) for id, reading in pairs if reading.id is None]
        insert = t.measurements.insert().returning(t.measurements.c.id, sort_by_parameter_order=True)
        new_ids = iter(connection.scalars(insert, rows).all() if rows else ())
        stored, links = dict[int, list[Reading]](), []
        for id, reading in pairs:
            if reading.id is None:
                reading = replace(reading, id=next(new_ids), outcome=replace(reading.outcome, details={}))
            stored.setdefault(id, []).append(reading)
            link = {"trial_id": id, "metric": reading.metric, "measurement_id": reading.id}
            links.append(link | {"reused": reading.reused, "search_id": self.search.id})
        if links:
            connection.execute(t.readings.insert(), links)
        return stored

    def _measurement(self, trial: int, reading: Reading) -> dict[str, Any]:
        metric, shape = self.search.metrics[reading.metric], self.search.trials[trial - 1].shape
        return {name: getattr(reading.outcome, name) for name in _OUTCOME_FIELDS} | {
            "key": metric.key(shape, reading.tokens, reading.seed),
            "setup": metric.setup,
            "shape_id": shape.id,
            "objective": metric.objective,
            "version": metric.version,
            "conditions": metric.conditions,
            "tokens": reading.tokens,
            "seed": reading.seed,
            "created": datetime.now(UTC),
        }

    def _keep(self, stored: Mapping[int, list[Reading]]) -> None:
        """Put the stored readings in the place of each trial's last ones."""
        for id, readings in stored.items():
            self.search.trials[id - 1].readings[-len(readings) :] = readings

    def _rebuild(self, change: Callable[[sa.Connection], T]) -> T:
        """Make the change, and recompute the whole index from the readings."""

        def write(connection: sa.Connection) -> T:
            for table in (t.front, t.columns):
                connection.execute(table.delete().filter_by(search_id=self.search.id))
            return change(connection)

        self._index = FrontIndex(self.search)
        self._stored_fronts: set[tuple[int, bool]] = set()
        return self._write(write)

    def _write(self, change: Callable[[sa.Connection], T]) -> T:
        """One transaction: the change, and the statistics, columns and fronts as they now are in memory."""
        search, pages = self.search, self._index.take_pages()
        fronts = {(id, False) for id in search.front} | {(id, True) for id in search.stock_front}
        row = {"seconds": self.seconds, "compute": search.compute, "stats": vars(search.stats)}
        stored_revision = sa.select(t.searches.c.revision).filter_by(id=search.id)
        results: list[T] = []

        def attempt() -> None:
            with self._database.writing() as connection:
                # The connection may have broken between the last attempt's commit and its reply.
                if results and connection.scalar(stored_revision) > search.revision:
                    self._renew(connection, {})
                    return
                self._renew(connection, row | {"revision": search.revision + 1})
                results.append(change(connection))
                if pages:
                    insert = self._database.insert(t.columns)
                    numbers = {"numbers": insert.excluded.numbers}
                    upsert = insert.on_conflict_do_update(index_elements=t.columns.primary_key, set_=numbers)
                    connection.execute(upsert, pages)
                if left := self._stored_fronts - fronts:
                    connection.execute(_LEAVE_FRONT, self._front_rows(left))
                if joined := fronts - self._stored_fronts:
                    connection.execute(t.front.insert(), self._front_rows(joined))

        with_retries(attempt)
        search.revision, self._stored_fronts = search.revision + 1, fronts
        return results[-1]

    def _front_rows(self, members: set[tuple[int, bool]]) -> list[dict[str, int]]:
        return [{"search_id": self.search.id, "trial_id": id, "stock_only": stock} for id, stock in members]

    def _renew(self, connection: sa.Connection, values: dict[str, Any]) -> bool:
        """Starts every transaction. Raises Busy if the lease is lost; True if the search is cancelled."""
        ours = self._row.filter_by(owner=self._owner).values(lease_until=self._database.now + lease.SECONDS)
        if (cancelled := connection.scalar(ours.returning(t.searches.c.cancelled), values)) is None:
            raise Busy(f"another process has taken over the search {self._name!r}")
        return bool(cancelled)

    def _heartbeat(self) -> None:
        while not self.cancelled and not self._closed.wait(HEARTBEAT_SECONDS):
            try:
                with self._database.writing() as connection:
                    self.cancelled = self._renew(connection, {"progress": self.progress})
            except Busy:
                break
            except NasError:
                continue  # the next write meets the error
        with self._closing:
            if not self._closed.is_set():
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def _ids(readings: Mapping[int, Sequence[Reading]]) -> set[int | None]:
    return {reading.id for of_trial in readings.values() for reading in of_trial}


_LEAVE_FRONT = t.front.delete().where(*(column == sa.bindparam(column.name) for column in t.front.c))
