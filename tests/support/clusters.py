"""A real Ray cluster of several nodes on loopback, started as an operator starts one."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from serving import until

from nas.engine.ray.cluster import SETTINGS


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def can_mount():
    """Whether a process may have mounts of its own, as it may not in most containers."""
    probe = ["unshare", "-rm", "mount", "-t", "tmpfs", "tmpfs", "/mnt"]
    return bool(shutil.which("unshare")) and not subprocess.run(probe, capture_output=True).returncode


def with_tmpfs(folder, size="1m"):
    """The start of a command line that sees an empty file system of this size in place of the folder."""
    return ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o size={size} tmpfs "$0" && exec "$@"', folder]


class Node:
    def __init__(self, process, cache, log):
        self.process, self.cache, self.log = process, cache, log

    def ready(self):
        until(lambda: "Ray runtime started" in self.log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()
        return self

    def kill(self):
        """As a pre-emption does: everything at once, with no warning."""
        if self.process.poll() is None:
            for process in [self.process, *psutil.Process(self.process.pid).children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()


class Cluster:
    """Each node has its own cache. Where that can be arranged, none sees the folder `hidden`."""

    def __init__(self, folder, env, hidden):
        self.address, self.token = f"127.0.0.1:{free_port()}", secrets.token_hex(32)
        self._folder, self.nodes = folder, []
        self._prefix = with_tmpfs(hidden) if hidden and can_mount() else []
        (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
        quick = {"period_ms": 1000, "timeout_ms": 5000, "failure_threshold": 3}
        self._env = {
            **os.environ,
            **SETTINGS,
            **{f"RAY_health_check_{key}": str(value) for key, value in quick.items()},
            **env,
            "HOME": str(folder),
            "RAY_AUTH_TOKEN": self.token,
        }

    def start_head(self):
        port = self.address.partition(":")[2]
        self._start("head", ["--head", f"--port={port}", "--include-dashboard=false"], 0, 0, {}).ready()

    def add(self, name, cpus=1, gpus=0, **resources):
        """Start a worker node. It has joined once its `ready` returns."""
        return self._start(name, [f"--address={self.address}"], cpus, gpus, resources)

    def _start(self, name, role, cpus, gpus, resources):
        flags = {
            "node-ip-address": "127.0.0.1",
            "num-cpus": cpus,
            "num-gpus": gpus,
            "resources": json.dumps(resources),
            "object-store-memory": 80 * 2**20,
            "temp-dir": self._folder,
            **dict.fromkeys(["min-worker-port", "max-worker-port", "dashboard-agent-listen-port"], 0),
        }
        argv = [*self._prefix, sys.executable, "-um", "nas.engine.ray.loopback", "start", "--block", *role]
        cache, log = self._folder / name, self._folder / f"{name}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [*argv, *(f"--{key}={value}" for key, value in flags.items())],
                env=self._env | {"NAS_CACHE": str(cache), "NODE": name},
                cwd=self._folder,
                stdout=output,
                stderr=output,
            )
        self.nodes.append(Node(process, cache, log))
        return self.nodes[-1]


@contextmanager
def cluster(env=None, hidden=None):
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:  # a short path
        started = Cluster(Path(folder), env or {}, hidden)
        try:
            started.start_head()
            yield started
        finally:
            for node in started.nodes:
                node.kill()
