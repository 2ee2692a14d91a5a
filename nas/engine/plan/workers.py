"""What the planner knows of the workers that will train and time a search's shapes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from nas.engine.measure.request import BoundObjective, RunContext
from nas.engine.measure.stand_in import STACK_BYTES, allowance, stand_in
from nas.engine.plan.objectives import ObjectiveBinder, cost_of
from nas.engine.plan.resources import Pool, node_resource, training_workers
from nas.engine.plan.serving import serving_of
from nas.engine.plan.speed import Gpu, Speed, measured_slowdown, timing_seconds
from nas.hardware.devices import Hardware
from nas.hardware.gpus import data_sheet
from nas.metric_names import MetricName
from nas.plugins import Runtime
from nas.settings import Proxy
from nas.shape import Shape
from nas.spec import ServingSpec, Spec
from nas.training.costs import TRAINING_BYTES
from nas.units import dtype_bytes

# The share of a device's memory for a proxy's weights and optimiser state. Activations need the rest.
_MEMORY_SHARE = 0.5
_MOST_WORKERS_PER_GPU = 4


@dataclass(frozen=True)
class Workers:
    """The pool, as far as it decides what is affordable.

    Attributes:
        device: What proxies are trained on.
        count: How many are trained at once, before any are put on one GPU by the plan.
        slowdown: Their time over the nominal one, which is 1 if it cannot be measured.
        most_params: Of a proxy that fits in memory, if that is known.
        own_trainer: The user's trainer is used, whose speed may be far from the nominal one.
        timing: The seconds that one shape's timings take.
    """

    device: str
    count: int
    slowdown: float = 1.0
    most_params: int | None = None
    timing: float = 0.0
    own_trainer: bool = False
    gpu: Gpu | None = None

    def speed(self, settings: Proxy) -> Speed:
        return Speed(settings, self.slowdown, self.gpu)

    def gpu_shares(self, objectives: Iterable[BoundObjective], context: RunContext) -> dict[str, float]:
        """By name, the part of a GPU for each objective whose proxies are too small to keep one busy."""
        speed, shares = self.speed(context.proxy), {}
        for objective in objectives:
            fidelity = objective.full_fidelity
            if objective.needs == "trained":
                count = speed.workers_per_gpu(fidelity.proxy_shape(context.reference), fidelity.tokens)
                shares[objective.name] = 1 / count
        return {name: share for name, share in shares.items() if share < 1}

    @classmethod
    def of(
        cls,
        spec: Spec,
        binder: ObjectiveBinder,
        reference: Shape,
        device: str,
        pool: Pool,
        runtimes: Mapping[MetricName, Runtime],
        hardware: Hardware | None,
    ) -> "Workers":
        """Nothing is known beforehand of a user's own trainer. `hardware` is that of `run.hardware`.

        Speed is measured only on this machine, and not for a GPU whose data sheet is known, nor for a
        reproducible search.
        """
        slowdown, most_params, gpu, is_known = 1.0, None, None, False
        if device == "cuda":
            gpu, is_known = _gpu(spec, binder, pool, hardware)
        own_trainer = not any(objective.needs == "trained" for objective in binder.declared.values())
        if not own_trainer:
            cpu = {"CPU": 1} | node_resource(spec.run.node)
            memory = gpu.memory * min(gpu.share, 1) if gpu else pool.least_memory(cpu, device, "training")
            most_params = int(_MEMORY_SHARE * memory) // TRAINING_BYTES
            if not (pool.address or is_known or spec.run.reproducible):
                slowdown = measured_slowdown(device)
        count = training_workers(spec.run, device, pool)
        timing = _timing(spec, binder, reference, pool, runtimes)
        return cls(device, count, slowdown, most_params or None, timing, own_trainer, gpu)


def _gpu(spec: Spec, binder: ObjectiveBinder, pool: Pool, hardware: Hardware | None) -> tuple[Gpu, bool]:
    """The pool's smallest, and whether its speed is known."""
    run, typical = spec.run, Gpu.typical()
    nodes = pool.nodes_with({"GPU": min(run.gpus_per_trial or 1, 1)} | node_resource(run.node), "training")
    devices = [node.devices["cuda"] for node in nodes if "cuda" in node.devices]
    if not devices:  # they are only declared to Ray
        return typical, False
    smallest, most = min(devices, key=lambda device: device.memory), 1
    if run.gpus_per_trial is None and spec.proxy.equal != "time" and binder.only_built_ins_train:
        gpus = sum(node.resources["GPU"] for node in nodes)
        cores = min(node.resources["CPU"] / node.resources["GPU"] for node in nodes) / run.cpus_per_trial
        most = max(1, int(min(_MOST_WORKERS_PER_GPU, cores, run.workers / gpus if run.workers else cores)))
    sheet = pool.described or data_sheet(smallest.name) or hardware
    unknown = replace(typical.hardware, name=smallest.name, like=typical.hardware.name)
    share, whole = run.gpus_per_trial or 1, _others_take_gpus(spec, binder)
    return Gpu(replace(sheet or unknown, calibration=None), smallest.memory, share, most, whole), bool(sheet)


def _others_take_gpus(spec: Spec, binder: ObjectiveBinder) -> bool:
    """Whether anything but the built-in trainer runs on its GPUs."""

    def timed_there(table: ServingSpec) -> bool:
        return table.device != "cpu" and table.node in (None, spec.run.node) and not table.timings

    return any(
        objective.expensive or (cost_of(objective) == "timed" and timed_there(serving_of(spec, name.profile)))
        for name, objective in binder.declared.items()
        if objective.needs != "trained"
    )


def _timing(
    spec: Spec, binder: ObjectiveBinder, reference: Shape, pool: Pool, runtimes: Mapping[MetricName, Runtime]
) -> float:
    """Of a command, or of a plug-in that builds no model, nothing is known."""
    seconds = 0.0
    for name, objective in binder.declared.items():
        table = serving_of(spec, name.profile)
        if cost_of(objective) != "timed" or objective.needs == "shape" or table.timings:
            continue
        node = node_resource(table.node)
        serving = table.resolve(gpu=table.device in (None, "auto") and pool.has_gpus(node, str(name)))
        size = reference.params.total * dtype_bytes(serving.dtype)
        size += reference.kv_bytes(serving.context, serving.batch, serving.kv_dtype)
        timed = reference
        if objective.stand_in:
            memory = max(
                found.devices[serving.device].memory if serving.device in found.devices else 0
                for found in pool.nodes_with(node, str(name))
            )
            if size > (allowed := table.memory or allowance(memory, serving)):
                size = min(allowed, STACK_BYTES) if serving.device == "cpu" else allowed
                timed = stand_in(reference, runtimes[name], allowed) if name in runtimes else reference
        own = runtimes[name].timing_seconds(timed) if name in runtimes else None
        seconds += own or timing_seconds(size, serving.device)
    return seconds
