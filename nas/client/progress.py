"""Showing the progress of a search, and waiting for one that runs elsewhere."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from nas.client.backend import Backend
from nas.engine.events import Notify, Progress
from nas.errors import BadInput, NasError, StillRunning, Unreachable, command_line
from nas.results import schemas

# True shows progress, False hides it, and a function is given each event.
Watcher = bool | Notify
# A service that is restarting gets this long to come back.
PATIENCE_SECONDS = 600


@contextmanager
def watching(watcher: Watcher) -> Iterator[Notify]:
    """Progress goes to standard error: as a live bar on a terminal, and as plain lines elsewhere."""
    if not isinstance(watcher, bool):
        yield watcher
        return
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True, markup=False, highlight=False, emoji=False, quiet=not watcher)
    live = watcher and (console.is_terminal or console.is_jupyter)
    columns = (
        bars.SpinnerColumn("line" if console.options.ascii_only else "dots"),
        bars.TextColumn("{task.description}"),
        bars.BarColumn(),
        bars.TextColumn("{task.fields[status]}"),
        bars.TimeElapsedColumn(),
    )
    bar = bars.Progress(
        *columns, console=console, transient=True, refresh_per_second=4, redirect_stdout=False
    )
    task, phase = bar.add_task("Starting", total=None, status=""), None

    def show(event: Progress) -> None:
        nonlocal phase
        count = f"{event.done}/{event.total}" if event.total < 10**6 else f"{event.done / event.total:.0%}"
        status = count + (f", {event.running} running, {event.front} on the front" if event.running else "")
        # The total is slightly too large, since Rich stops the clock once it is reached.
        bar.update(
            task, description=event.phase, completed=event.done, total=event.total + 1e-6, status=status
        )
        if not live and event.phase != phase and event.total:
            console.print(f"{event.phase}...")
            phase = event.phase
        if event.line:
            console.print(
                event.line if live or not event.total else f"[{count}] {event.line}", soft_wrap=True
            )

    if not live:
        yield show
        return
    with bar:
        yield show


def _poll(backend: Backend, name: str, notify: Notify, timeout: float | None) -> schemas.Search:
    """The search's summary, once it is no longer active."""
    summary = backend.summary(name)
    start = answered = time.monotonic()
    command = command_line("wait", name, *backend.flags)
    try:
        while summary["active"]:
            notify(Progress(**summary["progress"] or {"phase": summary["state"].title()}))
            waited = time.monotonic() - start
            if timeout is not None and waited >= timeout:
                raise StillRunning(f"{name!r} is still {summary['state']}. To go on waiting, run: {command}")
            time.sleep(min(0.2 + waited / 50, 2))
            try:
                summary, answered = backend.summary(name), time.monotonic()
            except Unreachable:
                if time.monotonic() - answered > PATIENCE_SECONDS:
                    raise
    except KeyboardInterrupt as interruption:
        interruption.add_note(f"The search goes on. To watch it again, run: {command}")
        raise
    return summary


def wait_for(
    backend: Backend, name: str, notify: Notify, kind: str = "search", timeout: float | None = None
) -> None:
    """Wait for a job that runs elsewhere, and raise what it would have raised in the foreground."""
    summary = _poll(backend, name, notify, timeout)
    if (job := summary["job"]) and job["kind"] == kind and job["error"]:
        raise (BadInput if job["exit_status"] == BadInput.exit_status else NasError)(job["error"])
    if kind == "search" and summary["state"] != "finished":
        reason = summary["reason"] or "finished trials are kept, and `nas resume` goes on"
        raise NasError(f"the search {name!r} is {summary['state']}: {reason}")
