"""Whether the machine can run what a spec asks for, and how much of it at once."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nas.engine import machine
from nas.engine.request import Instrument, Setting
from nas.errors import BadInput, NotHere
from nas.spec import Spec
from nas.units import DTYPE_BYTES, format_count, format_quantity

# Measured with the CPU build of PyTorch: Ray and the driver, and each worker before it holds a model.
BASE_MEMORY = 900 * 2**20
WORKER_MEMORY = 500 * 2**20
# Weights, gradients and the optimiser's state, all in float32.
_TRAINING_BYTES = 16


@dataclass(frozen=True)
class Capacity:
    """The pool's resources, the most jobs to run at once, and the bytes that one job's tensors take."""

    resources: Mapping[str, float]
    workers: int
    job_memory: int


def make_capacity(spec: Spec, setting: Setting, instruments: Sequence[Instrument]) -> Capacity:
    pool = {"CPU": float(machine.cores()), "GPU": float(len(machine.gpus()))}
    if spec.run.gpus_per_trial and not pool["GPU"]:
        raise NotHere(
            "run.gpus_per_trial: PyTorch finds no GPU on this machine; remove the key to use the CPU"
        )
    working = [each for each in instruments if each.resources]
    for each in working:
        _check_resources(each, pool)
    memory = [_memory(each, setting) for each in working]
    on_host = max(
        (size for size, each in zip(memory, working, strict=True) if "GPU" not in each.resources), default=0
    )
    main = [each for each in working if each.metric.cost == "expensive"] or working
    slots = max(
        (min(pool[key] / amount for key, amount in each.resources.items()) for each in main), default=1
    )
    fitting = (machine.cpu().memory - BASE_MEMORY) // (WORKER_MEMORY + on_host)
    workers = max(1, min(math.floor(slots + 1e-9), fitting, spec.run.workers or math.inf))
    # Ray starts an idle process for every core that it is told of.
    pool["CPU"] = min(
        pool["CPU"], workers * max((each.resources.get("CPU", 1) for each in working), default=1)
    )
    return Capacity(pool, int(workers), max(memory, default=0))


def _check_resources(instrument: Instrument, pool: Mapping[str, float]) -> None:
    name, gpus = instrument.name, instrument.resources.get("GPU", 0)
    if instrument.needs in ("model", "export") and instrument.serving.device == "cuda" and not pool["GPU"]:
        raise NotHere(
            f"serving.device: {name} needs a GPU, and PyTorch finds none on this machine. "
            'Set device = "cpu", or time the shapes on that device with `nas time`'
        )
    if gpus > 1 and instrument.needs == "trained":
        raise BadInput(f"run.gpus_per_trial: the built-in trainer uses at most one GPU, not {gpus:g}")
    if gpus > 1 and gpus % 1:
        raise BadInput(f"{name} asks for {gpus:g} GPUs; above one, ask for whole ones")
    for key, amount in instrument.resources.items():
        if amount > pool.get(key, 0):
            raise NotHere(
                f"{name} needs {amount:g} {key}, and this machine has {pool.get(key, 0):g}; "
                "lower run.cpus_per_trial, run.gpus_per_trial, serving.threads or the objective's resources"
            )


def _memory(instrument: Instrument, setting: Setting) -> int:
    """Roughly what measuring the reference takes. A job that cannot fit is refused."""
    serving, shape = instrument.serving, setting.reference
    if instrument.needs == "trained":
        small, kind = setting.proxy_shape(shape), setting.proxy.device
        least = _TRAINING_BYTES * small.params.total
        values = small.vocab + sum(
            12 * each.width + 5 * each.d_ff * each.active_experts for each in small.layers
        )
        size = least + 4 * values * setting.proxy.batch_tokens  # a batch that is too large gets split
    elif instrument.needs == "model":
        cache, kind = shape.kv_bytes(serving.context, serving.batch, serving.kv_dtype), serving.device
        least = size = 2 * (shape.params.total * DTYPE_BYTES[serving.dtype] + cache)  # and the reference
    else:
        return 0
    if least > (device := machine.device(kind)).memory:
        raise NotHere(
            f"budget.params: measuring {instrument.name} at {format_count(shape.params.total)} "
            "parameters takes "
            f"{format_quantity(least, 'bytes')}, and {device.name} has "
            f"{format_quantity(device.memory, 'bytes')}; "
            f"lower the budget or the batch, or search without {instrument.name}"
        )
    return size
