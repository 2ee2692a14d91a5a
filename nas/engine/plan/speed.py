"""How long a proxy run or a timing is expected to take, before any has been made."""

import math
import timeit
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from nas.errors import Infeasible, NotHere, headline
from nas.hardware.cost_model import pass_seconds
from nas.hardware.devices import TYPICAL, Hardware, known_hardware
from nas.settings import Mode, Proxy
from nas.shape import Layer, Shape
from nas.training import costs
from nas.training.batches import batch_rows, phases, steps_in
from nas.units import power_below

# One core of a server, as measured: FLOPs per second, and a layer's other seconds per step and per token.
_CPU_FLOPS, _CPU_LAYER_STEP, _CPU_LAYER_TOKEN = 35e9, 2.5e-3, 4e-6
_CPU_MUON_FLOPS = 25  # per parameter and unit of width
# At this context, the softmax doubles what a token costs a layer besides its FLOPs.
_DOUBLING_CONTEXT = 512
# A run starts with a quarter of its batch, which adds at most this many steps.
_RAMP_STEPS = 384
_LEAST_VALIDATED = 2**15
# Building a proxy and saving its checkpoint; on a GPU also capturing its graphs, and per parameter.
_RUN_SECONDS, _GPU_RUN_SECONDS, _GPU_PARAM_SECONDS = 0.2, 2.0, 3e-8

# On a GPU, counted: the kernels of a layer's pass in eager mode, and of Muon's step for each size of matrix.
LAYER_KERNELS, MUON_KERNELS = 64, 40
# Assumed: the seconds of the smallest kernel, and those that Python takes to launch one.
_KERNEL_SECONDS, _LAUNCH_SECONDS = 2e-6, 1e-5
# The shares of the data sheet's rates that the optimisers reach, and the bytes that they move per parameter.
_FLOPS_SHARE, _BANDWIDTH_SHARE, _MUON_BYTES, _UPDATE_BYTES = 0.5, 0.75, 120, 48
# These have no bfloat16, and so train in float32, without their tensor cores.
_FLOAT32_GPUS, _FLOAT32_SLOWDOWN = {"t4"}, 6
# Workers are added to a GPU while together they ask for at most this much of its time.
_OVERFILL = 1.6
# Ray reuses a worker only for the same resources. Going from a share of a GPU to all and back starts two.
_RESTART_SECONDS = 20
# What a process takes of a GPU's memory besides its tensors.
_CONTEXT_BYTES = 2**30

# What is trained for a moment to learn a GPU's speed, and the tokens in its batch.
_GPU_PROBE, _GPU_PROBE_TOKENS = Shape(vocab=256, d_model=512, layers=(Layer(512, 1408, 8),) * 8), 16_384
# What `_cpu_probe_seconds` gives on a core that trains at the nominal speed; scaled from an AMD EPYC's.
_NOMINAL_PROBE_SECONDS = 1.5e-4
# By device: the bytes per second that a decoding step reads, and at which a model is built.
_SERVING_RATES = {"cpu": (5e9, 4e8), "cuda": (1e12, 5e9)}
# A timing takes about this many steps of the model and the reference together, and at least this long.
_TIMING_STEPS, _TIMING_SECONDS = 30, 1.0


@dataclass(frozen=True)
class Gpu:
    """A worker's GPU.

    Attributes:
        share: The part of it that the spec gives a worker.
        most_workers: How many small proxies the plan may put on it at once, if the spec gives no share.
        taken_whole: Other measurements of the search take all of it, so shared workers must start anew.
    """

    hardware: Hardware
    memory: int
    share: float = 1.0
    most_workers: int = 1
    taken_whole: bool = False

    @classmethod
    def typical(cls) -> "Gpu":
        hardware = known_hardware()[TYPICAL["cuda"]]
        return cls(hardware, int(hardware.memory))

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Gpu":
        fields: dict[str, Any] = data | {"hardware": Hardware(**data["hardware"])}
        return cls(**fields)


class _Time(NamedTuple):
    """Seconds for which the device is busy, and those that pass."""

    busy: float
    total: float


@dataclass(frozen=True)
class Speed:
    """The built-in trainer with these settings, on a worker that takes `slowdown` times the nominal time."""

    settings: Proxy
    slowdown: float = 1.0
    gpu: Gpu | None = None

    @property
    def _gpu(self) -> Gpu:
        return self.gpu or Gpu.typical()

    def seconds(self, proxy: Shape, tokens: int) -> float:
        """The compute of one run, with its validation. Runs that the plan puts on one GPU share its time."""
        if self.settings.device == "cpu":
            steps = tokens / self.settings.batch_tokens
            steps += min(_RAMP_STEPS, 3 * steps)
            return _RUN_SECONDS + self.slowdown * self._cpu_seconds(
                proxy, steps, tokens + _validation(tokens)
            )
        run = self._gpu_run(proxy, tokens)
        return max(run.total / self._workers(proxy, tokens, run), run.busy / min(self._gpu.share, 1))

    def workers_per_gpu(self, proxy: Shape, tokens: int) -> int:
        """Processes take turns on a GPU, so sharing fills only the time in which a run leaves it idle."""
        return (
            1 if self.settings.device == "cpu" else self._workers(proxy, tokens, self._gpu_run(proxy, tokens))
        )

    def _workers(self, proxy: Shape, tokens: int, run: _Time) -> int:
        if self._gpu.taken_whole and run.total - run.busy < _RESTART_SECONDS:
            return 1
        rows = self._micro_rows(proxy, self.mode(proxy, tokens))
        needed = _CONTEXT_BYTES + costs.training_bytes(proxy, self.settings, rows) / costs.PLANNED_MEMORY
        most = min(self._gpu.most_workers, _OVERFILL * run.total / run.busy, self._gpu.memory / needed)
        return power_below(most)

    def mode(self, proxy: Shape, tokens: float) -> Mode:
        return costs.step_mode(proxy, self.settings, tokens)

    def step_seconds(self, proxy: Shape) -> float:
        """The nominal time of an eager step at the full batch."""
        if self.settings.device == "cpu":
            return self._cpu_seconds(proxy, 1, self.settings.batch_tokens)
        return self._gpu_step(proxy, batch_rows(self.settings), "eager").total

    def muon_share(self, proxy: Shape, tokens: int) -> float:
        """Of a GPU's time for a step at the full batch."""
        step = self._gpu_step(proxy, batch_rows(self.settings), self.mode(proxy, tokens))
        return self._muon_seconds(proxy) / step.busy

    def _cpu_seconds(self, proxy: Shape, steps: float, tokens: float) -> float:
        flops = 3 * proxy.flops_per_token(self.settings.context) * tokens
        if self.settings.recipe == "muon":
            flops += _CPU_MUON_FLOPS * proxy.params.non_embedding * proxy.mean_width * steps
        per_token = _CPU_LAYER_TOKEN * (1 + self.settings.context / _DOUBLING_CONTEXT)
        others = _layers(proxy) * (_CPU_LAYER_STEP * steps + per_token * tokens)
        return flops / _CPU_FLOPS / self.settings.threads + others

    def _micro_rows(self, proxy: Shape, mode: Mode) -> int:
        return costs.micro_batch_rows(proxy, self.settings, mode, self._gpu.memory * min(self._gpu.share, 1))

    def _gpu_run(self, proxy: Shape, tokens: int) -> _Time:
        settings, mode = self.settings, self.mode(proxy, tokens)
        steps = steps_in(settings, tokens)
        times = [(float(count), self._gpu_step(proxy, rows, mode)) for count, rows in phases(settings, steps)]
        times.append((_validation(tokens) / settings.batch_tokens, times[-1][1]))
        busy, total = (self.slowdown * sum(count * step[at] for count, step in times) for at in (0, 1))
        compiling = costs.COMPILING_SECONDS * costs.compilations(proxy) if mode == "compiled" else 0
        return _Time(busy, total + _GPU_RUN_SECONDS + _GPU_PARAM_SECONDS * proxy.params.total + compiling)

    def _gpu_step(self, proxy: Shape, rows: int, mode: Mode) -> _Time:
        hardware, context = self._gpu.hardware, self.settings.context
        micro_rows = min(rows, self._micro_rows(proxy, mode))
        passes, bandwidth = math.ceil(rows / micro_rows), _BANDWIDTH_SHARE * hardware.memory_bandwidth
        # Compiling fuses about two kernels in three.
        kernels = passes * _layers(proxy) * LAYER_KERNELS / (3 if mode == "compiled" else 1)
        busy = passes * _pass_seconds(proxy, micro_rows, context, hardware) + kernels * _KERNEL_SECONDS
        moved = 0 if mode == "compiled" else rows * context * costs.unfused_bytes(proxy)
        busy += (moved + _UPDATE_BYTES * proxy.params.total) / bandwidth + self._muon_seconds(proxy)
        return _Time(busy, max(busy, kernels * _LAUNCH_SECONDS) if mode == "eager" else busy)

    def _muon_seconds(self, proxy: Shape) -> float:
        if self.settings.recipe != "muon":
            return 0.0
        hardware, (flops, sizes) = self._gpu.hardware, costs.muon_work(proxy)
        arithmetic = _precision_slowdown(hardware) * flops / (_FLOPS_SHARE * hardware.flops)
        moving = _MUON_BYTES * proxy.params.non_embedding / (_BANDWIDTH_SHARE * hardware.memory_bandwidth)
        return arithmetic + moving + sizes * MUON_KERNELS * _KERNEL_SECONDS


def _layers(proxy: Shape) -> int:
    """Routing among experts about doubles a layer's operations."""
    return sum(2 if layer.experts > 1 else 1 for layer in proxy.layers)


def _validation(tokens: int) -> float:
    """In tokens of training. It reads an eighth as many, and has no backward pass."""
    return max(tokens / 8, _LEAST_VALIDATED) / 3


def _precision_slowdown(hardware: Hardware) -> float:
    return _FLOAT32_SLOWDOWN if {hardware.name, hardware.like} & _FLOAT32_GPUS else 1


@lru_cache(maxsize=4096)
def _pass_seconds(proxy: Shape, rows: int, context: int, hardware: Hardware) -> float:
    return _precision_slowdown(hardware) * pass_seconds(proxy, rows, context, hardware)


@lru_cache
def measured_slowdown(device: str) -> float:
    """This machine's time over the nominal one, in steps of about 20% so that plans seldom differ."""
    slowdown = _cpu_probe_seconds() / _NOMINAL_PROBE_SECONDS if device == "cpu" else _gpu_slowdown(device)
    return 2 ** (round(4 * math.log2(slowdown)) / 4)


def _cpu_probe_seconds() -> float:
    """Of a small feed-forward block on one core. It is in NumPy, as PyTorch takes seconds to load."""
    x, weights = np.full((4, 32, 48), 0.1, np.float32), np.full((48, 128), 0.1, np.float32)

    def block() -> None:
        hidden = x @ weights
        y = hidden / (1 + np.exp(-hidden)) @ weights.T
        y /= np.sqrt((y * y).mean(-1, keepdims=True))

    return min(timeit.repeat(block, repeat=20, number=25)) / 25


def _gpu_slowdown(device: str) -> float:
    from nas.model import cuda
    from nas.training import new_model, training_throughput

    settings = Proxy(batch_tokens=_GPU_PROBE_TOKENS, device=device, threads=1, mode="eager")
    try:
        seconds = _GPU_PROBE_TOKENS / training_throughput(new_model(_GPU_PROBE, settings, 0), settings)
    except (RuntimeError, Infeasible) as error:
        raise NotHere(
            f"a first training step failed on {device}: {headline(error)}; run `nas doctor`"
        ) from None
    cuda.release_memory()
    return seconds / Speed(settings).step_seconds(_GPU_PROBE)


def timing_seconds(size: int, device: str) -> float:
    """Of building a model of `size` bytes with its cache, and timing its decoding against the reference."""
    bandwidth, building = _SERVING_RATES[device]
    return _TIMING_SECONDS + size / building + _TIMING_STEPS * size / bandwidth
