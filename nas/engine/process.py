"""Child processes that exchange messages with their parent, and end with it, as do all that they started."""

import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection

import psutil

from nas.errors import working_folder_is_gone

_STDERR = 2
_ORPHAN_SECONDS = 10
# For a driver and a service. At Python's default of 700, they spend much time collecting garbage.
ALLOCATIONS_PER_COLLECTION = 50_000


class ChildProcess:
    """Runs a module's `serve(connection)` in a new process. Ctrl-C reaches it only through `stop`."""

    def __init__(self, module: str, grace: float, env: Mapping[str, str] | None = None) -> None:
        self._grace = grace
        ours, theirs = socket.socketpair()
        with theirs:
            # -P keeps the working folder off the import path, where a user's file could hide a library.
            command = [sys.executable, "-P", "-m", __name__]
            self.process = subprocess.Popen(
                [*command, module, str(theirs.fileno()), str(os.getpid()), str(grace)],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,  # a plug-in's prints must not end up among the results
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=env,
                cwd="/" if working_folder_is_gone() else None,
            )
        self.connection = Connection(ours.detach())

    def receive(self, timeout: float | None = None) -> object:
        """The next message. Raises TimeoutError, or EOFError if the child has ended."""
        end = None if timeout is None else time.monotonic() + timeout
        # A process that the child forked can keep the socket open, so its end is looked for too.
        while not self.connection.poll(0.2):
            if self.process.poll() is not None and not self.connection.poll():
                raise EOFError
            if end is not None and time.monotonic() > end:
                raise TimeoutError
        try:
            return self.connection.recv()
        except ConnectionError:
            raise EOFError from None

    def stop(self, interrupt: bool = True) -> None:
        """Give it its grace period to clean up, then kill it and all that it started."""
        family = _descendants(self.process.pid)
        self.connection.close()
        try:
            if interrupt:
                self.process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(self._grace)
        finally:
            self.process.kill()
            _kill([*family, *_session(self.process.pid)])
            self.process.wait()

    @property
    def ending(self) -> str:
        status = self.process.returncode
        return (
            f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        )


class ReusableProcess:
    """A child that is started when it is first needed, and again once it has ended."""

    def __init__(self, module: str, grace: float, env: Mapping[str, str] | None = None) -> None:
        self._start = partial(ChildProcess, module, grace, env)
        self._child: ChildProcess | None = None

    def get(self) -> ChildProcess:
        if self._child is not None and self._child.process.poll() is not None:
            self.close()
        self._child = self._child or self._start()
        return self._child

    def close(self, interrupt: bool = True) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.stop(interrupt)


def _main(module: str, descriptor: int, parent: int, grace: float) -> None:
    """The child's side: serve until that ends, is interrupted, or the parent is gone."""
    os.set_inheritable(descriptor, False)
    signal.signal(signal.SIGINT, _interrupt_once)
    with suppress(KeyboardInterrupt):  # which may come just after the connection has closed
        child = os.getpid()
        if not os.fork():  # a thread would die with this process, and leave some of Ray's running
            try:
                os.close(descriptor)
                _watchdog(child, parent, grace)
            finally:
                os._exit(0)
        connection = Connection(descriptor)  # kept to the end, or an interruption could land in its __del__
        with suppress(EOFError, ConnectionError):
            import_module(module).serve(connection)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    _kill([*_descendants(os.getpid()), *_session(os.getpid())])
    sys.stdout.flush()
    os._exit(0)  # unloading PyTorch or Ray takes seconds, and nothing is left to save


def _interrupt_once(*_: object) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt


def _watchdog(child: int, parent: int, grace: float) -> None:
    """End the child when the parent is gone. When the child is gone, kill all that it started."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    end = math.inf
    with suppress(psutil.Error):
        process = psutil.Process(child)
        while os.getppid() == child and time.monotonic() < end:
            if end == math.inf and process.ppid() != parent:
                process.send_signal(signal.SIGINT)
                end = time.monotonic() + min(grace, _ORPHAN_SECONDS)
            time.sleep(0.5)
        if os.getppid() == child:
            _kill([*_descendants(child), process])
    _kill(_session(child))


def _descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.NoSuchProcess:
        return []


def _session(leader: int) -> list[psutil.Process]:
    """The other processes of a child's session, which include those orphaned along the way."""
    members = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if pid != leader and os.getsid(pid) == leader:
                members.append(psutil.Process(pid))
    return members


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            if process.pid != os.getpid():
                process.kill()


if __name__ == "__main__":
    _main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]))
