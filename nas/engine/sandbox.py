"""Objectives run in a process of their own, so that one that hangs or exits costs only its measurement."""

import os
import time
from collections.abc import Mapping

from nas.engine.child import Child
from nas.engine.request import Request
from nas.plugins.metric import Outcome

_GRACE_SECONDS = 4


def _is_ours(key: str, value: str) -> bool:
    """Credentials that an objective has no use for, and might print."""
    return key in ("NAS_TOKEN", "RAY_AUTH_TOKEN", "PGPASSWORD") or (key == "NAS_DB" and "://" in value)


class Sandbox:
    """The process is kept from one measurement to the next, as loading PyTorch takes seconds.

    It guards against accidents, and is no security boundary.
    """

    def __init__(self, env: Mapping[str, str] | None = None) -> None:
        self._env = {key: value for key, value in (env or os.environ).items() if not _is_ours(key, value)}
        self._child: Child | None = None

    def measure(self, request: Request) -> Outcome:
        if self._child is not None and self._child.process.poll() is not None:
            self.close()
        child = self._child = self._child or Child("nas.engine.measure", _GRACE_SECONDS, self._env)
        start, timeout = time.perf_counter(), request.instrument.timeout
        try:
            child.connection.send(request)
            outcome = child.receive() or child.receive(timeout)  # None first, once the model is ready
        except TimeoutError:
            self.close()
            error = (
                f"timed out after {timeout:g} s; raise "
                f"objective.{request.instrument.name.partition('@')[0]}.timeout"
            )
        except (EOFError, ConnectionError):
            self.close(interrupt=False)
            error = f"its process {child.ending}"
        else:
            assert isinstance(outcome, Outcome)
            if "CUDA" in (outcome.error or ""):
                self.close()  # a CUDA error spoils the process for good
            return outcome
        return Outcome("failed", error=error, seconds=time.perf_counter() - start)

    def close(self, interrupt: bool = True) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.stop(interrupt)
