"""A roofline of one decoding step on several devices. docs/objectives.md states it in full."""

from typing import Annotated

from pydantic import BeforeValidator

import nas
from nas.units import parse_quantity, parse_rate

from ._options import Count, Number, Options, count_field, quantity_field

_Rate = Annotated[float, BeforeValidator(parse_rate)]
_Seconds = Annotated[float, BeforeValidator(lambda value: parse_quantity(value, "s"))]


class _Cluster(Options):
    tensor: Count = count_field(1, 1024)
    pipeline: Count = count_field(1, 1024)
    link_bandwidth: _Rate = quantity_field(2**20, 2**50, "bytes")
    link_latency: _Seconds = quantity_field(0, 0.1, "s")
    memory_bandwidth: _Rate = quantity_field(2**20, 2**50, "bytes")
    device_flops: Number = quantity_field(1e6, 1e17)


@nas.objective(
    unit="ms",
    source="predicted",
    options={
        "tensor": 2,
        "pipeline": 1,
        "link_bandwidth": "200GB/s",
        "link_latency": "2us",
        "memory_bandwidth": "2TB/s",
        "device_flops": "300T",
    },
    metrics={"compute": "ms", "communication": "ms", "bubble": "ms"},
    check=_Cluster.check,
)
def parallel_latency(candidate: nas.Candidate) -> nas.Measurement:
    """A decoding step under tensor and pipeline parallelism, on ideal devices: nothing is timed."""
    cluster = _Cluster.read(candidate.options)
    hardware, warnings = candidate.serving.hardware, []
    if hardware:
        if reason := candidate.cost_model.objection(candidate.shape, cluster.tensor * cluster.pipeline):
            raise nas.Infeasible(reason)
        warnings.append(
            f"parallel_latency has the rates of its own options. For those of {hardware}, use latency."
        )
    rates = cluster.memory_bandwidth, cluster.device_flops, cluster.link_bandwidth, cluster.link_latency
    parts = nas.Roofline(*rates).step(candidate.shape, candidate.serving, cluster.tensor, cluster.pipeline)
    ms = {name: 1e3 * seconds for name, seconds in parts.items()}
    return nas.Measurement(sum(ms.values()), metrics=ms, warnings=warnings)
