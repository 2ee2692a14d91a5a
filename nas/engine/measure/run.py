"""Taking one measurement and checking what comes back."""

import errno
import json
import math
import random
import re
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from multiprocessing.connection import Connection
from numbers import Real
from pathlib import Path
from typing import Any, get_args

from nas.engine.measure.candidate import LiveCandidate
from nas.engine.measure.gpu import references, release_memory
from nas.engine.measure.preflight import check_gpu
from nas.engine.measure.proxy_run import with_proxy
from nas.engine.measure.request import BoundObjective, Request, open_plugin, within
from nas.errors import Infeasible, NasError, NotHere, headline, is_out_of_memory
from nas.hardware import machine
from nas.hardware.figures import Figure
from nas.metric_names import Source
from nas.plugins.metric import OUT_OF_MEMORY, Killed, Outcome
from nas.plugins.objectives import Measurement

MAX_RESULT_BYTES = 2**22
_MAX_ERROR, _MAX_TRACEBACK = 500, 20_000
_OWN_CODE = str(Path(__file__).parent)


class BadResult(Exception):
    """The objective returned something that cannot be stored."""


def measure(request: Request, on_ready: Callable[[], None] = lambda: None) -> Outcome:
    """The outcome, whatever the objective does, unless it hangs or ends the process.

    Raises NasError if the machine is at fault, as every later measurement would fail as well.
    """
    _require_hardware(request.objective)
    check_gpu(request)
    start, candidate = time.perf_counter(), LiveCandidate(request)
    try:
        with nullcontext() if request.objective.trusted else within(request.context.folder):
            function = open_plugin(request.objective.plugin)
            candidate.prepare()
            if not request.objective.trusted:  # which may run in the user's own process
                random.seed(request.seed)
            on_ready()
            if request.objective.prediction and candidate.serving.hardware:
                outcome = _predicted(candidate, request.objective)
            else:
                outcome = _checked(function(candidate), request.objective)
            candidate.keep_for_twins()
    except Infeasible as error:
        outcome = Outcome("infeasible", error=_clean(str(error) or "infeasible")[:_MAX_ERROR])
    except BadResult as error:
        outcome = Outcome("failed", error=_clean(str(error))[:_MAX_ERROR])
    except (Exception, SystemExit) as error:
        outcome = _failure(error)
    finally:
        candidate.close()
    outcome = with_proxy(outcome, request, candidate.read_target)
    return replace(outcome, seconds=time.perf_counter() - start)


def _require_hardware(objective: BoundObjective) -> None:
    if objective.hardware is None:
        return
    node, (kind, wanted) = machine.this_node(), objective.hardware
    if (found := node.timing_conditions(kind)) != wanted:
        raise NotHere(
            f"{objective.name} is measured on {', '.join(wanted.values())}, and the node {node.name} has "
            f"{', '.join(found.values())}; remove that node, or choose a kind with serving.node or run.node"
        )


def _failure(error: BaseException) -> Outcome:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        place = f" at {error.filename}" if error.filename else ""
        raise NasError(f"the disk of {machine.this_node().name} is full{place}; make room, and `nas resume`")
    if is_out_of_memory(error):
        return OUT_OF_MEMORY
    frames = error.__traceback__
    while frames is not None and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(_OWN_CODE):
        frames = frames.tb_next  # begin at the user's own code
    text = "".join(traceback.format_exception(type(error), error, frames))
    line, text = _clean(headline(error))[:_MAX_ERROR], _clean(text)[-_MAX_TRACEBACK:]
    if isinstance(error, InterruptedError):  # a program that the objective ran was killed
        return Killed("failed", error=line, traceback=text, signal=getattr(error, "signal", None))
    return Outcome("failed", error=line, traceback=text)


def _clean(text: str) -> str:
    """Replace the characters that a database or a terminal would not take."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text)


def _number(value: Any, what: str) -> float:
    if getattr(value, "ndim", None) == 0:  # a NumPy or PyTorch scalar
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise BadResult(f"returned a {type(value).__name__} as {what}, not a number")
    if not math.isfinite(value):
        raise BadResult(f"returned {value} as {what}; raise nas.Infeasible for a shape that cannot work")
    return float(value)


def _predicted(candidate: LiveCandidate, objective: BoundObjective) -> Outcome:
    model = candidate.cost_model
    outcome = _checked(getattr(model, str(objective.prediction))(candidate.shape), objective)
    uncalibrated = model.basis.level != "models" and objective.prediction != "memory"
    return replace(outcome, warnings=[model.note] if uncalibrated else [])


def _checked(result: object, objective: BoundObjective) -> Outcome:
    if isinstance(result, Figure):
        declared = {name: part for name, part in result.parts.items() if name in objective.metric.fields}
        parts = {"parts": dict(result.parts)}
        outcome = _checked(Measurement(result.value, (), "predicted", parts, declared), objective)
        ends = [_number(end, "an end of its interval") for end in (result.low, result.high)]
        return replace(outcome, interval=[*ends, result.own_error])
    given = result if isinstance(result, Measurement) else Measurement(_number(result, "its value"))
    if given.source not in (None, *get_args(Source)):
        raise BadResult(f"returned the source {given.source!r}; choose from {', '.join(get_args(Source))}")
    for name in given.metrics:
        if not isinstance(name, str) or not re.fullmatch(r"\w+", name, re.ASCII):
            raise BadResult(f"returned a metric named {name!r}; use letters, digits and underscores")
    if missing := objective.required - given.metrics.keys():
        raise BadResult(f"returned no metric {min(missing)!r}, only {sorted(given.metrics)}")
    value = _number(given.value, "its value")
    reference = None if given.reference is None else _number(given.reference, "its reference")
    if reference is not None and min(value, reference) <= 0:
        raise BadResult("returned a reference, so it and the value must be above zero")
    try:
        details = json.dumps(dict(given.details), default=lambda array: array.tolist())
    except (AttributeError, TypeError, ValueError) as error:
        raise BadResult(f"returned details that are not JSON: {error}") from None
    if len(details) + 8 * (len(given.samples) + len(given.metrics)) > MAX_RESULT_BYTES:
        raise BadResult(f"returned over {MAX_RESULT_BYTES:,} bytes; write large things to candidate.workdir")
    warnings = [given.warnings] if isinstance(given.warnings, str) else given.warnings
    return Outcome(
        "ok",
        value=value,
        samples=[_number(sample, "a sample") for sample in given.samples],
        reference=reference,
        source=given.source or objective.source,
        metrics={name: _number(number, name) for name, number in given.metrics.items()},
        details=json.loads(details, parse_constant=lambda _: None),
        warnings=[_clean(str(warning))[:_MAX_ERROR] for warning in warnings],
    )


def _released(outcome: Outcome) -> Outcome:
    """After a CUDA error, every call fails. The first message is kept, and the sandbox starts anew."""
    try:
        release_memory()
    except RuntimeError as error:
        return outcome if outcome.state == "failed" else _failure(error)
    return outcome


def serve(connection: Connection) -> None:
    """The sandbox's process."""
    try:
        while True:
            outcome: Outcome | NasError
            try:
                outcome = _released(measure(connection.recv(), on_ready=lambda: connection.send(None)))
            except NasError as error:
                outcome = error
            connection.send(outcome)
    finally:
        references.clear()  # the process ends without running finalizers
