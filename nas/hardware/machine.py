"""This machine's cores, memory and GPUs. PyTorch is imported only if it was built for GPUs."""

import ipaddress
import os
import platform
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import proclimits
import psutil

from nas.errors import NotHere
from nas.hardware.gpus import find, problem

VERSION = version("aspect-nas")
_LIBRARIES = ("aspect-nas", "torch", "ray", "optuna", "scikit-learn", "numpy", "tokenizers")


class Device(NamedTuple):
    name: str
    memory: int


@dataclass(frozen=True)
class Node:
    """A machine of the pool. Its `devices` are the "cpu" and, if PyTorch finds one, the first "cuda"."""

    name: str
    resources: Mapping[str, float]
    devices: Mapping[str, Device]
    environment: dict[str, Any]

    def timing_conditions(self, kind: str) -> dict[str, str]:
        """The properties of this machine that can change a timing."""
        return {
            "hardware": self.devices.get(kind, self.devices["cpu"]).name,
            "torch": self.environment["libraries"]["torch"],
            "python": self.environment["python"].rpartition(".")[0],
        }


@cache
def gpus() -> tuple[Device, ...]:
    if version("torch").endswith("+cpu"):
        return ()
    return tuple(Device(gpu.name, gpu.total_memory) for gpu in find().devices)


def no_gpu() -> str:
    """That PyTorch finds no GPU here, with the cause if the machine has one."""
    return "PyTorch finds no GPU on this machine" + (f" ({cause})" if (cause := problem()) else "")


def unusable_gpu() -> str | None:
    """Why this machine's GPU cannot be used, if PyTorch was built to use one."""
    return None if gpus() or version("torch").endswith("+cpu") else problem()


@cache
def cpu() -> Device:
    """The processor's name, and the memory that this process may use, within a container's limit."""
    name = _cpuinfo("model name") or platform.processor() or platform.machine()
    budget = proclimits.get_memory_budget()
    return Device(name, budget.limit if budget else psutil.virtual_memory().total)


def cpu_flags() -> list[str]:
    """The processor's features, as Linux names them. Other systems give none."""
    return _cpuinfo("flags", "Features").split()


def _cpuinfo(*keys: str) -> str:
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return next(line.partition(":")[2].strip() for line in lines if line.startswith(keys))
    return ""


def cores() -> int:
    """How many cores this process may use, within a container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = proclimits.get_cpu_limit()
    return count if limit is None else min(count, max(1, int(limit)))


def memory_kills() -> int:
    """The count of out-of-memory kills in this container, or else on the whole machine."""
    for counters in ("/sys/fs/cgroup/memory.events", "/proc/vmstat"):
        with suppress(OSError, KeyError):
            return int(dict(line.split() for line in Path(counters).read_text().splitlines())["oom_kill"])
    return 0


def require_version(node: str, found: str, wanted: str) -> None:
    if found != wanted:
        raise NotHere(
            f"run.ray: the node {node} has aspect-nas {found}, and the driver {wanted}; install one"
        )


def this_node() -> Node:
    devices = {"cpu": cpu()} | ({"cuda": gpus()[0]} if gpus() else {})
    return Node(platform.node(), {"CPU": float(cores()), "GPU": float(len(gpus()))}, devices, _environment())


def _environment() -> dict[str, Any]:
    return {
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cpu": cpu().name,
        "cores": cores(),
        "memory": cpu().memory,
        "gpus": [gpu.name for gpu in gpus()],
        "libraries": {name: version(name) for name in _LIBRARIES},
    }


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
