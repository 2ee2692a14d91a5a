"""The driver: the one process that runs a search and writes its results.

It is a process of its own, since Ray allows one Tuner in a process and needs its environment changed.
"""

import traceback
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from multiprocessing.connection import Connection

from nas.engine.events import Notify, Progress
from nas.engine.measure.checkpoints import Checkpoints
from nas.engine.measure.sandbox import Sandbox
from nas.engine.plan.candidates import CandidateFilter
from nas.engine.plan.plan import Plan
from nas.engine.ray.cluster import attached_ray, embedded_ray
from nas.engine.search.cleanup import CheckpointCleaner
from nas.engine.search.dispatcher import Assignment, Dispatcher
from nas.engine.search.scheduler import EvaluationScheduler, Scheduler, SearchScheduler
from nas.engine.search.tasks import RunRequest
from nas.engine.search.tracker import AssignmentTracker
from nas.errors import NasError
from nas.plugins.metric import Metric
from nas.store import SearchWriter, Store, TrialRecord, queue


def drive(database: str, name: str, order: RunRequest, notify: Notify) -> None:
    carry_out(SearchWriter(Store(database, pooled=True), name), lambda _: order, notify)


def carry_out(writer: SearchWriter, make_order: Callable[[Notify], RunRequest], watcher: Notify) -> None:
    """Close the journal whatever happens. A search that has run before keeps its state until it goes on."""
    search = writer.search
    searching = not search.inputs

    def notify(event: Progress) -> None:
        writer.progress = {key: value for key, value in vars(event).items() if key != "line"}
        watcher(event)

    try:
        order = make_order(notify)
        searching = not order.evaluate
        order = replace(order, plan=_settled(order, writer))
        with closing(Sandbox()) as sandbox:
            screen = CandidateFilter(
                order.plan, sandbox, order.trials or search.trials_wanted or order.plan.trials
            )
            reason = (_search if searching else _evaluate)(order, writer, screen, notify)
    except Exception as failure:
        error = failure if isinstance(failure, NasError) else NasError(traceback.format_exc())
        writer.close("failed" if searching else None, str(error), error)
        raise
    except BaseException:
        if not writer.cancelled:
            writer.close("interrupted" if searching else None, None, over=False)
            raise
        writer.close("cancelled" if searching else None, None, queue.cancellation(search.name))
        raise queue.cancellation(search.name) from None
    writer.close("finished" if searching else None, reason)


def _settled(order: RunRequest, writer: SearchWriter) -> Plan:
    """The plan, with the search's own place for checkpoints. A cluster has none unless one is named."""
    plan, search = order.plan, writer.search
    stored = search.inputs.get("checkpoints")
    location = (stored or plan.checkpoints) if order.evaluate else (plan.checkpoints or stored)
    files, bucket = None if plan.capacity.address else writer.store.files(search), None
    if location is not None:
        place = Checkpoints(location) / search.uid
        files, bucket = place.folder, None if place.folder else str(place)
    setting = replace(plan.setting, files=files, bucket=bucket, fresh=search.fresh)
    return replace(plan, setting=setting, checkpoints=location)


def _search(order: RunRequest, writer: SearchWriter, screen: CandidateFilter, notify: Notify) -> str | None:
    plan, search, corpus = order.plan, writer.search, order.plan.setting.corpus
    if not search.trials:
        writer.update(
            trials_wanted=search.trials_wanted or plan.trials,
            environment=plan.capacity.environment,
            notes=list(corpus.notes) if corpus else [],
            tokenizer=corpus.tokenizer_json() if corpus else None,
        )
    for instrument in plan.everything:
        if order.retry or not search.has_values(instrument.name):
            _redefine(writer, instrument.metric, retried=search.trials)
    # A job that starts again after a crash has had its time renewed already.
    if order.trials is not None and (order.trials != search.trials_wanted or writer.was_finished):
        writer.update(trials_wanted=order.trials, seconds=0.0, compute=0.0)
    writer.update(
        state="running",
        reason=None,
        spec=plan.spec.changed({"name": search.name}),
        inputs=plan.inputs,
        folder=str(plan.setting.folder),
    )
    return _work_through(SearchScheduler(plan, writer, screen), plan, writer, screen, notify)


def _evaluate(order: RunRequest, writer: SearchWriter, screen: CandidateFilter, notify: Notify) -> None:
    """Values that are being replaced come back unless new ones take their place."""
    plan, search = order.plan, writer.search
    scheduler = EvaluationScheduler(plan, search, order.everything)
    replaced = [
        (search.metrics[name], search.readings_of(name))
        for name, each in plan.instruments.items()
        if search.has_values(name) and search.metrics[name].setup != each.metric.setup
    ]
    try:
        for instrument in plan.instruments.values():
            _redefine(writer, instrument.metric, retried=scheduler.trials)
        _work_through(scheduler, plan, writer, screen, notify)
        for metric, _ in replaced:
            if not search.has_values(metric.name):
                raise NasError(f"every new measurement of {metric.name} failed, so its old values stay")
    except BaseException:
        for metric, readings in replaced:
            writer.define(metric, readings)
        raise


def _redefine(writer: SearchWriter, metric: Metric, retried: Sequence[TrialRecord]) -> None:
    """Let go of another setup's readings, and these trials' failed ones, so that they are taken again."""
    old, again = writer.search.metrics.get(metric.name), {trial.id for trial in retried}
    stored = writer.search.readings_of(metric.name) if old and old.setup == metric.setup else {}
    kept = {
        trial: [each for each in readings if each.outcome.state != "failed" or trial not in again]
        for trial, readings in stored.items()
    }
    writer.define(metric, kept)


def _work_through(
    scheduler: Scheduler, plan: Plan, writer: SearchWriter, screen: CandidateFilter, notify: Notify
) -> str | None:
    place = plan.setting.bucket or plan.setting.files
    cleaner = CheckpointCleaner(writer, Checkpoints(str(place)) if place else None)
    dispatcher = Dispatcher(plan, writer, scheduler, screen.outcome, notify, cleaner)
    if (first := dispatcher.next_job()) is not None:  # many searches need no worker, and so no Ray
        if not place and plan.of_cost("expensive"):
            dispatcher.say("No checkpoints are kept, so each rung and retry starts anew; set run.checkpoints")
        if plan.capacity.address and plan.of_cost("expensive") and plan.spec.run.gpus_per_trial is None:
            dispatcher.say(f"Training on {plan.setting.proxy.device}; run.gpus_per_trial decides that")
        run_on_pool(dispatcher, plan, first)
    reason = scheduler.finish()
    cleaner.at_the_end()
    return reason


def run_on_pool(dispatcher: Dispatcher, plan: Plan, first: Assignment) -> None:
    capacity = plan.capacity
    with attached_ray(capacity.address) if capacity.address else embedded_ray(capacity.nodes[0]) as scratch:
        from nas.engine.ray.files import FileBundle
        from nas.engine.ray.tune import run_jobs

        bundle = FileBundle.pack(plan.setting, plan.everything) if capacity.address else None
        run_jobs(AssignmentTracker(dispatcher, capacity, first), bundle, scratch)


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
