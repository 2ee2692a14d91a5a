"""What an objective asks of the pool, and so on which hardware it runs."""

import math
from dataclasses import dataclass, field

from nas.engine.pool.nodes import PIN, Pool, Resources
from nas.errors import BadInput, NotHere
from nas.plugins import Objective
from nas.settings import Proxy, Serving
from nas.spec.schema import RunSpec


@dataclass(frozen=True)
class Placement:
    """Where speed is part of the result, `hardware` holds the timing conditions of a `device`."""

    resources: Resources = field(default_factory=dict)
    device: str = "cpu"
    hardware: dict[str, str] = field(default_factory=dict)


def pin(node: str | None) -> dict[str, float]:
    return {} if node is None else {node: PIN}


def is_timing(objective: Objective) -> bool:
    return objective.needs in ("model", "export") or objective.exclusive


def place(
    name: str,
    objective: Objective,
    run: RunSpec,
    proxy: Proxy,
    serving: Serving,
    node: str | None,
    pool: Pool,
) -> Placement:
    """`node` is the kind that the serving settings name."""
    served = objective.needs in ("model", "export") or (objective.exclusive and not objective.expensive)
    cpus, gpus = float(run.cpus_per_trial), 0.0
    if served:  # never a share: a GPU that is also training would be timed wrongly
        cpus, gpus = max(cpus, serving.threads), float(serving.device == "cuda")
    elif objective.expensive:
        gpus = float(proxy.device == "cuda") if run.gpus_per_trial is None else run.gpus_per_trial
    own = {
        key.upper() if key.lower() in ("cpu", "gpu") else key: value
        for key, value in objective.resources.items()
    }
    asked = {"CPU": cpus, "GPU": gpus} | pin(node if served else run.node) | own
    if objective.exclusive:
        asked["GPU"] = math.ceil(asked["GPU"])
    _check_gpus(name, objective, asked["GPU"], served and serving.device == "cuda", pool)

    resources = {key: float(amount) for key, amount in asked.items() if amount} or {"CPU": 1.0}
    nodes = pool.able(resources, name)
    if pool.address and is_timing(objective) and "GPU" not in resources:
        resources["CPU"] = max(each.resources["CPU"] for each in nodes)  # the device is the whole node
    if not (is_timing(objective) or (objective.expensive and proxy.equal == "time")):
        return Placement(resources)
    device = serving.device if objective.serving and is_timing(objective) else proxy.device
    hardware = pool.conditions(resources, device, name, "serving.node" if served else "run.node")
    return Placement(resources, device, hardware)


def _check_gpus(name: str, objective: Objective, gpus: float, serves_on_one: bool, pool: Pool) -> None:
    if gpus > 1 and objective.needs == "trained":
        raise BadInput(f"run.gpus_per_trial: the built-in trainer uses at most one GPU, not {gpus:g}")
    if gpus > 1 and gpus % 1:
        raise BadInput(f"{name} asks for {gpus:g} GPUs; above one, ask for whole ones")
    if serves_on_one and objective.needs != "shape" and not (pool.address or pool.has_gpus({}, name)):
        raise NotHere(
            f"serving.device: {name} needs a GPU, and PyTorch finds none on this machine. "
            'Set device = "cpu", or time the shapes on that device with `nas time`'
        )
