"""The cost model: a shape's time, memory and cost on a device that need not be here."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, Literal, Protocol

import numpy as np

from nas.arguments import checked
from nas.errors import BadInput, brief
from nas.hardware.constants import Fitted
from nas.hardware.devices import Hardware, known_hardware
from nas.hardware.figures import Figure, Prediction
from nas.hardware.operations import PARTS, Pass, Penalty, Precision, Work, matrix
from nas.hardware.parallel import Split, usual_stages
from nas.hashing import digest
from nas.settings import MAX_DEVICES, Serving
from nas.shape import MAX_SIZE, Explanation, Shape
from nas.shape.layer import check_size
from nas.units import DTYPE_BYTES, cache_value_bytes, format_quantity

TOKENS_PER_PARAMETER = 20
# The standard deviation of the log error of a time that was all of this part. The published models are all
# large, and nearly all dense, so they say little of these.
_PART_ERRORS = {"runtime": 0.3, "experts": 0.25, "communication": 0.3}
_QUANT_ERROR, _HYBRID_ERROR = 0.12, 0.3
_LATENT_ERROR = 0.4  # of the time for attention, as its kernels take the constants of ordinary ones
# A data sheet's FLOPs are those of 16-bit tensor cores. In float32, GPUs reach a half to a sixteenth of them.
_FLOAT32_SLOWDOWN, _FLOAT32_ERROR = 10, 0.5
# Away from what a calibration timed: for each e-fold of a number, and for a setting that differs.
_DISTANCE_ERRORS = {"params": 0.12, "context": 0.1, "batch": 0.2, "threads": 0.8}
_SETTING_ERRORS = {"quant": 0.25, "dtype": 0.25, "kv_dtype": 0.15}
# What the driver and the runtime keep for themselves: this share of the memory, up to so many bytes.
_RESERVED_SHARE, _MOST_RESERVED = 0.04, 1.5 * 2**30
# Training is assumed to be in 16 bits, at this context at most, in passes of so many tokens. Its kernels run
# for this share of the time; the rest goes to the optimiser, communication and restarts.
TRAINING_CONTEXT, _TRAINING_TOKENS, _TRAINING_BUSY, _TRAINING_ERROR = 4096, 16_384, 0.65, 0.3
# A device with fewer FLOPs only serves, and training is counted on this one.
_LEAST_TRAINING_FLOPS, _TRAINING_DEVICE = 100e12, "h100"


class Server(Protocol):
    """A `nas.Runtime`, which is defined in a higher layer."""

    serving: Serving

    @property
    def splits_layers(self) -> bool: ...
    def weight_bytes(self, shape: Shape) -> int: ...
    def cache_bytes(self, shape: Shape) -> int: ...
    def objection(self, shape: Shape) -> str | None: ...
    def explain(self, shape: Shape, uniform: Shape | None = None) -> Explanation: ...
    def bytes_per_weight(self, shape: Shape) -> tuple[float, float]: ...


class CostModel:
    """Predicts for one `hardware`, runtime and `serving` settings. `nas.load_cost_model` makes one."""

    def __init__(self, hardware: Hardware, runtime: Server, fitted: Fitted | None = None) -> None:
        self.hardware, self.runtime, self.serving = hardware, runtime, runtime.serving
        self._fitted = fitted or Fitted.shipped()
        self.basis = self._fitted.basis(hardware, self.serving.runtime)
        self._calibration = hardware.calibration if self.basis.level == "models" else None
        self._chunk = 8192 if hardware.is_gpu else 512

    @property
    def fingerprint(self) -> str:
        """Of all that its figures depend on, besides the serving settings."""
        return digest([asdict(replace(self.hardware, name="", title="")), self.basis, self._fitted.quants])

    @property
    def conditions(self) -> dict[str, Any]:
        """The serving settings, and what it is `calibrated` on: `models`, `kernels` or `data sheet`."""
        settings = {name: value for name, value in vars(self.serving).items() if value is not None}
        del settings["device"]
        return settings | {"calibrated": self.basis.level}

    @property
    def note(self) -> str:
        """What its predictions rest on, in a sentence."""
        name, runtime = self.hardware.name, self.serving.runtime
        evidence = {
            "models": f"{'your own' if self._calibration else 'published'} timings of whole models there",
            "kernels": "published timings of its kernels; no whole model was timed there",
            "data sheet": "its data sheet; nothing was timed there, so the intervals are wide",
        }
        return f"Times on {name} in {runtime} are predicted from {evidence[self.basis.level]}."

    @checked
    def latency(self, shape: Shape) -> Figure:
        """The time to decode one token for the whole batch, with the KV cache full."""
        return self._time(shape, "decode")

    @checked
    def prefill(self, shape: Shape) -> Figure:
        """The time to the first token, for a batch of prompts that fill the context."""
        return self._time(shape, "prefill")

    @checked
    def throughput(self, shape: Shape) -> Figure:
        """Tokens decoded a second over the whole batch."""
        return self._throughput(self.latency(shape))

    @checked
    def cost(self, shape: Shape) -> Figure:
        """Of a million decoded tokens, in the price's currency, on devices that do nothing else."""
        return self._cost(self.throughput(shape))

    @checked
    def memory(self, shape: Shape) -> Figure:
        """That of the fullest device, times the devices. Only `activations` and `reserved` are estimates."""
        parts = self._memory(shape, self.serving.devices)(self.serving.batch)
        total, guessed = sum(parts.values()), parts["activations"] + parts["reserved"]
        return Figure(total, total - 0.75 * guessed, total + guessed, "bytes", parts)

    @checked
    def objection(self, shape: Shape, devices: int | None = None) -> str | None:
        """Why the shape does not fit on the serving devices, or on so many, and what it needs; or None."""
        devices, name = check_size("devices", devices or self.serving.devices), self.hardware.name
        if self._fits(parts := self._memory(shape, devices)(self.serving.batch), devices):
            return None
        needed, size, room = self._devices_needed(shape), sum(parts.values()), devices * self.hardware.memory
        return (
            f"it does not fit on {devices} x {name}: it takes {format_quantity(size, 'bytes')} of "
            f"{format_quantity(room, 'bytes')}, and needs {needed or f'over {MAX_DEVICES:,}'} devices"
        )

    @checked
    def predict(self, shape: Shape, tokens: int | None = None) -> Prediction:
        """Every figure. `tokens` is the length of the real training run, by default 20 per parameter."""
        tokens = TOKENS_PER_PARAMETER * shape.params.total if tokens is None else tokens
        if not 0 < tokens <= 10**16:
            raise BadInput(f"tokens must be from 1 to 10,000T, not {brief(tokens)}")
        serving, devices = self.serving, self.serving.devices
        split, memory = self._split(shape, serving.batch, devices), self._memory(shape, devices)
        batches = range(1, MAX_SIZE + 1)
        largest = bisect_right(batches, False, key=lambda batch: not self._fits(memory(batch), devices))
        latency, trainer = self.latency(shape), training_device(self.hardware)
        throughput = self._throughput(latency)
        return Prediction(
            fits=largest >= serving.batch,
            devices_needed=self._devices_needed(shape),
            largest_batch=largest,
            latency=latency,
            prefill=self.prefill(shape),
            throughput=throughput,
            memory=self.memory(shape),
            cost=None if serving.price is None else self._cost(throughput),
            training=training_hours(shape, tokens, serving.context, trainer, self._fitted),
            conditions=self.conditions | {"tensor": split.tensor, "pipeline": len(split.stages)},
            training_conditions={"hardware": trainer.name, "tokens": tokens},
        )

    def forward(self, shape: Shape, phase: Literal["decode", "prefill"]) -> Pass:
        split = self._split(shape, self.serving.batch, self.serving.devices)
        chunk = self._chunk if phase == "prefill" else None
        return Pass(split, self.serving.context, self._precision(shape), chunk)

    def _throughput(self, latency: Figure) -> Figure:
        return latency.inverted(1000 * self.serving.batch, "tokens/s")

    def _cost(self, throughput: Figure) -> Figure:
        if self.serving.price is None:
            raise BadInput("a cost needs serving.price, that of one device for an hour")
        per_second = self.serving.price * self.serving.devices / 3600
        return throughput.inverted(1e6 * per_second, "per 1M tokens")

    def _time(self, shape: Shape, phase: Literal["decode", "prefill"]) -> Figure:
        forward = self.forward(shape, phase)
        split, basis = forward.split, self.basis
        by_stage = Work(list(map(forward.operations, split.stages)), self.hardware).seconds(basis.constants)
        stages = by_stage.sum(axis=1).tolist()
        ms = 1000 * (split.steady(stages) if phase == "decode" else split.drained(stages))
        shares = dict(zip(PARTS, (by_stage.sum(axis=0) / sum(stages)).tolist(), strict=True))
        errors = [basis.decode_error if phase == "decode" else basis.prefill_error]
        unseen = _PART_ERRORS.keys() - ({"runtime"} if self._calibration else set())
        errors += [_PART_ERRORS[part] * shares[part] for part in sorted(unseen)]
        errors += [_HYBRID_ERROR] if shape.hybrid else []
        errors += [_LATENT_ERROR * shares["cache"]] if shape.layers[0].kv_rank else []
        parts = {part: ms * share for part, share in shares.items() if share}
        return Figure.around(ms, math.hypot(*errors, *self._setting_errors(shape)), "ms", **parts)

    def _setting_errors(self, shape: Shape) -> list[float]:
        serving, size, calibration = self.serving, shape.params.total, self._calibration
        if calibration is None and self.hardware.is_gpu:
            return [_QUANT_ERROR * bool(serving.quant), _FLOAT32_ERROR * (serving.dtype == "float32")]
        if calibration is None:
            threads = serving.threads if self.hardware.platform == "cpu" else 1
            return [_DISTANCE_ERRORS["threads"] * math.log(threads)]
        ours: dict[str, Any] = vars(serving) | {"params": size}
        timed = {**ours, "quant": None, **calibration.settings, "params": np.clip(size, *calibration.params)}
        errors = [error * math.log(ours[name] / timed[name]) for name, error in _DISTANCE_ERRORS.items()]
        return errors + [error for name, error in _SETTING_ERRORS.items() if ours[name] != timed[name]]

    def _precision(self, shape: Shape) -> Precision:
        serving, (weight, unembedding) = self.serving, self.runtime.bytes_per_weight(shape)
        precision = Precision(
            weight, unembedding, cache_value_bytes(serving.kv_dtype), DTYPE_BYTES[serving.dtype]
        )
        if self._calibration or not self.hardware.is_gpu:
            return precision
        if weight > 1.5:
            penalty = Penalty(compute=_FLOAT32_SLOWDOWN if serving.dtype == "float32" else 1)
            return replace(precision, matrix=penalty, experts=penalty)
        # Without fp8 arithmetic, fp8 weights are widened on the way, as int8 ones are.
        kind = "int4" if weight < 0.8 else "fp8" if serving.quant == "fp8" and self.hardware.fp8 else "int8"
        dense, routed = self._fitted.quants[kind]
        return replace(precision, matrix=dense, experts=routed)

    def _split(self, shape: Shape, batch: int, devices: int) -> Split:
        stages = self.serving.pipeline if devices == self.serving.devices else None
        stages = stages or (devices if self.runtime.splits_layers else usual_stages(shape, devices))
        return Split(shape, batch, devices // stages, min(stages, shape.depth))  # other devices stay idle

    def _memory(self, shape: Shape, devices: int) -> Callable[[int], dict[str, float]]:
        """Its parts, as a function of the batch."""
        serving, split = self.serving, self._split(shape, 1, devices)
        layers = [sum(stage.shards.values()) for stage in split.stages]
        shards = [(layer, count) for stage in split.stages for (layer, _), count in stage.shards.items()]
        uneven = max(layers) / shape.depth * devices / split.tensor
        # KV heads are repeated if there are fewer of them than devices, and so is a latent.
        cached = split.tensor * sum(count * layer.attention.cache_values_per_token for layer, count in shards)
        widest = max(4 * layer.width + 3 * layer.active_d_ff for layer, _ in shards)
        weights = uneven * self.runtime.weight_bytes(shape)
        cache = self.runtime.cache_bytes(shape) / serving.batch * cached / max(shape.kv_values_per_token, 1)
        cache = uneven * (cache + shape.state_bytes(1, serving.dtype))
        reserved = min(_RESERVED_SHARE * self.hardware.memory, _MOST_RESERVED)

        def at(batch: int) -> dict[str, float]:
            values = min(batch * serving.context, self._chunk) * widest * DTYPE_BYTES[serving.dtype]
            activations = devices * (values + 8 * batch * shape.vocab)  # with the logits and their softmax
            return {
                "weights": weights,
                "cache": batch * cache,
                "activations": activations,
                "reserved": devices * reserved,
            }

        return at

    def _fits(self, parts: dict[str, float], devices: int) -> bool:
        return sum(parts.values()) <= devices * self.hardware.memory

    def _devices_needed(self, shape: Shape) -> int | None:
        batch = self.serving.batch
        counts = {*range(1, 32), *range(32, MAX_DEVICES + 1, 8), self.serving.devices}
        least = (self.runtime.weight_bytes(shape) + self.runtime.cache_bytes(shape)) / self.hardware.memory
        enough = (count for count in sorted(counts) if count >= least)
        return next((count for count in enough if self._fits(self._memory(shape, count)(batch), count)), None)


def training_device(hardware: Hardware | None) -> Hardware:
    """That device, if models are trained on such a one, or else a usual one."""
    if hardware is not None and hardware.flops >= _LEAST_TRAINING_FLOPS and not hardware.calibration:
        return hardware
    return known_hardware()[_TRAINING_DEVICE]


def training_hours(
    shape: Shape, tokens: int, context: int, device: Hardware, fitted: Fitted | None = None
) -> Figure:
    rows = _TRAINING_TOKENS // (context := min(context, TRAINING_CONTEXT))
    step = pass_seconds(shape, rows, context, device, fitted) / _TRAINING_BUSY
    return Figure.around(step * tokens / (rows * context) / 3600, _TRAINING_ERROR, "GPU-hours")


def pass_seconds(
    shape: Shape, rows: int, context: int, device: Hardware, fitted: Fitted | None = None
) -> float:
    """The kernels' time for a forward and a backward pass over so many sequences, in 16 bits."""
    split, tokens = Split(shape, rows, tensor=1, pipeline=1), rows * context
    operations = Pass(split, context, Precision(), tokens).operations(split.stages[0])
    operations = [(count, operation) for count, operation in operations if operation.part != "runtime"]
    operations.append((1, matrix("unembedding", tokens, shape.d_model, shape.vocab, 2, 2)))
    constants = (fitted or Fitted.shipped()).device_constants(device)
    return 3 * float(Work([operations], device).seconds(constants).sum())  # backward costs two forward ones
