"""A container's limits, read from cgroup trees that are laid out as the kernel's are."""

import os

import proclimits
import psutil
import pytest

from nas.hardware import machine

GIB = 2**30


def v1_files(memory, cpus):
    return {
        "memory.limit_in_bytes": memory or 2**63 - 4096,
        "memory.usage_in_bytes": 0,
        "memory.stat": "total_inactive_file 0",
        "cpu.cfs_quota_us": int(cpus * 100_000) if cpus else -1,
        "cpu.cfs_period_us": 100_000,
    }


def v2_files(memory, cpus):
    return {
        "cgroup.controllers": "cpu memory",
        "memory.max": memory or "max",
        "memory.current": 0,
        "memory.stat": "inactive_file 0",
        "cpu.max": f"{int(cpus * 100_000) if cpus else 'max'} 100000",
    }


@pytest.fixture(params=["v1", "v2"])
def limits_within(request, tmp_path, monkeypatch):
    """The memory and cores found on 16 cores, in nested groups of (memory, CPUs), outermost first."""

    def read(*groups):
        files, membership, mount = {
            "v1": (v1_files, "1:cpu,memory", "cgroup cgroup rw,cpu,memory"),
            "v2": (v2_files, "0:", "cgroup2 cgroup2 rw"),
        }[request.param]
        folder = tmp_path
        for memory, cpus in groups:
            folder /= "group"
            folder.mkdir()
            for name, content in files(memory, cpus).items():
                (folder / name).write_text(f"{content}\n")
        kernel = {
            "_PROC_SELF_CGROUP": f"{membership}:/{'/'.join(['group'] * (len(groups) - 1))}",
            "_PROC_SELF_MOUNTINFO": f"30 20 0:26 / {tmp_path / 'group'} rw - {mount}",
            "_SYS_CPU_ONLINE": "0-15",
        }
        for name, content in kernel.items():
            (tmp_path / name).write_text(f"{content}\n")
            monkeypatch.setattr(f"proclimits._cgroup.{name}", tmp_path / name)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
        proclimits.clear_cache()
        return machine.cpu.__wrapped__().memory, machine.cores()

    yield read
    proclimits.clear_cache()


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ([(GIB, 4)], (GIB, 4)),
        ([(None, None), (GIB, 2.5)], (GIB, 2)),
        ([(None, None), (GIB, 3), (None, None)], (GIB, 3)),
        ([(None, None), (GIB, 8), (2 * GIB, 0.5)], (GIB, 1)),
        ([(None, None), (None, None)], (psutil.virtual_memory().total, 16)),
        ([(2**60, 64)], (psutil.virtual_memory().total, 16)),
    ],
)
def test_the_tightest_limit_of_the_enclosing_groups_applies(limits_within, groups, expected):
    assert limits_within(*groups) == expected
