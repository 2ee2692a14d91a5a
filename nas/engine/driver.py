"""The driver: the one process that runs a search and writes its results.

It is a process of its own, since Ray allows one Tuner in a process and needs its environment changed.
"""

import shutil
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from multiprocessing.connection import Connection

from nas.engine.agenda import Agenda, SearchAgenda
from nas.engine.capacity import Capacity
from nas.engine.dispatcher import Dispatcher, Job
from nas.engine.evaluation import EvaluationAgenda
from nas.engine.events import Progress
from nas.engine.launch import Order
from nas.engine.pool import embedded_ray
from nas.engine.sandbox import Sandbox
from nas.engine.screen import Screen
from nas.errors import NasError
from nas.store import Journal, Store
from nas.store.records import SearchState


def drive(order: Order, notify: Callable[[Progress], None]) -> None:
    journal = Journal(Store(order.database), order.name)
    search = journal.search
    before: tuple[SearchState, str | None] = (search.state, search.reason)
    ending: tuple[SearchState, str | None] = ("interrupted", None)
    try:
        ending = "finished", _run(order, journal, notify)
        _prune(journal)
    except Exception as error:
        ending = "failed", str(error) if isinstance(error, NasError) else traceback.format_exc()
        raise
    finally:
        journal.close(*(before if order.evaluate else ending))


def _run(order: Order, journal: Journal, notify: Callable[[Progress], None]) -> str | None:
    search, front = journal.search, set(journal.search.front)
    setting = replace(order.plan.setting, files=journal.store.files(search), fresh=search.fresh)
    plan = replace(order.plan, setting=setting)
    for instrument in plan.instruments.values():
        if order.evaluate or not search.has_values(instrument.name):
            journal.define(instrument.metric)
    if order.trials is not None:
        journal.update(trials_wanted=order.trials, seconds=0.0, compute=0.0)

    with closing(Sandbox()) as sandbox:
        agenda: Agenda
        screen = Screen(plan, sandbox)
        if order.evaluate:
            agenda = EvaluationAgenda(plan, search, front, order.everything)
        else:
            journal.update(state="running", reason=None, inputs=plan.inputs, folder=str(setting.folder))
            agenda = SearchAgenda(plan, journal, screen)
        dispatcher = Dispatcher(plan, journal, agenda, screen.outcome, notify)
        if (first := dispatcher.next_job()) is not None:  # many searches need no worker, and so no Ray
            run_on_pool(dispatcher, plan.capacity, first)
        return agenda.finish()


def run_on_pool(dispatcher: Dispatcher, capacity: Capacity, first: Job) -> None:
    with embedded_ray(capacity.resources) as scratch:
        from nas.engine.tune import run_jobs

        run_jobs(dispatcher, capacity, first, scratch)


def _prune(journal: Journal) -> None:
    """Delete the checkpoints of all but the front and the baseline."""
    search = journal.search
    for trial in search.trials:
        if trial.id not in search.front and not trial.baseline:
            shutil.rmtree(journal.store.files(search) / trial.shape.id, ignore_errors=True)


def serve(connection: Connection) -> None:
    def notify(message: object) -> None:
        with suppress(ConnectionError):  # the watcher is gone, and the interruption is on its way
            connection.send(message)

    try:
        drive(connection.recv(), notify)
    except Exception as error:
        notify(error if isinstance(error, NasError) else NasError(traceback.format_exc()))
    else:
        notify(None)
