"""Objectives run in a process of their own, so that one that hangs or exits costs only its measurement."""

import os
import signal
import time
from collections.abc import Mapping
from dataclasses import replace

from nas.engine.measure.request import Request
from nas.engine.process import ReusableProcess
from nas.errors import NasError
from nas.hardware import machine
from nas.metric_names import MetricName
from nas.plugins.metric import OUT_OF_MEMORY, Killed, Outcome

_GRACE_SECONDS = 4
_CREDENTIALS = ("NAS_TOKEN", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH", "PGPASSWORD")


def _is_credential(key: str, value: str) -> bool:
    """An objective has no use for these, and might print them."""
    return key in _CREDENTIALS or (key == "NAS_DB" and "://" in value)


class Sandbox:
    """The process is kept from one measurement to the next, as loading PyTorch takes seconds.

    It guards against accidents, and is no security boundary.
    """

    def __init__(self, env: Mapping[str, str] | None = None, cores: int = 1) -> None:
        kept = {key: value for key, value in (env or os.environ).items() if not _is_credential(key, value)}
        kept.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(cores))  # or each sandbox starts up to 32
        self._child = ReusableProcess("nas.engine.measure.run", _GRACE_SECONDS, kept)

    def measure(self, request: Request) -> Outcome:
        start, kills = time.perf_counter(), machine.memory_kills()
        outcome = self._send(request)
        by_sigkill = isinstance(outcome, Killed) and outcome.signal == signal.SIGKILL
        if by_sigkill and machine.memory_kills() > kills:
            outcome = OUT_OF_MEMORY
        out_of_memory = outcome.error == OUT_OF_MEMORY.error
        if "GPU" in request.objective.resources and (outcome.state == "failed" or out_of_memory):
            self.close()  # after a CUDA error, every later call in that process fails too
        return replace(outcome, seconds=outcome.seconds or time.perf_counter() - start)

    def _send(self, request: Request) -> Outcome:
        child = self._child.get()
        seconds, key = request.deadline, "run.timeout"
        try:
            child.connection.send(request)
            if (outcome := child.receive(seconds)) is None:  # the model is ready, and the call begins
                if request.objective.timeout:
                    seconds = request.objective.timeout
                    key = f"objective.{MetricName.parse(request.objective.name).objective}.timeout"
                outcome = child.receive(seconds)
        except TimeoutError:
            self.close()
            return Outcome("failed", error=f"timed out after {seconds:g} s; raise {key}")
        except (EOFError, ConnectionError):
            self._child.close(interrupt=False)
            error, number = f"its process {child.ending}", -child.process.returncode
            if number in (signal.SIGKILL, signal.SIGTERM):
                return Killed("failed", error=error, signal=number)
            return Outcome("failed", error=error)
        if isinstance(outcome, NasError):
            raise outcome
        assert isinstance(outcome, Outcome)
        return outcome

    def close(self) -> None:
        self._child.close()
