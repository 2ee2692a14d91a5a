"""A cost model of one decoding step on several devices. docs/objectives.md states it in full."""

from dataclasses import replace
from math import ceil
from typing import Annotated

from pydantic import BeforeValidator

import nas
from nas.units import DTYPE_BYTES, parse_quantity

from ._options import Count, Number, Options, count_field, quantity_field


def _parse_rate(value: object) -> float:
    """Bytes per second, with or without `/s`."""
    text = str(value).strip().removesuffix("/s")
    if text.endswith("b"):
        raise nas.BadInput(f"{value!r} could mean bits; give bytes a second, like 50GB/s")
    return parse_quantity(text, "bytes")


_Rate = Annotated[float, BeforeValidator(_parse_rate)]
_Seconds = Annotated[float, BeforeValidator(lambda value: parse_quantity(value, "s"))]


class _Cluster(Options):
    tensor: Count = count_field(1, 1024)
    pipeline: Count = count_field(1, 1024)
    link_bandwidth: _Rate = quantity_field(2**20, 2**50, "bytes")
    link_latency: _Seconds = quantity_field(0, 0.1, "s")
    memory_bandwidth: _Rate = quantity_field(2**20, 2**50, "bytes")
    device_flops: Number = quantity_field(1e6, 1e17)

    def compute(self, size: float, flops: float) -> float:
        return max(size / self.memory_bandwidth, flops / self.device_flops)

    def send(self, size: float) -> float:
        return self.link_latency + size / self.link_bandwidth

    def all_reduce(self, size: float) -> float:
        """A ring: each device's part goes round once to be summed, and once to be shared."""
        return 2 * (self.tensor - 1) * self.send(size / self.tensor)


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
    """A decoding step under tensor and pipeline parallelism, from a cost model: nothing is timed."""
    shape, serving, cluster = candidate.shape, candidate.serving, _Cluster.read(candidate.options)
    stages = cluster.pipeline
    if shape.depth < stages:
        raise nas.Infeasible(f"{shape.depth} layers cannot fill {stages} pipeline stages")
    rows = ceil(serving.batch / stages)
    microbatches = ceil(serving.batch / rows)
    coordinate = rows * DTYPE_BYTES[serving.dtype]  # the bytes that one residual coordinate takes
    compute, comms = [0.0] * stages, [0.0] * stages
    for index, layer in enumerate(shape.layers):
        stage = index * stages // shape.depth
        compute[stage] += cluster.compute(*_layer_work(shape, layer, cluster.tensor, serving, rows))
        comms[stage] += 2 * cluster.all_reduce(layer.width * coordinate)  # after attention and feed-forward
        if index + 1 < shape.depth and (index + 1) * stages // shape.depth > stage:
            comms[stage] += cluster.send(_live_width(shape, index + 1) * coordinate)
    head = shape.d_model * ceil(shape.vocab / cluster.tensor)
    compute[-1] += cluster.compute(head * DTYPE_BYTES[serving.dtype], 2 * head * rows)

    times = [sum(parts) for parts in zip(compute, comms, strict=True)]
    step = sum(times) + (microbatches - 1) * max(times)
    # How the mean device spends the step.
    busy = {"compute": sum(compute), "communication": sum(comms)}
    seconds = {name: total * microbatches / stages for name, total in busy.items()}
    seconds["bubble"] = max(0.0, step - sum(times) * microbatches / stages)
    return nas.Measurement(1e3 * step, metrics={name: 1e3 * value for name, value in seconds.items()})


def _layer_work(
    shape: nas.Shape, layer: nas.Layer, tensor: int, serving: nas.Serving, rows: int
) -> tuple[float, float]:
    """The bytes read and the FLOPs of the device with the largest shard."""
    alone = replace(shape, vocab=1, d_model=layer.width, layers=(layer.sharded(tensor),))
    size = alone.weight_bytes_read(rows, serving.dtype) + alone.kv_bytes(
        serving.context, rows, serving.kv_dtype
    )
    return size, rows * alone.flops_per_token(serving.context)


def _live_width(shape: nas.Shape, cut: int) -> int:
    """How many coordinates the layers before `cut` hand to those from it on."""
    before, after = shape.widths[:cut], shape.widths[cut:]
    if shape.resize == "pad":
        return min(before[-1], after[0])
    return min(max(shape.d_model, *before), max(shape.d_model, *after))
