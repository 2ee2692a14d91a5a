"""The one way that results reach the database: through the driver that holds the search's lease."""

import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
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
        trial = TrialRecord(len(self.search.trials) + 1, shape, values, baseline)
        row = {"id": trial.id, "shape_id": shape.id, "knobs": values, "baseline": baseline, "state": "queued"}

        def write(connection: sa.Connection) -> None:
            known = self._database.insert(t.shapes).on_conflict_do_nothing()
            connection.execute(known, {"id": shape.id, "body": shape.to_dict()})
            connection.execute(t.trials.insert(), row | {"search_id": self.search.id})

        self._index.add(trial)
        self._write(write)
        return trial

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
        stored = len(trial.readings) - self._staged.pop(trial.id, 0)
        if verdict != (trial.state, trial.reason):
            with self._index.changing(trial):
                trial.state, trial.reason = verdict
                trial.completed = (trial.completed or time.time()) if trial.state == "complete" else None

        def write(connection: sa.Connection) -> list[Reading]:
            update = t.trials.update().filter_by(search_id=self.search.id, id=trial.id)
            connection.execute(
                update, {"state": trial.state, "reason": trial.reason, "completed": trial.completed}
            )
            return [self._link(connection, trial, reading) for reading in trial.readings[stored:]]

        trial.readings[stored:] = self._write(write)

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
            return {
                id: [self._link(connection, search.trials[id - 1], reading) for reading in given]
                for id, given in readings.items()
                if given
            }

        for id, stored in self._rebuild(write).items():
            search.trials[id - 1].readings[-len(stored) :] = stored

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

    def _link(self, connection: sa.Connection, trial: TrialRecord, reading: Reading) -> Reading:
        if reading.id is None:
            metric = self.search.metrics[reading.metric]
            row = {field.name: getattr(reading.outcome, field.name) for field in fields(Outcome)} | {
                "key": metric.key(trial.shape, reading.tokens, reading.seed),
                "setup": metric.setup,
                "shape_id": trial.shape.id,
                "objective": metric.objective,
                "version": metric.version,
                "conditions": metric.conditions,
                "tokens": reading.tokens,
                "seed": reading.seed,
                "created": datetime.now(UTC),
            }
            stored = connection.scalar(t.measurements.insert().returning(t.measurements.c.id), row)
            reading = replace(reading, id=stored, outcome=replace(reading.outcome, details={}))
        link = {
            "trial_id": trial.id,
            "metric": reading.metric,
            "measurement_id": reading.id,
            "reused": reading.reused,
        }
        connection.execute(t.readings.insert(), link | {"search_id": self.search.id})
        return reading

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
