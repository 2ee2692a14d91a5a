"""How long a proxy run or a timing is expected to take, before any has been made."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from nas.settings import Proxy
from nas.shape import Layer, Shape


class _Device(NamedTuple):
    """Nominal speeds of one worker.

    Attributes:
        flops: Per second, in training.
        layer_step, layer_token: A layer's seconds per step and per token, besides its FLOPs.
        bandwidth: Bytes per second that a decoding step reads.
        building: Bytes per second at which a model is built.
    """

    flops: float
    layer_step: float
    layer_token: float
    bandwidth: float
    building: float


# One core of a server, as measured; and a data-centre GPU, from its data sheet and a count of launches.
_DEVICES = {
    "cpu": _Device(flops=35e9, layer_step=2.5e-3, layer_token=4e-6, bandwidth=5e9, building=4e8),
    "cuda": _Device(flops=1e14, layer_step=1e-3, layer_token=1e-8, bandwidth=1e12, building=5e9),
}
# What is trained for a moment to learn this machine's speed: a shape, and the tokens in a batch.
_PROBES = {
    "cpu": (Shape(vocab=256, d_model=48, layers=(Layer(48, 128, 3),) * 4), 512),
    "cuda": (Shape(vocab=256, d_model=512, layers=(Layer(512, 1408, 8),) * 8), 16_384),
}
# Muon's five Newton-Schulz iterations, per parameter and unit of width.
_MUON_FLOPS = 25
# A run starts with a quarter of its batch, which adds at most this many steps.
_RAMP_STEPS = 384
_LEAST_VALIDATED = 2**15
# At this context, the softmax doubles what a token costs a layer besides its FLOPs.
_DOUBLING_CONTEXT = 512
# Building a proxy and saving its checkpoint.
_RUN_SECONDS = 0.2
# A timing takes about this many steps of the model and the reference together, and at least this long.
_TIMING_STEPS, _TIMING_SECONDS = 30, 1.0


@dataclass(frozen=True)
class Speed:
    """The built-in trainer with these settings, on a worker that takes `slowdown` times the nominal time."""

    settings: Proxy
    slowdown: float = 1.0

    def seconds(self, proxy: Shape, tokens: int) -> float:
        """Of one run, with its validation."""
        steps = tokens / self.settings.batch_tokens
        steps += min(_RAMP_STEPS, 3 * steps)
        # Validation reads an eighth as many tokens, and has no backward pass.
        validation = max(tokens / 8, _LEAST_VALIDATED) / 3
        return _RUN_SECONDS + self.slowdown * self.nominal_seconds(proxy, steps, tokens + validation)

    def nominal_seconds(self, proxy: Shape, steps: float, tokens: float) -> float:
        device = _DEVICES[self.settings.device]
        flops = 3 * proxy.flops_per_token(self.settings.context) * tokens
        if self.settings.recipe == "muon":
            flops += _MUON_FLOPS * proxy.params.non_embedding * proxy.mean_width * steps
        # Routing among experts about doubles a layer's operations.
        layers = sum(2 if layer.experts > 1 else 1 for layer in proxy.layers)
        per_token = device.layer_token * (1 + self.settings.context / _DOUBLING_CONTEXT)
        cores = self.settings.threads if self.settings.device == "cpu" else 1
        return flops / device.flops / cores + layers * (device.layer_step * steps + per_token * tokens)


@lru_cache
def measured_slowdown(device: str, threads: int) -> float:
    """This machine's time over the nominal one, in steps of about 20% so that plans seldom differ."""
    from nas.training import new_model, training_throughput

    shape, batch_tokens = _PROBES[device]
    settings = Proxy(batch_tokens=batch_tokens, device=device, threads=threads)
    seconds = batch_tokens / training_throughput(new_model(shape, settings, 0), settings)
    nominal = Speed(settings).nominal_seconds(shape, 1, batch_tokens)
    return 2 ** (round(4 * math.log2(seconds / nominal)) / 4)


def timing_seconds(size: int, device: str) -> float:
    """Of building a model of `size` bytes with its cache, and timing its decoding against the reference."""
    speeds = _DEVICES[device]
    return _TIMING_SECONDS + size / speeds.building + _TIMING_STEPS * size / speeds.bandwidth
