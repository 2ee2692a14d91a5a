"""The driver: the one process that runs a search and writes its results.

It is a process of its own, since Ray allows one Tuner per process and needs its environment changed.
Planning and scheduling take seconds to import, so they are imported only once the lease is being renewed.
"""

import gc
import logging
import traceback
from contextlib import closing, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from nas.engine.events import Notify, Progress
from nas.engine.measure.checkpoints import Checkpoints
from nas.engine.process import ALLOCATIONS_PER_COLLECTION, ChildProcess
from nas.errors import NasError
from nas.logs import start_logging
from nas.store import SearchWriter, Store, queue

if TYPE_CHECKING:
    from nas.engine.plan.plan import Plan
    from nas.engine.search.dispatcher import Dispatcher
    from nas.engine.search.tasks import RunRequest

_GRACE_SECONDS = 20

logger = logging.getLogger(__name__)


def start_driver(
    database: str, name: str, request: "RunRequest | None" = None, owner: str | None = None
) -> ChildProcess:
    """Start a driver, either for a `request` or for the search's queued job, whose lease `owner` holds."""
    driver = ChildProcess(__name__, _GRACE_SECONDS)
    try:
        driver.connection.send((database, name, request, owner))  # arguments would show others a password
    except ConnectionError:
        pass  # it is dead already, which the caller will notice
    except BaseException:  # such as Ctrl-C, as a large request waits for the driver to read it
        driver.stop()
        raise
    return driver


def run_driver(database: str, name: str, request: "RunRequest", notify: Notify) -> None:
    """Start a driver, and pass on its progress until it ends. On Ctrl-C, it finishes its last write."""
    driver, ended = start_driver(database, name, request), False
    try:
        while isinstance(message := driver.receive(), Progress):
            notify(message)
        ended = True
    except EOFError as error:
        ended, message = True, error
    finally:
        driver.stop(interrupt=not ended)
    if isinstance(message, EOFError):
        raise NasError(
            f"the driver {driver.ending}; finished trials are kept, and `nas resume` goes on from them"
        )
    if isinstance(message, NasError):
        raise message


def serve(connection: Connection) -> None:
    """The driver's process. It reports to its parent or, for a queued job, to the log."""
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)
    database, name, request, owner = connection.recv()

    def send(message: object) -> None:
        with suppress(ConnectionError):  # the parent is gone, and the interruption is on its way
            connection.send(message)

    def log(message: object) -> None:
        if isinstance(message, Progress) and message.line:
            facts = {"search": name, "event": "progress", "done": message.done, "total": message.total}
            logger.info("%r: %s", name, message.line, extra=facts)
        elif isinstance(message, NasError):
            logger.warning("%r: %s", name, message, extra={"search": name, "event": "error"})

    if owner is not None:
        start_logging()
    report = send if owner is None else log
    try:
        drive(database, name, request, report, owner)
    except Exception as error:
        report(_as_nas_error(error))
    else:
        report(None)


def drive(
    database: str, name: str, request: "RunRequest | None", report: Notify, owner: str | None = None
) -> None:
    """Hold the lease while the work runs, and store how it ended, whatever happens."""
    writer = SearchWriter(Store(database, pooled=True), name, owner)
    # An evaluation leaves the search's state alone, and so does a resumption that is refused.
    sets_state = not writer.search.inputs

    def notify(event: Progress) -> None:
        writer.progress = {key: value for key, value in vars(event).items() if key != "line"}
        report(event)

    try:
        if request is None:
            from nas.engine.search.tasks import make_request

            assert writer.search.job is not None
            request = make_request(writer.search, writer.search.job.task, notify)
        sets_state = not request.evaluate
        reason = _run(request, writer, notify)
    except Exception as failure:
        error = _as_nas_error(failure)
        writer.close("failed" if sets_state else None, str(error), error)
        raise
    except BaseException:
        if not writer.cancelled:
            writer.close("interrupted" if sets_state else None, None, over=False)
            raise
        writer.close("cancelled" if sets_state else None, None, queue.cancellation(name))
        raise queue.cancellation(name) from None
    writer.close("finished" if sets_state else None, reason)


def _as_nas_error(error: Exception) -> NasError:
    return error if isinstance(error, NasError) else NasError(traceback.format_exc())


def _run(request: "RunRequest", writer: SearchWriter, notify: Notify) -> str | None:
    """Returns why the search ended early, if it did."""
    from nas.engine.measure.sandbox import Sandbox
    from nas.engine.plan.candidate_filter import CandidateFilter
    from nas.engine.search.dispatcher import Dispatcher
    from nas.engine.search.evaluate import EvaluationScheduler
    from nas.engine.search.gap import with_earlier_runs
    from nas.engine.search.scheduler import SearchScheduler

    plan = with_earlier_runs(_with_checkpoints(request, writer), writer.store)
    with closing(Sandbox()) as sandbox:
        candidates = CandidateFilter(plan, sandbox, request.trials or writer.search.trials_wanted)
        if request.evaluate:
            evaluation = EvaluationScheduler(plan, writer, request.all_trials)
            with evaluation.defining_metrics():
                return _dispatch(Dispatcher(plan, writer, evaluation, candidates, notify), plan)
        _open_search(request, plan, writer)
        scheduler = SearchScheduler(plan, writer, candidates)
        return _dispatch(Dispatcher(plan, writer, scheduler, candidates, notify), plan)


def _with_checkpoints(request: "RunRequest", writer: SearchWriter) -> "Plan":
    """The plan, with the search's own place for checkpoints. A cluster has none unless one is named."""
    plan, search = request.plan, writer.search
    stored = search.inputs.get("checkpoints")
    location = (stored or plan.checkpoints) if request.evaluate else (plan.checkpoints or stored)
    files, bucket = None, None
    if location is not None:
        place = Checkpoints(location) / search.uid
        files, bucket = place.folder, None if place.folder else str(place)
    elif not plan.capacity.address:
        files = writer.store.files(search)
    context = replace(plan.context, files=files, bucket=bucket, fresh=search.fresh)
    return replace(plan, context=context, checkpoints=location)


def _open_search(request: "RunRequest", plan: "Plan", writer: SearchWriter) -> None:
    """Store what the plan has worked out, and mark the search as running."""
    from nas.engine.search.budget import compute_spent

    search, corpus, file = writer.search, plan.context.corpus, writer.store.database.file
    if not search.trials:
        writer.update(
            trials_wanted=search.trials_wanted or plan.trials,
            environment=plan.capacity.environment,
            tokenizer=corpus.tokenizer_json() if corpus else None,
        )
    for objective in plan.all_objectives:
        if request.retry or not search.has_values(objective.name):
            writer.redefine(objective.metric, retried={trial.id for trial in search.trials})
        elif (stored := search.metrics[objective.name]).revisions != objective.metric.revisions:
            writer.redefine(replace(stored, revisions=objective.metric.revisions), retried=())
    if plan.full_size and (gap := plan.full_size.metric) and gap.name not in search.metrics:
        writer.define(gap, {})  # queries need its unit before it has values
    (seconds, compute), planned = search.spent_before, search.planned_before
    renewal: dict[str, float] = {}
    # A job that starts again after a crash has had its time renewed already.
    if request.trials is not None and (request.trials != search.trials_wanted or writer.was_finished):
        renewal = {"trials_wanted": request.trials, "seconds": 0.0, "compute": 0.0}
        seconds, compute = seconds + writer.seconds, compute + search.compute
        planned += compute_spent(plan, search)
    # The database's path is kept to notice if the project is moved.
    own = {"database": file and str(file), "spent_before": [seconds, compute], "planned_before": planned}
    notes = [*(corpus.notes if corpus else ()), *(search.notes if search.trials else ())]
    writer.update(
        **renewal,
        state="running",
        reason=None,
        spec=plan.spec.changed({"name": search.name}),
        inputs=plan.inputs | own,
        folder=str(plan.context.folder),
        notes=list(dict.fromkeys(notes)),
    )


def _dispatch(dispatcher: "Dispatcher", plan: "Plan") -> str | None:
    from nas.engine.search import tracker

    if (first := dispatcher.next_assignment()) is not None:  # many searches need no worker, and so no Ray
        if plan.of_cost("expensive") and plan.context.checkpoints is None:
            dispatcher.report(
                "No checkpoints are kept, so each rung and retry starts anew; set run.checkpoints"
            )
        if plan.of_cost("expensive") and plan.capacity.address and plan.spec.run.gpus_per_trial is None:
            dispatcher.report(f"Training on {plan.context.proxy.device}; run.gpus_per_trial decides that")
        tracker.run_on_pool(dispatcher, plan, first)
    return dispatcher.finish()
