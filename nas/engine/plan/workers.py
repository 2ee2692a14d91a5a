"""What the planner knows of the workers that will train and time a search's shapes."""

from collections.abc import Mapping
from dataclasses import dataclass

from nas.engine.measure.stand_in import STACK_BYTES, allowance, stand_in
from nas.engine.plan.objectives import ObjectiveBinder, cost_of
from nas.engine.plan.resources import TRAINING_BYTES, Pool, node_resource, training_workers
from nas.engine.plan.serving import serving_of
from nas.engine.plan.speed import measured_slowdown, timing_seconds
from nas.metric_names import MetricName
from nas.plugins import Runtime
from nas.shape import Shape
from nas.spec import Spec
from nas.units import dtype_bytes

# The share of a device's memory for a proxy's weights and optimiser state. Activations need the rest.
_MEMORY_SHARE = 0.5


@dataclass(frozen=True)
class Workers:
    """The pool, as far as it decides what is affordable.

    Attributes:
        device: What proxies are trained on.
        count: How many are trained at once.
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

    @classmethod
    def of(
        cls,
        spec: Spec,
        binder: ObjectiveBinder,
        reference: Shape,
        device: str,
        pool: Pool,
        runtimes: Mapping[MetricName, Runtime],
    ) -> "Workers":
        """Nothing is known beforehand of a user's own trainer, and only this machine's speed is measured."""
        slowdown, most_params = 1.0, None
        own_trainer = not any(objective.needs == "trained" for objective in binder.declared.values())
        if not own_trainer:
            resources = {"GPU" if device == "cuda" else "CPU": 1} | node_resource(spec.run.node)
            most_params = (
                int(_MEMORY_SHARE * pool.least_memory(resources, device, "training")) // TRAINING_BYTES
            )
            if not pool.address:
                slowdown = measured_slowdown(device, spec.run.cpus_per_trial)
        count = training_workers(spec.run, device, pool)
        timing = _timing(spec, binder, reference, pool, runtimes)
        return cls(device, count, slowdown, most_params or None, timing, own_trainer)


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
