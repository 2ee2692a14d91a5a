"""Showing progress on standard error: a live bar on a terminal, and plain lines elsewhere."""

from collections.abc import Iterator
from contextlib import contextmanager

from nas.engine.events import Notify, Progress

# True shows progress, False hides it, and a function is given each event.
Watcher = bool | Notify


@contextmanager
def watching(watcher: Watcher) -> Iterator[Notify]:
    if not isinstance(watcher, bool):
        yield watcher
        return
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True, markup=False, highlight=False, emoji=False, quiet=not watcher)
    live = watcher and (console.is_terminal or console.is_jupyter)
    columns = (
        bars.SpinnerColumn(),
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
        # One short of the end, at which Rich would stop the clock.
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
