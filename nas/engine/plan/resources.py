"""The pool's nodes, what each objective asks of them, and how many measurements fit at once."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nas.engine.events import Notify, Progress
from nas.engine.measure.request import BoundObjective, RunContext
from nas.engine.measure.stand_in import served_bytes, stand_in
from nas.engine.ray.cluster import discover_nodes, split_address
from nas.errors import BadInput, NotHere, about
from nas.hardware import machine
from nas.hardware.devices import Hardware
from nas.hardware.machine import Device, Node
from nas.plugins import Objective
from nas.settings import Proxy, Serving
from nas.spec.hardware import load_hardware
from nas.spec.schema import RunSpec
from nas.training import costs
from nas.training.batches import batch_rows
from nas.units import format_count, format_quantity, parse_duration

Resources = Mapping[str, float]

# Measured with the CPU build of PyTorch: Ray and the driver, and each worker before it holds a model.
BASE_MEMORY = 900 * 2**20
WORKER_MEMORY = 500 * 2**20
# Assumed of a pool that the spec only describes: the cores and the host's memory for each GPU.
_CORES_PER_GPU, _MEMORY_PER_GPU = 8, 64 * 2**30
# How much larger a candidate's KV cache may be, in multiples of the reference's.
_EXTRA_CACHES = 3
# How long a running search waits for a kind of node that it has lost, unless `run.wait` is set.
_WAIT_SECONDS = 3600.0
# So little of a resource that asking for it only selects the node.
_SELECTOR = 0.001
_RAY_INTERNAL = re.compile(r"memory|object_store_memory|node:.*|.*_group_.*")


def fits(asked: Resources, node: Resources) -> bool:
    return all(amount <= node.get(key, 0) for key, amount in asked.items())


def format_resources(resources: Resources) -> str:
    return " + ".join(
        key if amount == _SELECTOR else f"{amount:g} {key}"
        for key, amount in sorted(resources.items())
        if amount and not _RAY_INTERNAL.fullmatch(key)
    )


def node_resource(node: str | None) -> dict[str, float]:
    """The request that selects the kind of node that `run.node` or `serving.node` names."""
    return {} if node is None else {node: _SELECTOR}


def cluster_address(run: RunSpec) -> str | None:
    """None for this machine. The environment wins, as a stored search may outlive its cluster."""
    address = os.environ.get("NAS_RAY", "").strip() or run.ray or "local"
    if address == "local":
        return None
    split_address(address)  # raises if it is malformed
    return address


def pool_hardware(run: RunSpec, folder: Path) -> Hardware | None:
    if run.hardware is None:
        return None
    with about("run.hardware"):
        hardware = load_hardware(run.hardware, folder)
        if hardware.platform not in (None, "cuda", "rocm"):
            raise BadInput(f"proxies train on NVIDIA's or AMD's GPUs, and {hardware.name} is neither")
        if run.gpus_per_trial == 0:
            raise BadInput("with run.gpus_per_trial = 0, nothing trains on it; remove one of them")
    return hardware


class Pool:
    """The machines that run measurements: a cluster at `address`, or else this one.

    `wait` is how many seconds a missing node may take to join, if the user has set that. A pool that is
    `described` is never contacted: it has the GPUs that the spec names, and serves only for planning.
    """

    described: Hardware | None = None

    def __init__(self, run: RunSpec, checkpoints: str | None = None, local: bool = False) -> None:
        self.address = None if local else cluster_address(run)
        self.wait = run.wait
        if text := os.environ.get("NAS_RAY_WAIT"):
            with about("NAS_RAY_WAIT"):
                self.wait = parse_duration(text)
        self._checkpoints = checkpoints
        self._nodes: Sequence[Node] | None = None

    def describe(self, run: RunSpec, hardware: Hardware) -> None:
        count = run.gpus or math.ceil((run.workers or 1) * (run.gpus_per_trial or 1))
        cores = count * _CORES_PER_GPU * run.cpus_per_trial
        devices = {
            "cpu": machine.cpu()._replace(memory=count * _MEMORY_PER_GPU),
            "cuda": Device(hardware.name, int(hardware.memory)),
        }
        resources = {"CPU": float(cores), "GPU": float(count)} | dict.fromkeys(node_resource(run.node), count)
        self.described, self.address = hardware, None
        self._nodes = [replace(machine.this_node(), name="the pool", resources=resources, devices=devices)]

    @property
    def nodes(self) -> Sequence[Node]:
        if self._nodes is None:
            self._nodes = (
                discover_nodes(self.address, self._checkpoints) if self.address else [machine.this_node()]
            )
        return self._nodes

    def nodes_with(self, resources: Resources, purpose: str) -> list[Node]:
        """The nodes that have these resources. Raises NotHere, naming the purpose, if there are none."""
        if self.described:  # nothing else is known of its nodes
            resources = {"GPU": resources.get("GPU", 0)}
        if self.address and self.wait and not any(fits(resources, node.resources) for node in self.nodes):
            self._nodes = discover_nodes(self.address, self._checkpoints, resources, self.wait)
        if found := [node for node in self.nodes if fits(resources, node.resources)]:
            return found
        kinds = "; ".join(sorted({format_resources(node.resources) for node in self.nodes})[:6]) or "nothing"
        there = f"the nodes of {self.address} have {kinds}" if self.address else f"this machine has {kinds}"
        there = f"the pool has {kinds} (run.gpus)" if self.described else there
        hint = "lower run.cpus_per_trial, run.gpus_per_trial, serving.threads or the objective's resources"
        if _SELECTOR in resources.values():
            hint = "check run.node and serving.node, which name resources of a cluster's nodes"
        if self.address and self.wait:
            hint += f". None joined in {self.wait:g} s"
        elif self.address:
            hint += ", or set run.wait if more will join"
        raise NotHere(f"{purpose} needs {format_resources(resources)} on one node, and {there}; {hint}")

    def has_gpus(self, resources: Resources, purpose: str) -> bool:
        return any(node.resources.get("GPU") for node in self.nodes_with({"CPU": 1, **resources}, purpose))

    def least_memory(self, resources: Resources, device: str, purpose: str) -> int:
        """The bytes of the smallest such device among the nodes with these resources."""
        nodes = self.nodes_with(resources, purpose)
        return min(node.devices[device].memory if device in node.devices else 0 for node in nodes)


def is_timing(objective: Objective) -> bool:
    """Whether its result depends on the hardware that it runs on."""
    return objective.needs in ("model", "export") or objective.exclusive


def resources_for(
    name: str,
    objective: Objective,
    run: RunSpec,
    proxy: Proxy,
    serving: Serving,
    serving_node: str | None,
    device: str,
    pool: Pool,
) -> tuple[Resources, dict[str, str]]:
    """What the objective asks of Ray and, if speed affects its result, the timing conditions of `device`."""
    served = objective.needs in ("model", "export") or (objective.exclusive and not objective.expensive)
    cpus, gpus = float(run.cpus_per_trial), 0.0
    if served:  # never a fraction: a GPU that is also training would be timed wrongly
        cpus, gpus = max(cpus, serving.threads), float(serving.device == "cuda")
    elif objective.expensive:
        gpus = float(proxy.device == "cuda") if run.gpus_per_trial is None else run.gpus_per_trial
    asked = {"CPU": cpus, "GPU": gpus} | node_resource(serving_node if served else run.node)
    for key, amount in objective.resources.items():
        asked[key.upper() if key.lower() in ("cpu", "gpu") else key] = amount
    if objective.exclusive:
        asked["GPU"] = math.ceil(asked["GPU"])
    _check_gpus(name, objective, asked["GPU"], served and serving.device == "cuda", pool)

    resources = {key: float(amount) for key, amount in asked.items() if amount} or {"CPU": 1.0}
    nodes = pool.nodes_with(resources, name)
    if pool.address and is_timing(objective) and "GPU" not in resources:
        resources["CPU"] = max(node.resources["CPU"] for node in nodes)  # the device is the whole node
    if not (is_timing(objective) or (objective.expensive and proxy.equal == "time")):
        return resources, {}

    conditions = [node.timing_conditions(device) for node in pool.nodes_with(resources, name)]
    if len(kinds := sorted({", ".join(kind.values()) for kind in conditions})) > 1:
        raise BadInput(
            f"{'serving' if served else 'run'}.node: {name} could run on nodes whose timings do not compare "
            f"({'; '.join(kinds[:4])}). "
            'Name a resource that only one kind has, such as "accelerator_type:A10G"'
        )
    return resources, conditions[0]


def _check_gpus(name: str, objective: Objective, gpus: float, served_on_gpu: bool, pool: Pool) -> None:
    if gpus > 1 and objective.needs == "trained":
        raise BadInput(f"run.gpus_per_trial: the built-in trainer uses at most one GPU, not {gpus:g}")
    if gpus > 1 and gpus % 1:
        raise BadInput(f"{name} asks for {gpus:g} GPUs; above one, ask for whole ones")
    if served_on_gpu and objective.needs != "shape" and not (pool.address or pool.has_gpus({}, name)):
        raise NotHere(
            f"serving.device: {name} needs a GPU, and {machine.no_gpu()}. "
            'Set device = "cpu", or time the shapes on that device with `nas time`'
        )


@dataclass(frozen=True)
class Capacity:
    """The pool as it was when the search was planned.

    Attributes:
        address: The cluster's, or None for this machine.
        requests: What the costliest objectives ask for. They set the number of workers.
        fixed_workers: A number of workers that holds whatever the nodes are.
        tensor_memory: The most bytes that one measurement's tensors take.
        environment: That of a node which runs the costliest objectives.
        growth: A node that may join, for which work is submitted in advance.
    """

    address: str | None
    nodes: Sequence[Resources]
    requests: Sequence[Resources]
    fixed_workers: int | None
    tensor_memory: int
    environment: dict[str, Any]
    wait: float
    retries: int
    growth: Sequence[Resources] = ()

    @property
    def workers(self) -> int:
        return self.workers_on(self.nodes)

    def workers_on(self, nodes: Sequence[Resources]) -> int:
        """The most assignments to submit at once. Pending ones make an autoscaler add a node."""
        slots = [sum(_slots(asked, node) for node in [*nodes, *self.growth]) for asked in self.requests]
        return self.fixed_workers or max([1, *slots])


def _slots(asked: Resources, node: Resources) -> int:
    return math.floor(min(node.get(key, 0) / amount for key, amount in asked.items()) + 1e-9)


def training_device(run: RunSpec, expensive: bool, pool: Pool, notify: Notify) -> str:
    gpus, key, hint = run.gpus_per_trial, "gpus_per_trial", ""
    if gpus is None and run.hardware and expensive:
        gpus, key, hint = 1, "hardware", ", name the pool in run.ray, or only plan with --dry-run"
    if gpus and not (pool.address or pool.has_gpus({}, "training")):
        raise NotHere(f"run.{key}: {machine.no_gpu()}; remove the key to use the CPU{hint}")
    if gpus is not None or not expensive:
        return "cuda" if expensive and gpus else "cpu"
    if pool.has_gpus(node_resource(run.node), "training"):
        return "cuda"
    if not pool.address and (cause := machine.unusable_gpu()):
        notify(Progress("Starting", line=f"Training on the CPU, as the GPU cannot be used: {cause}"))
    return "cpu"


def with_gpu_share(objective: BoundObjective, shares: Mapping[str, float]) -> BoundObjective:
    if (share := shares.get(objective.name)) is None or "GPU" not in objective.resources:
        return objective
    return replace(objective, resources={**objective.resources, "GPU": share}, charge=share)


def training_workers(run: RunSpec, device: str, pool: Pool) -> int:
    """How many proxies the pool trains at once, if memory allows."""
    gpus = float(device == "cuda") if run.gpus_per_trial is None else run.gpus_per_trial
    asked = {"CPU": float(run.cpus_per_trial)} | ({"GPU": gpus} if gpus else {}) | node_resource(run.node)
    slots = max(1, sum(_slots(asked, node.resources) for node in pool.nodes))
    return (run.workers or slots) if pool.address else min(slots, run.workers or slots)


def make_capacity(
    run: RunSpec, context: RunContext, objectives: Sequence[BoundObjective], pool: Pool
) -> Capacity:
    on_workers = [objective for objective in objectives if objective.resources]
    memory = {objective.name: _tensor_memory(objective, context, pool) for objective in on_workers}
    costliest = [objective for objective in on_workers if objective.metric.cost == "expensive"] or on_workers
    node = pool.nodes_with(costliest[0].resources, costliest[0].name)[0] if costliest else machine.this_node()
    capacity = Capacity(
        address=pool.address,
        nodes=[member.resources for member in pool.nodes] if costliest else [],
        requests=[objective.resources for objective in costliest],
        fixed_workers=run.workers if pool.address else None,
        tensor_memory=max(memory.values(), default=0),
        environment=node.environment,
        wait=pool.wait or _WAIT_SECONDS,
        retries=run.retries,
        growth=[node.resources] if pool.address and pool.wait else [],
    )
    if pool.address:
        return capacity
    on_host = [memory[objective.name] for objective in on_workers if "GPU" not in objective.resources]
    fitting = (node.devices["cpu"].memory - BASE_MEMORY) // (WORKER_MEMORY + max(on_host, default=0))
    workers = max(1, min(capacity.workers, fitting, run.workers or fitting))
    # Ray starts an idle process for every core that it is given, so it gets no more than are used.
    cores = workers * max((objective.resources.get("CPU", 1) for objective in on_workers), default=1)
    resources = {**node.resources, "CPU": min(node.resources["CPU"], cores)}
    return replace(capacity, fixed_workers=workers, nodes=[resources])


def _tensor_memory(objective: BoundObjective, context: RunContext, pool: Pool) -> int:
    """Roughly the bytes that measuring the reference takes. Raises NotHere if it cannot fit on a node."""
    serving, shape, trained = objective.serving, context.reference, objective.needs == "trained"
    share = min(objective.resources.get("GPU", 1), 1)
    if trained or objective.metric.kind == "step":
        shape = objective.full_fidelity.proxy_shape(shape)
    if trained:
        proxy, rows = context.proxy, batch_rows(context.proxy)
        if (kind := proxy.device) == "cuda":
            mode = costs.step_mode(shape, proxy, objective.full_fidelity.tokens)
            memory = share * pool.least_memory(objective.resources, kind, objective.name)
            rows = costs.micro_batch_rows(shape, proxy, mode, memory)
        # A batch that does not fit is split, down to one sequence.
        least, usual = (costs.training_bytes(shape, proxy, count) for count in (1, rows))
    elif objective.needs == "model":
        runtime = objective.load_runtime()
        largest = served_bytes(shape, runtime) + _EXTRA_CACHES * runtime.cache_bytes(shape)
        if objective.allowance:
            shape, largest = stand_in(shape, runtime, objective.allowance), min(largest, objective.allowance)
        reference = served_bytes(shape, runtime)
        kind = serving.device if serving.gpu_layers is None else "cpu"
        least, usual = 2 * reference, reference + max(largest, reference)
    else:
        return 0
    for node in pool.nodes_with(objective.resources, objective.name):
        if kind not in node.devices:
            raise NotHere(
                f"{objective.name} needs a GPU, and PyTorch finds none on {node.name}; run `nas doctor` there"
            )
        device, part = node.devices[kind], share if kind == "cuda" else 1
        if least > part * device.memory:
            owner = device.name if part == 1 else f"{part:g} of {device.name} (run.gpus_per_trial)"
            raise NotHere(
                f"budget.params: measuring {objective.name} at {format_count(shape.params.total)} "
                f"parameters takes {format_quantity(least, 'bytes')}, and {owner} has "
                f"{format_quantity(part * device.memory, 'bytes')}; "
                f"{'set or lower proxy.params' if trained else 'lower the budget or the batch'}, "
                f"or search without {objective.name}"
            )
    return usual
