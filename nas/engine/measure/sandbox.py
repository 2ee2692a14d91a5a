"""Objectives run in a process of their own, so that one that hangs or exits costs only its measurement."""

import os
import signal
import time
from collections.abc import Mapping
from dataclasses import replace

from nas.engine.measure.request import Request
from nas.engine.process import KeptChild
from nas.errors import NasError
from nas.hardware import machine
from nas.plugins.outcome import OUT_OF_MEMORY, Killed, Outcome

_GRACE_SECONDS = 4


def _is_ours(key: str, value: str) -> bool:
    """Credentials that an objective has no use for, and might print."""
    ours = ("NAS_TOKEN", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH", "PGPASSWORD")
    return key in ours or (key == "NAS_DB" and "://" in value)


class Sandbox:
    """The process is kept from one measurement to the next, as loading PyTorch takes seconds.

    It guards against accidents, and is no security boundary.
    """

    def __init__(self, env: Mapping[str, str] | None = None) -> None:
        kept = {key: value for key, value in (env or os.environ).items() if not _is_ours(key, value)}
        self._child = KeptChild("nas.engine.measure.run", _GRACE_SECONDS, kept)

    def measure(self, request: Request) -> Outcome:
        start, kills = time.perf_counter(), machine.memory_kills()
        outcome = self._ask(request)
        # Only the text tells the signal when it was an objective's own program that was killed.
        if isinstance(outcome, Killed) and "SIGKILL" in str(outcome.error) and machine.memory_kills() > kills:
            outcome = OUT_OF_MEMORY
        return replace(outcome, seconds=outcome.seconds or time.perf_counter() - start)

    def _ask(self, request: Request) -> Outcome:
        child = self._child.get()
        seconds, key = request.limit, "run.timeout"
        try:
            child.connection.send(request)
            if (outcome := child.receive(seconds)) is None:  # the model is ready, and the call begins
                if own := request.instrument.timeout:
                    seconds, key = own, f"objective.{request.instrument.name.partition('@')[0]}.timeout"
                outcome = child.receive(seconds)
        except TimeoutError:
            self.close()
            return Outcome("failed", error=f"timed out after {seconds:g} s; raise {key}")
        except (EOFError, ConnectionError):
            self._child.close(interrupt=False)
            from_outside = -child.process.returncode in (signal.SIGKILL, signal.SIGTERM)
            return (Killed if from_outside else Outcome)("failed", error=f"its process {child.ending}")
        if isinstance(outcome, NasError):
            raise outcome
        assert isinstance(outcome, Outcome)
        if "CUDA" in (outcome.error or ""):
            self.close()  # a CUDA error spoils the process for good
        return outcome

    def close(self) -> None:
        self._child.close()
