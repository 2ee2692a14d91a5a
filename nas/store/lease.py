"""Who may write to a search: one driver at a time, for as long as it keeps renewing its lease."""

import os
import socket
import time

import psutil

SECONDS = 60.0


def new_owner() -> str:
    return f"{socket.gethostname()} {os.getpid()} {os.urandom(4).hex()}"


def is_held(owner: str | None, until: float | None) -> bool:
    """Whether the lease is in force. That of a dead process on this machine need not be waited out."""
    if owner is None or until is None or until < time.time():
        return False
    host, pid, _ = owner.rsplit(" ", 2)
    try:
        return host != socket.gethostname() or psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def describe(owner: str) -> str:
    host, pid, _ = owner.rsplit(" ", 2)
    return f"process {pid} on {host}"
