"""Starting or joining Ray, and discovering a cluster's nodes.

Connecting changes the environment, so it is never done in the user's own process.
"""

import logging
import math
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, chdir, contextmanager, nullcontext, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from nas.data.cache import scratch_folder
from nas.engine.measure.checkpoints import Checkpoints
from nas.engine.process import ChildProcess
from nas.errors import BadInput, NasError, NotHere
from nas.hardware import machine
from nas.hardware.machine import Node, is_loopback

# Ray reads some of these as it is imported, so they are set first.
SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",  # or it reports that reporting is off
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: use loopback, and do not look for an address
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or under `uv run` it uploads the working folder
    "RAY_AUTH_MODE": "token",  # other users of the machine can reach loopback too
    "RAY_DEDUP_LOGS": "0",
}
_OBJECT_STORE_BYTES = 100 * 2**20
# Ray's socket paths add about 65 bytes to its folder's, and must end within 107.
_LONGEST_TEMP = 24
_CONNECT_SECONDS, _JOIN_SECONDS, _ANSWER_SECONDS = 5, 120, 120


def _scratch() -> AbstractContextManager[Path]:
    usual = tempfile.gettempdir()
    return scratch_folder(Path(usual if len(os.fsencode(usual)) <= _LONGEST_TEMP else "/tmp"))


@contextmanager
def embedded_ray(resources: Mapping[str, float]) -> Iterator[Path]:
    """Start a Ray that listens on loopback only and calls no outside address. Yields a scratch folder."""
    os.environ.update(SETTINGS, RAY_AUTH_TOKEN=secrets.token_hex(32))
    import ray

    home = str(Path.home())
    with _scratch() as scratch:
        # Ray asks cloud metadata addresses what it runs on, even with usage statistics off, unless its
        # home folder holds a cluster config. Only Ray's own processes get this home.
        (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
        os.environ["HOME"] = str(scratch)
        try:
            with chdir(scratch):  # Ray puts the working folder on its workers' import path
                ray.init(
                    address="local",
                    num_cpus=math.ceil(resources["CPU"]),
                    num_gpus=int(resources["GPU"]),
                    object_store_memory=_OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    _node_ip_address="127.0.0.1",
                    _temp_dir=str(scratch),
                )
            os.environ["HOME"] = home
            yield scratch
        finally:
            os.environ["HOME"] = home
            ray.shutdown()


def split_address(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address and "@" not in address:
            return parts.hostname, parts.port
    hint = "; Ray Client cannot run Tune" if address.startswith("ray://") else ""
    raise BadInput(
        f'run.ray: give "local", or the HOST:PORT that `ray start --address` takes, such as "head:6379"{hint}'
    )


@contextmanager
def attached_ray(address: str) -> Iterator[Path]:
    """Join a cluster as a node with no resources, since a driver must be on one. Yields a scratch folder."""
    try:
        with socket.create_connection(split_address(address), _CONNECT_SECONDS) as link:
            own = link.getsockname()[0]
    except OSError as error:
        raise NotHere(f"run.ray: no Ray cluster answers at {address}: {error.strerror or error}") from None
    mode = os.environ.get("RAY_AUTH_MODE") or "token"
    os.environ.update(SETTINGS, RAY_AUTH_MODE=mode)
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0" if is_loopback(own) else "1"
    import ray

    with _scratch() as scratch, _own_node(address, own, scratch):
        try:
            with chdir(scratch):
                ray.init(address, logging_level=logging.ERROR, _node_ip_address=own, _temp_dir=str(scratch))
            others = (node for node in live_nodes() if not is_loopback(node["NodeManagerAddress"]))
            if is_loopback(own) and (other := next(others, None)):
                raise BadInput(
                    f"run.ray: the node at {other['NodeManagerAddress']} could not reach a driver on "
                    "loopback; give the head's address as the other nodes know it"
                )
            yield scratch
        finally:
            ray.shutdown()


def live_nodes() -> list[dict[str, Any]]:
    """Ray's records of the live nodes that have a CPU or a GPU."""
    import ray

    nodes: list[dict[str, Any]] = ray.nodes()  # type: ignore[no-untyped-call]
    return [node for node in nodes if node["Alive"] and node["Resources"].keys() & {"CPU", "GPU"}]


@contextmanager
def _own_node(address: str, own: str, scratch: Path) -> Iterator[None]:
    flags = {
        "address": address,
        "node-ip-address": own,
        "temp-dir": scratch,
        "object-store-memory": _OBJECT_STORE_BYTES,
        "resources": "{}",
        **dict.fromkeys(["num-cpus", "num-gpus"], 0),
        # Any free ports, as other nodes on this machine may have the usual ones.
        **dict.fromkeys(["min-worker-port", "max-worker-port", "dashboard-agent-listen-port"], 0),
    }
    program = "nas.engine.ray.loopback" if is_loopback(own) else "ray.scripts.scripts"
    argv = [sys.executable, "-uP", "-m", program, "start", "--block", "--log-style=record"]
    # An autoscaler must not take this node for the machine's own.
    env = {key: value for key, value in os.environ.items() if not key.startswith(("RAY_CLOUD_", "RAY_NODE_"))}
    env["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"] = "0"  # it has no work to finish
    with (log := scratch / "node.log").open("wb") as output:
        node = subprocess.Popen(
            [*argv, *(f"--{name}={value}" for name, value in flags.items())],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        end = time.monotonic() + _JOIN_SECONDS
        while "Ray runtime started" not in (text := log.read_text(errors="replace")):
            if node.poll() is not None or time.monotonic() > end:
                raise NotHere(f"run.ray: cannot join the cluster at {address}: {_refusal(log)}")
            if re.search("Failed to (connect to GCS|get cluster ID)(?!.*Auth).*\n", text):
                raise NotHere(f"run.ray: what answers at {address} is not a Ray head's GCS port")
            time.sleep(0.1)
        yield
    finally:
        node.terminate()
        with suppress(subprocess.TimeoutExpired):
            node.wait(10)
        node.kill()


def _refusal(log: Path) -> str:
    text = log.read_text(errors="replace").strip()
    if "AuthenticationError" in text:
        return "its token is missing or wrong; set RAY_AUTH_TOKEN, or RAY_AUTH_TOKEN_PATH to a file with it"
    return " ".join(text[max(text.rfind("Error: "), len(text) - 500, 0) :].split()) or "it did not answer"


def discover_nodes(
    address: str, checkpoints: str | None, wanted: Mapping[str, float] | None = None, seconds: float = 0
) -> list[Node]:
    """The nodes that can run measurements, after waiting up to `seconds` for the `wanted` resources."""
    child = ChildProcess(__name__, grace=15)
    try:
        child.connection.send((address, checkpoints, wanted, seconds))
        answer = child.receive()
    except (EOFError, ConnectionError):
        answer = NotHere(f"run.ray: the connection to {address} broke; is its head still up?")
    finally:
        child.stop()
    if isinstance(answer, NasError):
        raise answer
    assert isinstance(answer, list)
    return answer


def serve(connection: Connection) -> None:
    address, checkpoints, wanted, seconds = connection.recv()
    answer: list[Node] | NasError
    try:
        with attached_ray(address):
            if wanted:
                _ask_for(wanted, seconds)
            answer = _describe_nodes(checkpoints)
    except NasError as error:
        answer = error
    connection.send(answer)


def _ask_for(resources: Mapping[str, float], seconds: float) -> None:
    """A pending request makes an autoscaler add a node."""
    import ray

    group = ray.util.placement_group([dict(resources)])
    group.wait(seconds)
    ray.util.remove_placement_group(group)


def _describe_nodes(checkpoints: str | None) -> list[Node]:
    import ray
    from ray.exceptions import RayError, RayTaskError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    def describe(mark: str | None) -> tuple[Node, str | None]:  # nested, so that it is pickled by value
        from nas.engine.measure.checkpoints import Checkpoints
        from nas.hardware import machine

        problem = Checkpoints(checkpoints).check_shared(mark) if checkpoints and mark else None
        return machine.this_node(), problem

    task, nodes = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(describe), []
    with Checkpoints(checkpoints).marked() if checkpoints else nullcontext() as mark:
        answers = []
        for entry in live_nodes():
            strategy = NodeAffinitySchedulingStrategy(entry["NodeID"], soft=False)
            answers.append((entry, task.options(scheduling_strategy=strategy).remote(mark)))
        ray.wait([answer for _, answer in answers], num_returns=len(answers), timeout=_ANSWER_SECONDS)
        for entry, answer in answers:
            name = entry["NodeManagerHostname"]
            with suppress(RayError):  # it has left, or will be checked when it gets work
                try:
                    node, problem = ray.get(answer, timeout=1)
                except RayTaskError as error:
                    raise NotHere(
                        f"run.ray: the node {name} cannot run aspect-nas ({error.cause!r}); "
                        "install it on every node"
                    ) from None
                if problem:
                    raise NotHere(f"run.checkpoints: the node {name} {problem}")
                machine.require_version(name, node.environment["libraries"]["aspect-nas"], machine.VERSION)
                nodes.append(replace(node, resources=entry["Resources"]))
    return nodes
