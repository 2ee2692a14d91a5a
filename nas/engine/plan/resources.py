"""The nodes that a search can use, as a plan sees them."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nas.engine.measure.request import BoundObjective, RunContext
from nas.engine.ray.cluster import discover_nodes, split_address
from nas.errors import BadInput, NotHere, about
from nas.hardware import machine
from nas.hardware.machine import Node
from nas.shape.stand_in import served_bytes, stand_in
from nas.spec import Spec
from nas.spec.schema import RunSpec
from nas.units import format_count, format_quantity, parse_duration

Resources = Mapping[str, float]

# So little of a resource that it only chooses the node.
PIN = 0.001
_RAYS_OWN = re.compile(r"memory|object_store_memory|node:.*|.*_group_.*")


def fits(asked: Resources, node: Resources) -> bool:
    return all(amount <= node.get(key, 0) for key, amount in asked.items())


def in_words(resources: Resources) -> str:
    named = ((key, amount) for key, amount in sorted(resources.items()) if not _RAYS_OWN.fullmatch(key))
    return " + ".join(key if amount == PIN else f"{amount:g} {key}" for key, amount in named if amount)


def cluster_address(run: RunSpec) -> str | None:
    """None for this machine. The environment wins, as a stored search may outlive its cluster."""
    address = os.environ.get("NAS_RAY", "").strip() or run.ray or "local"
    return None if address == "local" else split_address(address) and address


class Pool:
    """`wait` is how long a node that is missing may take to join, if the user has said."""

    def __init__(self, run: RunSpec, checkpoints: str | None = None, local: bool = False) -> None:
        self.address, self._checkpoints = None if local else cluster_address(run), checkpoints
        self.wait = run.wait
        if text := os.environ.get("NAS_RAY_WAIT"):
            with about("NAS_RAY_WAIT"):
                self.wait = parse_duration(text)
        self._nodes: Sequence[Node] | None = None

    @property
    def nodes(self) -> Sequence[Node]:
        if self._nodes is None:
            self._nodes = (
                discover_nodes(self.address, self._checkpoints) if self.address else [machine.this_node()]
            )
        return self._nodes

    def has_gpus(self, pin: Resources, what: str) -> bool:
        return any(node.resources.get("GPU") for node in self.able({"CPU": 1, **pin}, what))

    def able(self, resources: Resources, what: str) -> list[Node]:
        """The nodes that could give a job these resources. There is at least one."""
        if self.address and self.wait and not any(fits(resources, each.resources) for each in self.nodes):
            self._nodes = discover_nodes(self.address, self._checkpoints, resources, self.wait)
        if found := [node for node in self.nodes if fits(resources, node.resources)]:
            return found
        kinds = "; ".join(sorted({in_words(node.resources) for node in self.nodes})[:6]) or "nothing"
        there = f"the nodes of {self.address} have {kinds}" if self.address else f"this machine has {kinds}"
        pinned = PIN in resources.values()
        hint = (
            "check run.node and serving.node, which name resources of a cluster's nodes"
            if pinned
            else "lower run.cpus_per_trial, run.gpus_per_trial, serving.threads or the objective's resources"
        )
        if self.address:
            hint += (
                f". None joined in {self.wait:g} s" if self.wait else ", or set run.wait if more will join"
            )
        raise NotHere(f"{what} needs {in_words(resources)} on one node, and {there}; {hint}")

    def conditions(self, resources: Resources, kind: str, what: str, key: str) -> dict[str, str]:
        """The timing conditions that all able nodes share. `key` is the spec's way to choose among them."""
        found = [node.timing_conditions(kind) for node in self.able(resources, what)]
        if len(kinds := sorted({", ".join(each.values()) for each in found})) > 1:
            raise BadInput(
                f"{key}: {what} could run on nodes whose timings do not compare ({'; '.join(kinds[:4])}). "
                'Name a resource that only one kind has, such as "accelerator_type:A10G"'
            )
        return found[0]


# Measured with the CPU build of PyTorch: Ray and the driver, and each worker before it holds a model.
BASE_MEMORY = 900 * 2**20
WORKER_MEMORY = 500 * 2**20
# Weights, gradients and the optimiser's state, all in float32.
_TRAINING_BYTES = 16
# By how many of the reference's KV caches a candidate's may be larger.
_LARGER_CACHE = 3
# How long a running search waits for a kind of node that it has lost, unless `run.wait` says.
_WAIT_SECONDS = 3600.0


@dataclass(frozen=True)
class Capacity:
    """A pool when the search was planned. Without an `address`, it is this machine.

    `requests` are what the main jobs ask for, `job_memory` the bytes that one job's tensors take, and
    `environment` that of a node which runs them. A `stated` number of workers holds whatever the nodes.
    `growth` is a node that may join, and that jobs are sent for in advance.
    """

    address: str | None
    nodes: Sequence[Resources]
    requests: Sequence[Resources]
    stated: int | None
    job_memory: int
    environment: dict[str, Any]
    wait: float
    retries: int
    growth: Sequence[Resources] = ()

    @property
    def workers(self) -> int:
        return self.workers_on(self.nodes)

    def workers_on(self, nodes: Sequence[Resources]) -> int:
        """The most jobs to hand to Ray at once."""
        # Jobs that wait are what makes an autoscaler add a node.
        nodes = [*nodes, *self.growth]
        slots = (sum(_slots(each, node) for node in nodes) for each in self.requests)
        return self.stated or max(1, max(slots, default=1))


def _slots(asked: Resources, node: Resources) -> int:
    return math.floor(min(node.get(key, 0) / amount for key, amount in asked.items()) + 1e-9)


def make_capacity(
    spec: Spec, setting: RunContext, instruments: Sequence[BoundObjective], pool: Pool
) -> Capacity:
    working = [each for each in instruments if each.resources]
    memory = [_memory(each, setting, pool) for each in working]
    main = [each for each in working if each.metric.cost == "expensive"] or working
    node = pool.able(main[0].resources, main[0].name)[0] if main else machine.this_node()
    capacity = Capacity(
        pool.address,
        [each.resources for each in pool.nodes] if main else [],
        [each.resources for each in main],
        spec.run.workers if pool.address else None,
        max(memory, default=0),
        node.environment,
        pool.wait or _WAIT_SECONDS,
        spec.run.retries,
        [node.resources] if pool.address and pool.wait else [],
    )
    if pool.address:
        return capacity
    on_host = max(
        (size for size, each in zip(memory, working, strict=True) if "GPU" not in each.resources), default=0
    )
    fitting = (node.devices["cpu"].memory - BASE_MEMORY) // (WORKER_MEMORY + on_host)
    workers = max(1, min(capacity.workers, fitting, spec.run.workers or fitting))
    # Ray starts an idle process for every core that it is told of.
    cores = workers * max((each.resources.get("CPU", 1) for each in working), default=1)
    return replace(
        capacity, stated=workers, nodes=[{**node.resources, "CPU": min(node.resources["CPU"], cores)}]
    )


def _memory(instrument: BoundObjective, setting: RunContext, pool: Pool) -> int:
    """Roughly what measuring the reference takes. A job that cannot fit is refused."""
    serving, shape = instrument.serving, setting.reference
    if instrument.shrinking is not None or instrument.needs == "trained":
        shape = (instrument.shrinking or setting.proxy_shape)(shape)
    if instrument.needs == "trained":
        kind = setting.proxy.device
        least = _TRAINING_BYTES * shape.params.total
        values = shape.vocab + sum(
            12 * each.width + 5 * each.d_ff * each.active_experts for each in shape.layers
        )
        size = least + 4 * values * setting.proxy.batch_tokens  # a batch that is too large gets split
    elif instrument.needs == "model":
        cache = shape.kv_bytes(serving.context, serving.batch, serving.kv_dtype)
        largest = served_bytes(shape, serving) + _LARGER_CACHE * cache
        if allowed := instrument.allowance:
            shape, largest = stand_in(shape, serving, allowed), min(largest, allowed)
        reference = served_bytes(shape, serving)
        least, size = 2 * reference, reference + max(largest, reference)
        kind = serving.device
    else:
        return 0
    for node in pool.able(instrument.resources, instrument.name):
        if kind not in node.devices:
            raise NotHere(
                f"{instrument.name} needs a GPU, and PyTorch finds none on {node.name}; install a CUDA build"
            )
        if least > (device := node.devices[kind]).memory:
            trained = instrument.needs == "trained"
            raise NotHere(
                f"budget.params: measuring {instrument.name} at {format_count(shape.params.total)} "
                f"parameters takes {format_quantity(least, 'bytes')}, and {device.name} has "
                f"{format_quantity(device.memory, 'bytes')}; "
                f"{'set or lower proxy.params' if trained else 'lower the budget or the batch'}, "
                f"or search without {instrument.name}"
            )
    return size
