"""A roofline of one decoding step on several devices.

The batch is cut into m micro-batches, at most one for each of the p stages. Layers are dealt evenly to the
stages, and the last has the unembedding too. With t devices in a stage, for one micro-batch:

    send(bytes) = link_latency + bytes / link_bandwidth
    compute     = max(weight and KV bytes / memory_bandwidth, FLOPs / device_flops), on the busiest device
    all_reduce  = 2 (t - 1) send(rows x width x dtype size / t)
    stage       = the sum over its layers of (compute + 2 all_reduce) + send(the live residual stream)
    step        = the sum of the stages + (m - 1) x the slowest stage

Heads are dealt whole, and KV heads are repeated when there are fewer than t. A layer of a shape whose widths
vary is charged for its dead weights. Left out are kernel launches, any overlap of compute with communication
or with the next step, all-reduces in a switch, and the gathering of logits.
"""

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
