"""The cost model's split of a decoding step, on ideal devices that reach their data sheet's rates."""

from dataclasses import dataclass, replace

from nas.arguments import checked
from nas.hardware.operations import all_reduce
from nas.hardware.parallel import Split
from nas.settings import Serving
from nas.shape import Layer, Shape
from nas.units import DTYPE_BYTES


@checked
@dataclass(frozen=True)
class Roofline:
    """A layer takes the longer of the times to read and to compute it. Rates are per second."""

    memory_bandwidth: float
    flops: float
    link_bandwidth: float
    link_latency: float

    @checked
    def step(self, shape: Shape, serving: Serving, tensor: int = 1, pipeline: int = 1) -> dict[str, float]:
        """The seconds that the mean device spends on `compute`, on `communication` and in the `bubble`."""
        split, size = Split(shape, serving.batch, tensor, pipeline), DTYPE_BYTES[serving.dtype]
        compute, communication = [], []
        for stage in split.stages:
            busy = waiting = 0.0
            for (layer, _), count in stage.shards.items():
                busy += count * self._layer(shape, layer, serving, split.rows)
                ring = all_reduce(split.rows * layer.width * size, tensor)
                waiting += count * 2 * self._transfer(ring.bytes, hops=2 * (tensor - 1))
            if stage.last:
                head = shape.d_model * split.vocab
                busy += self._bound(head * size, 2 * head * split.rows)
            else:
                waiting += self._transfer(split.rows * stage.sends * size, hops=1)
            compute.append(busy)
            communication.append(waiting)
        share = split.microbatches / pipeline
        seconds = {"compute": share * sum(compute), "communication": share * sum(communication)}
        step = split.drained([sum(parts) for parts in zip(compute, communication, strict=True)])
        return seconds | {"bubble": max(0.0, step - sum(seconds.values()))}

    def _layer(self, shape: Shape, layer: Layer, serving: Serving, rows: int) -> float:
        alone = replace(shape, vocab=1, d_model=layer.width, layers=(layer,))
        cache = alone.kv_bytes(serving.context, rows, serving.kv_dtype)
        size = alone.weight_bytes_read(rows, serving.dtype) + cache
        return self._bound(size, rows * alone.flops_per_token(serving.context))

    def _bound(self, size: float, flops: float) -> float:
        return max(size / self.memory_bandwidth, flops / self.flops)

    def _transfer(self, size: float, hops: int) -> float:
        return hops * self.link_latency + size / self.link_bandwidth
