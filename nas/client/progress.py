"""Showing the progress of a search, and waiting for one that runs elsewhere."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from nas.client.backend import Backend
from nas.engine.events import Notify, Progress
from nas.errors import BadInput, NasError, StillRunning, Unreachable, command_line
from nas.results import schemas
from nas.units import format_duration

if TYPE_CHECKING:
    from rich.console import Console

# True shows progress, False hides it, and a function is given each event.
Watcher = bool | Notify
# A service that is restarting gets this long to come back.
PATIENCE_SECONDS = 600
# The longest that a log goes without a line.
SILENT_SECONDS = 30


@contextmanager
def watching(watcher: Watcher) -> Iterator[Notify]:
    """Progress goes to standard error: as a live bar on a terminal, and as plain lines elsewhere."""
    if not isinstance(watcher, bool):
        yield watcher
        return
    from rich.console import Console

    console = Console(stderr=True, markup=False, highlight=False, emoji=False, quiet=not watcher)
    live = watcher and (console.is_terminal or console.is_jupyter)
    with (_bar if live else _lines)(console) as show:
        yield show


class _Status:
    """The latest event. The time left counts down until the next one."""

    def __init__(self) -> None:
        self.event, self._received = Progress("Planning"), time.monotonic()

    def update(self, event: Progress) -> None:
        if event.seconds_left != self.event.seconds_left:
            self._received = time.monotonic()
        self.event = event

    @property
    def share(self) -> float | None:
        event = self.event
        return event.done / event.total if event.share is None and event.total else event.share

    def __str__(self) -> str:
        """Such as `45%, about 2 min left`."""
        parts = [] if self.share is None else [f"{self.share:.0%}"]
        if self.event.seconds_left is not None:
            left = self.event.seconds_left - (time.monotonic() - self._received)
            parts += [f"about {format_duration(float(f'{left:.2g}'))} left"] if left >= 1 else []
        return ", ".join(parts)


@contextmanager
def _bar(console: "Console") -> Iterator[Notify]:
    from rich import progress as bars

    columns = (
        bars.SpinnerColumn("line" if console.options.ascii_only else "dots"),
        bars.TextColumn("{task.description}"),
        bars.BarColumn(),
        bars.TextColumn("{task.fields[status]}{task.fields[front]}"),
        bars.TimeElapsedColumn(),
    )
    bar = bars.Progress(
        *columns, console=console, transient=True, refresh_per_second=4, redirect_stdout=False
    )
    status = _Status()
    task = bar.add_task(status.event.phase, total=None, status=status, front="")

    def show(event: Progress) -> None:
        status.update(event)
        front = f"; {event.running} running, {event.front} on the front" if event.running else ""
        # The total is slightly too large, since Rich stops the clock once it is reached.
        bar.update(task, description=event.phase, completed=status.share or 0, total=1 + 1e-6, front=front)
        if event.line:
            console.print(event.line, soft_wrap=True)

    with bar:
        yield show


@contextmanager
def _lines(console: "Console") -> Iterator[Notify]:
    """A log gets a line for each phase and result, and one after every silence."""
    status, phase, printed, ended = _Status(), "", time.monotonic(), threading.Event()

    def write(text: str) -> None:
        nonlocal printed
        printed = time.monotonic()
        console.print(f"[{status}] {text}" if str(status) else text, soft_wrap=True)

    def show(event: Progress) -> None:
        nonlocal phase
        status.update(event)
        if event.total and event.phase != phase:
            write(f"{(phase := event.phase)}...")
        if event.line:
            write(event.line)

    def break_silences() -> None:
        while not ended.wait(max(printed + SILENT_SECONDS - time.monotonic(), 0)):
            if time.monotonic() >= printed + SILENT_SECONDS:
                running = f", with {status.event.running} running" if status.event.running else ""
                write(f"{status.event.phase}{running}...")

    threading.Thread(target=break_silences, daemon=True).start()
    try:
        yield show
    finally:
        ended.set()


def _poll(backend: Backend, name: str, notify: Notify, timeout: float | None) -> schemas.Search:
    """The search's summary, once it is no longer active."""
    summary = backend.summary(name)
    start = answered = time.monotonic()
    command = command_line("wait", name, *backend.flags)
    try:
        while summary["active"]:
            event = Progress(**summary["progress"] or {"phase": summary["state"].title()})
            notify(replace(event, share=summary.get("share_done"), seconds_left=summary.get("seconds_left")))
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
