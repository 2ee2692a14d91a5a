"""Watching a search that runs elsewhere."""

import shlex
import time
from typing import Any

from nas.client.backend import Backend
from nas.engine.events import Notify, Progress
from nas.errors import BadInput, NasError, StillRunning, Unreachable

# A service that is restarting gets this long to come back.
PATIENCE_SECONDS = 600


def _wait(backend: Backend, summary: dict[str, Any], notify: Notify, timeout: float | None) -> dict[str, Any]:
    """The search's summary, once nothing runs or waits to."""
    name = summary["name"]
    start = heard = time.monotonic()
    command = shlex.join(["nas", "wait", name, *backend.flags])
    try:
        while summary["active"]:
            notify(Progress(**summary["progress"] or {"phase": summary["state"].title()}))
            waited = time.monotonic() - start
            if timeout is not None and waited >= timeout:
                raise StillRunning(f"{name!r} is still {summary['state']}. To go on waiting, run: {command}")
            time.sleep(min(0.2 + waited / 50, 2))
            try:
                summary, heard = backend.summary(name), time.monotonic()
            except Unreachable:
                if time.monotonic() - heard > PATIENCE_SECONDS:
                    raise
    except KeyboardInterrupt as interruption:
        interruption.add_note(f"The search goes on. To watch it again, run: {command}")
        raise
    return summary


def see_through(
    backend: Backend, name: str, notify: Notify, kind: str = "search", timeout: float | None = None
) -> None:
    """Wait, and raise what a run of this kind would have raised in the foreground."""
    summary = _wait(backend, backend.summary(name), notify, timeout)
    if (job := summary["job"]) and job["kind"] == kind and job["error"]:
        raise (BadInput if job["exit_status"] == BadInput.exit_status else NasError)(job["error"])
    if kind == "search" and summary["state"] != "finished":
        story = summary["reason"] or "finished trials are kept, and `nas resume` goes on"
        raise NasError(f"the search {name!r} is {summary['state']}: {story}")
