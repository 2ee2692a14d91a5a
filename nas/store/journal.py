"""The one way that results reach the database: through the driver that holds the search's lease."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from nas.errors import NasError
from nas.plugins.metric import Metric
from nas.shape import Shape
from nas.store import lease
from nas.store import tables as t
from nas.store.records import Reading, SearchRecord, SearchState, TrialRecord, TrialState
from nas.store.standings import Standings
from nas.store.store import Store, metric_row, read_search, require_free

Verdict = tuple[TrialState, str | None]


class Journal:
    """Holds a search in memory, and writes each change together with the front that follows from it."""

    def __init__(self, store: Store, name: str) -> None:
        self.store = store
        self._owner = lease.new_owner()
        self._closed = threading.Event()
        search = store.load(name)
        with store.database.writing() as connection:
            require_free(connection, search)
            self.search: SearchRecord = read_search(connection, name) or search
            claim = {"owner": self._owner, "lease_until": time.time() + lease.SECONDS}
            connection.execute(t.searches.update().filter_by(id=search.id), claim)
            self._requeue(connection)
        self._clock = time.monotonic()
        threading.Thread(target=self._keep_lease, daemon=True).start()

    @property
    def seconds(self) -> float:
        """The wall time spent on the search so far."""
        return self.search.seconds + time.monotonic() - self._clock

    def update(self, **changes: Any) -> None:
        """Change fields of the search itself."""
        row = {name: value.to_dict() if name == "spec" else value for name, value in changes.items()}
        with self._writing() as connection:
            connection.execute(t.searches.update().filter_by(id=self.search.id), row)
        vars(self.search).update(changes)
        if "seconds" in changes:
            self._clock = time.monotonic()

    def add_trial(self, shape: Shape, values: dict[str, Any] | None, baseline: bool = False) -> TrialRecord:
        trial = TrialRecord(len(self.search.trials) + 1, shape, values, baseline)
        row = {
            "id": trial.id,
            "shape_id": shape.id,
            "knobs": values,
            "baseline": baseline,
            "state": trial.state,
        }
        with self._writing() as connection:
            if connection.scalar(sa.select(t.shapes.c.id).filter_by(id=shape.id)) is None:
                connection.execute(t.shapes.insert(), {"id": shape.id, "body": shape.to_dict()})
            connection.execute(t.trials.insert(), row | {"search_id": self.search.id})
        self.search.trials.append(trial)
        return trial

    def record(
        self, trial: TrialRecord, readings: Iterable[Reading], judge: Callable[[TrialRecord], Verdict]
    ) -> None:
        """Store new readings, the state that `judge` then gives the trial, and the front."""
        with self._writing() as connection:
            for reading in readings:
                trial.readings.append(self._link(connection, trial, reading))
            trial.state, trial.reason = judge(trial)
            update = t.trials.update().filter_by(search_id=self.search.id, id=trial.id)
            connection.execute(update, {"state": trial.state, "reason": trial.reason})
            self._write_front(connection)

    def define(self, metric: Metric, readings: Mapping[int, Sequence[Reading]]) -> None:
        """Add a metric or define it anew, with just these of its stored readings, by trial."""
        search = self.search
        search.metrics[metric.name] = metric
        with self._writing() as connection:
            connection.execute(t.metrics.delete().filter_by(search_id=search.id, name=metric.name))
            position = list(search.metrics).index(metric.name)
            connection.execute(t.metrics.insert(), metric_row(search, metric, position))
            connection.execute(t.readings.delete().filter_by(search_id=search.id, metric=metric.name))
            for trial in search.trials:
                trial.readings = [each for each in trial.readings if each.metric != metric.name]
                trial.readings += [self._link(connection, trial, each) for each in readings.get(trial.id, ())]
            self._write_front(connection)

    def close(self, state: SearchState, reason: str | None) -> None:
        """Give up the lease. It trusts nothing in memory, which an interruption may have left half done."""
        self._closed.set()
        with self._writing() as connection:
            self._requeue(connection)
            ending = {"state": state, "reason": reason, "owner": None, "lease_until": None}
            connection.execute(t.searches.update().filter_by(id=self.search.id), ending)

    def _link(self, connection: sa.Connection, trial: TrialRecord, reading: Reading) -> Reading:
        if reading.id is None:
            metric = self.search.metrics[reading.metric]
            row = asdict(reading.outcome) | {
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
            stored = connection.execute(
                t.measurements.insert().returning(t.measurements.c.id), row
            ).scalar_one()
            reading = replace(reading, id=stored, outcome=replace(reading.outcome, details={}))
            self.search.compute += reading.outcome.seconds
        link = {
            "trial_id": trial.id,
            "metric": reading.metric,
            "measurement_id": reading.id,
            "reused": reading.reused,
        }
        connection.execute(t.readings.insert(), link | {"search_id": self.search.id})
        return reading

    def _write_front(self, connection: sa.Connection) -> None:
        search = self.search
        front = {trial.id for trial in Standings(search).front()}
        if gone := search.front - front:
            connection.execute(
                t.front.delete().filter_by(search_id=search.id).where(t.front.c.trial_id.in_(gone))
            )
        if new := front - search.front:
            connection.execute(t.front.insert(), [{"search_id": search.id, "trial_id": id} for id in new])
        search.front = front

    def _requeue(self, connection: sa.Connection) -> None:
        running = t.trials.update().filter_by(search_id=self.search.id, state="running")
        connection.execute(running.values(state="queued"))

    @contextmanager
    def _writing(self) -> Iterator[sa.Connection]:
        """A transaction that first renews the lease, and goes no further if the lease is lost."""
        with self.store.database.writing() as connection:
            ours = t.searches.update().filter_by(id=self.search.id, owner=self._owner)
            renewal = {
                "lease_until": time.time() + lease.SECONDS,
                "seconds": self.seconds,
                "compute": self.search.compute,
            }
            if not connection.execute(ours, renewal).rowcount:
                raise NasError(f"another process has taken over the search {self.search.name!r}")
            yield connection

    def _keep_lease(self) -> None:
        while not self._closed.wait(lease.SECONDS / 6):
            with suppress(NasError), self._writing():  # the driver's next write meets the same error
                pass
