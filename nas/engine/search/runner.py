"""The job runner: it claims jobs from the queue, and starts a driver for each."""

import logging
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

from nas.engine.process import ChildProcess
from nas.engine.search.driver import start_driver
from nas.errors import NasError, working_folder_is_gone
from nas.logs import start_logging
from nas.store import SearchRecord, Store, queue

POLL_SECONDS = 0.5

logger = logging.getLogger(__name__)


class Runner:
    """Runs up to `slots` jobs at once. With `only`, it runs that search's job and then ends."""

    def __init__(self, store: Store, slots: int, only: str | None = None) -> None:
        self._store, self._slots, self._only = store, slots, only
        self._children: dict[queue.Claim, ChildProcess] = {}
        self.stopping = threading.Event()

    def run(self) -> None:
        """Run jobs until `stopping` is set. Those that it interrupts stay in the queue."""
        last_error = None
        try:
            while True:
                try:
                    self._reap()
                    self._start()
                    if self._only and not self._children and not self._store.head(self._only).active:
                        return
                    last_error = None
                except (NasError, OSError) as error:
                    if self._only and not self._children:
                        raise
                    if str(error) != last_error:
                        logger.warning("%s; trying again", last_error := str(error))
                if self.stopping.wait(POLL_SECONDS):
                    return
        finally:
            for child in self._children.values():
                child.process.send_signal(signal.SIGINT)
            for claim, child in self._children.items():
                child.stop()
                with suppress(NasError):
                    queue.release(self._store.database, claim, interrupted=True)
                _log(claim, child, "interrupted", "interrupted, and left in the queue")

    def run_until_signalled(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: self.stopping.set())
        self.run()

    def _start(self) -> None:
        while len(self._children) < self._slots:
            running = [held.name for held in self._children]
            if (claim := queue.claim(self._store.database, running, self._only)) is None:
                return
            child = self._children[claim] = start_driver(self._store.location, claim.name, owner=claim.owner)
            _log(claim, child, "started", f"started in process {child.process.pid}")

    def _reap(self) -> None:
        for claim, child in list(self._children.items()):
            if child.process.poll() is not None:
                child.stop(interrupt=False)
                queue.release(self._store.database, claim, interrupted=False)
                del self._children[claim]
                _log(claim, child, "ended", f"its process {child.ending}")


def _log(claim: queue.Claim, child: ChildProcess, event: str, message: str) -> None:
    facts = {"search": claim.name, "event": event, "pid": child.process.pid}
    logger.info("%r: %s", claim.name, message, extra=facts)


def run_in_background(store: Store, search: SearchRecord) -> None:
    """Start a runner for this search's job alone, which outlives the caller."""
    folder = store.files(search)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "runner.log").open("ab") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, search.name],
            env={**os.environ, "NAS_DB": store.location},  # others could read a password among the arguments
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            cwd="/" if working_folder_is_gone() else None,
        )
    threading.Thread(target=process.wait, daemon=True).start()


if __name__ == "__main__":
    start_logging()
    logger = logging.getLogger("nas.engine.search.runner")
    Runner(Store(pooled=True), 1, only=sys.argv[1]).run_until_signalled()
