"""A model split over devices by tensor and pipeline parallelism."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from math import ceil
from typing import NamedTuple

from nas.errors import Infeasible
from nas.shape import Layer, Shape
from nas.shape.parts.base import Site

# Tensor parallelism stays within one machine.
_NODE_DEVICES = 8

_sharded = lru_cache(maxsize=1024)(Layer.sharded)


class Stage(NamedTuple):
    """A pipeline stage: how often it has each shard of a layer, and how many coordinates it sends on."""

    shards: dict[tuple[Layer, Site], int]
    sends: int
    last: bool


class Split:
    """Layers are dealt evenly to the `stages`, and each is sharded over `tensor` devices.

    The batch goes through in `microbatches` of `rows` sequences.
    """

    def __init__(self, shape: Shape, batch: int, tensor: int, pipeline: int) -> None:
        if shape.depth < pipeline:
            raise Infeasible(f"{shape.depth} layers cannot fill {pipeline} pipeline stages")
        self.shape, self.tensor = shape, tensor
        self.rows = ceil(batch / pipeline)
        self.microbatches = ceil(batch / self.rows)
        cuts = [ceil(stage * shape.depth / pipeline) for stage in range(pipeline + 1)]
        self.stages = [self._stage(cuts[stage], cuts[stage + 1]) for stage in range(pipeline)]

    @property
    def vocab(self) -> int:
        """The rows of the unembedding on one device."""
        return ceil(self.shape.vocab / self.tensor)

    def drained(self, seconds: Sequence[float]) -> float:
        """From the stages' times for a microbatch, that of a pass which starts with an empty pipeline."""
        return sum(seconds) + (self.microbatches - 1) * max(seconds)

    def steady(self, seconds: Sequence[float]) -> float:
        """That of one pass among many, if each microbatch starts again as soon as it is through."""
        return max(sum(seconds), self.microbatches * max(seconds))

    def _stage(self, first: int, end: int) -> Stage:
        shape, shards = self.shape, Counter[tuple[Layer, Site]]()
        for (layer, site), run in groupby(zip(shape.layers[first:end], shape.sites[first:end], strict=True)):
            shards[_sharded(layer, self.tensor), site] += len(list(run))
        last = end == shape.depth
        return Stage(shards, 0 if last else _live_width(shape, end), last)


def usual_stages(shape: Shape, devices: int) -> int:
    """The fewest stages at which tensor parallelism divides the heads, and stays within a machine."""

    def divides(size: int) -> bool:
        """KV heads may be repeated instead."""
        even = (
            not (layer.heads % size or (layer.kv_heads % size and size % layer.kv_heads))
            for layer, _ in groupby(shape.layers)
            if layer.mixer != "none"
        )
        return devices % size == 0 and all(even)

    return devices // next(filter(divides, range(min(devices, _NODE_DEVICES), 1, -1)), 1)


def _live_width(shape: Shape, cut: int) -> int:
    """How many coordinates the layers before `cut` hand to those from it on."""
    widths = shape.widths
    before, after = widths[:cut], widths[cut:]
    if shape.resize == "pad":
        return min(before[-1], after[0])
    return min(max(shape.d_model, *before), max(shape.d_model, *after))
