"""What this machine has, found without loading PyTorch where that can be helped."""

import os
import platform
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import psutil

_LIBRARIES = ("aspect-nas", "torch", "ray", "optuna", "scikit-learn", "numpy", "tokenizers")


class Device(NamedTuple):
    name: str
    memory: int


@cache
def gpus() -> tuple[Device, ...]:
    if version("torch").endswith("+cpu"):
        return ()
    import torch

    found = (torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count()))
    return tuple(Device(each.name, each.total_memory) for each in found)


@cache
def cpu() -> Device:
    name, memory = platform.processor() or platform.machine(), psutil.virtual_memory().total
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    with suppress(OSError, ValueError):
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return Device(name, memory)


def device(kind: str) -> Device:
    return gpus()[0] if kind == "cuda" else cpu()


def cores() -> int:
    """How many cores this process may use, within a container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        count = min(count, max(1, quota // period))
    return count


def timing_conditions(kind: str) -> dict[str, str]:
    """What of this machine can change a timing."""
    return {
        "hardware": device(kind).name,
        "torch": version("torch"),
        "python": platform.python_version().rpartition(".")[0],
    }


def environment() -> dict[str, Any]:
    return {
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cpu": cpu().name,
        "cores": cores(),
        "memory": cpu().memory,
        "gpus": [gpu.name for gpu in gpus()],
        "libraries": {name: version(name) for name in _LIBRARIES},
    }
