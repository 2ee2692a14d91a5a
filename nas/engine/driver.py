"""The driver: the one process that runs a search and writes its results.

It is a process of its own, since Ray allows one Tuner in a process and needs its environment changed.
"""

import traceback
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from multiprocessing.connection import Connection

from nas.engine.agenda import Agenda, SearchAgenda
from nas.engine.checkpoints import Checkpoints
from nas.engine.dispatcher import Dispatcher, Job
from nas.engine.evaluation import EvaluationAgenda
from nas.engine.events import Notify, Progress
from nas.engine.orders import Order
from nas.engine.plan import Plan
from nas.engine.pool.connection import attached_ray, embedded_ray
from nas.engine.pool.schedule import Schedule
from nas.engine.pruning import Pruner
from nas.engine.sandbox import Sandbox
from nas.engine.screen import Screen
from nas.errors import NasError
from nas.plugins.metric import Metric
from nas.store import Journal, Store, TrialRecord, queue


def drive(database: str, name: str, order: Order, notify: Notify) -> None:
    carry_out(Journal(Store(database, pooled=True), name), lambda _: order, notify)


def carry_out(journal: Journal, make_order: Callable[[Notify], Order], watcher: Notify) -> None:
    """Close the journal whatever happens. A search that has run before keeps its state until it goes on."""
    search = journal.search
    searching = not search.inputs

    def notify(event: Progress) -> None:
        journal.progress = {key: value for key, value in vars(event).items() if key != "line"}
        watcher(event)

    try:
        order = make_order(notify)
        searching = not order.evaluate
        order = replace(order, plan=_settled(order, journal))
        with closing(Sandbox()) as sandbox:
            screen = Screen(order.plan, sandbox, order.trials or search.trials_wanted or order.plan.trials)
            reason = (_search if searching else _evaluate)(order, journal, screen, notify)
    except Exception as failure:
        error = failure if isinstance(failure, NasError) else NasError(traceback.format_exc())
        journal.close("failed" if searching else None, str(error), error)
        raise
    except BaseException:
        if not journal.cancelled:
            journal.close("interrupted" if searching else None, None, over=False)
            raise
        journal.close("cancelled" if searching else None, None, queue.cancellation(search.name))
        raise queue.cancellation(search.name) from None
    journal.close("finished" if searching else None, reason)


def _settled(order: Order, journal: Journal) -> Plan:
    """The plan, with the search's own place for checkpoints. A cluster has none unless one is named."""
    plan, search = order.plan, journal.search
    stored = search.inputs.get("checkpoints")
    location = (stored or plan.checkpoints) if order.evaluate else (plan.checkpoints or stored)
    files, bucket = None if plan.capacity.address else journal.store.files(search), None
    if location is not None:
        place = Checkpoints(location) / search.uid
        files, bucket = place.folder, None if place.folder else str(place)
    setting = replace(plan.setting, files=files, bucket=bucket, fresh=search.fresh)
    return replace(plan, setting=setting, checkpoints=location)


def _search(order: Order, journal: Journal, screen: Screen, notify: Notify) -> str | None:
    plan, search, corpus = order.plan, journal.search, order.plan.setting.corpus
    if not search.trials:
        journal.update(
            trials_wanted=search.trials_wanted or plan.trials,
            environment=plan.capacity.environment,
            notes=list(corpus.notes) if corpus else [],
            tokenizer=corpus.tokenizer_json() if corpus else None,
        )
    for instrument in plan.everything:
        if order.retry or not search.has_values(instrument.name):
            _redefine(journal, instrument.metric, retried=search.trials)
    # A job that starts again after a crash has had its time renewed already.
    if order.trials is not None and (order.trials != search.trials_wanted or journal.was_finished):
        journal.update(trials_wanted=order.trials, seconds=0.0, compute=0.0)
    journal.update(
        state="running",
        reason=None,
        spec=plan.spec.changed({"name": search.name}),
        inputs=plan.inputs,
        folder=str(plan.setting.folder),
    )
    return _work_through(SearchAgenda(plan, journal, screen), plan, journal, screen, notify)


def _evaluate(order: Order, journal: Journal, screen: Screen, notify: Notify) -> None:
    """Values that are being replaced come back unless new ones take their place."""
    plan, search = order.plan, journal.search
    agenda = EvaluationAgenda(plan, search, order.everything)
    replaced = [
        (search.metrics[name], search.readings_of(name))
        for name, each in plan.instruments.items()
        if search.has_values(name) and search.metrics[name].setup != each.metric.setup
    ]
    try:
        for instrument in plan.instruments.values():
            _redefine(journal, instrument.metric, retried=agenda.trials)
        _work_through(agenda, plan, journal, screen, notify)
        for metric, _ in replaced:
            if not search.has_values(metric.name):
                raise NasError(f"every new measurement of {metric.name} failed, so its old values stay")
    except BaseException:
        for metric, readings in replaced:
            journal.define(metric, readings)
        raise


def _redefine(journal: Journal, metric: Metric, retried: Sequence[TrialRecord]) -> None:
    """Let go of another setup's readings, and these trials' failed ones, so that they are taken again."""
    old, again = journal.search.metrics.get(metric.name), {trial.id for trial in retried}
    stored = journal.search.readings_of(metric.name) if old and old.setup == metric.setup else {}
    kept = {
        trial: [each for each in readings if each.outcome.state != "failed" or trial not in again]
        for trial, readings in stored.items()
    }
    journal.define(metric, kept)


def _work_through(agenda: Agenda, plan: Plan, journal: Journal, screen: Screen, notify: Notify) -> str | None:
    place = plan.setting.bucket or plan.setting.files
    pruner = Pruner(journal, Checkpoints(str(place)) if place else None)
    dispatcher = Dispatcher(plan, journal, agenda, screen.outcome, notify, pruner)
    if (first := dispatcher.next_job()) is not None:  # many searches need no worker, and so no Ray
        if not place and plan.of_cost("expensive"):
            dispatcher.say("No checkpoints are kept, so each rung and retry starts anew; set run.checkpoints")
        if plan.capacity.address and plan.of_cost("expensive") and plan.spec.run.gpus_per_trial is None:
            dispatcher.say(f"Training on {plan.setting.proxy.device}; run.gpus_per_trial decides that")
        run_on_pool(dispatcher, plan, first)
    reason = agenda.finish()
    pruner.at_the_end()
    return reason


def run_on_pool(dispatcher: Dispatcher, plan: Plan, first: Job) -> None:
    capacity = plan.capacity
    with attached_ray(capacity.address) if capacity.address else embedded_ray(capacity.nodes[0]) as scratch:
        from nas.engine.pool.cargo import Cargo
        from nas.engine.pool.tune import run_jobs

        cargo = Cargo.pack(plan.setting, plan.everything) if capacity.address else None
        run_jobs(Schedule(dispatcher, capacity, first), cargo, scratch)


def serve(connection: Connection) -> None:
    def notify(message: object) -> None:
        with suppress(ConnectionError):  # the watcher is gone, and the interruption is on its way
            connection.send(message)

    try:
        database, name, order = connection.recv()
        drive(database, name, order, notify)
    except Exception as error:
        notify(error if isinstance(error, NasError) else NasError(traceback.format_exc()))
    else:
        notify(None)
