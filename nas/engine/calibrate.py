"""`nas calibrate`: timing a dozen shapes on this device, and fitting the cost model to them."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median, stdev
from typing import Any, NamedTuple

import numpy as np

from nas.engine.events import Notify, Progress
from nas.engine.measure.request import preload_torch
from nas.engine.measure.stand_in import served_bytes
from nas.engine.plan.serving import require_installed
from nas.errors import BadInput, NasError
from nas.hardware import machine
from nas.hardware.constants import CPU
from nas.hardware.cost_model import CostModel
from nas.hardware.devices import TYPICAL, Calibration, Hardware, known_hardware
from nas.hardware.fitting import fit_factors, scaled
from nas.hardware.operations import Array, Work
from nas.output import OutputKind
from nas.plugins import Runtime
from nas.plugins.pickling import describe_failure
from nas.settings import conditions_of
from nas.shape import Layer, Shape
from nas.shape.summary import summary
from nas.spec.files import to_toml
from nas.timer import Phase, Timing
from nas.units import format_quantity

HARDWARE_FILE = OutputKind(
    "a file of `nas calibrate`", rb'(?s)like = .*\n\[calibration\]|\{\s*"like":.*"calibration"'
)


class _Design(NamedTuple):
    """A shape to time. `size` and `vocab` are factors on those of the shape that it is built around."""

    depth: int
    ff_ratio: float
    kv_ratio: int
    size: float = 1.0
    vocab: float = 1.0


_ONE_KV_HEAD = 1024
# Weights, unembedding, layers, heads and cache each vary apart from the others. The first is the reference.
_DESIGNS = (
    _Design(30, 2.7, 3),
    _Design(4, 4, 4),
    _Design(6, 2, 1),
    _Design(8, 6, _ONE_KV_HEAD, size=1.3),
    _Design(12, 3, 2, size=0.5),
    _Design(14, 2.5, 1),
    _Design(16, 3, 6, size=1.3, vocab=0.25),
    _Design(20, 2, _ONE_KV_HEAD),
    _Design(24, 5, 2, vocab=2),
    _Design(34, 3, _ONE_KV_HEAD, size=0.7),
    _Design(42, 3, 4),
    _Design(48, 4, 1, size=0.7),
    _Design(60, 3, 3),
)
# A prefill is slow. So short prompts show the matrices' speed, and long ones in narrow shapes attention's.
# All are deep, since a runtime may skip most of the last layer for all but the last token.
_PREFILLS = {
    128: (_Design(30, 2.7, 3), _Design(24, 5, 2)),
    1024: (_Design(20, 2, 1, size=0.04), _Design(20, 1, _ONE_KV_HEAD, size=0.06)),
}
# The log spread of the factor on each constant that is fitted.
_SPREADS = {"bandwidth": 2.0, "flops": 2.0, "attention_bandwidth": 0.7, "attention_flops": 1.0, "score": 1.0}
_SPREADS |= {"stride": 1.0, "prompt_flops": 1.0, "launch": 0.5, "layer": 1.5, "step": 1.5, "host": 1.0}
_LEAST_ERROR = 0.03
# A timing is disturbed if its reference took over this many times its least time.
_DISTURBED = 1.08


class Timed(NamedTuple):
    runtime: Runtime
    shape: Shape
    phase: Phase
    ms: float


def calibrate(runtime: Runtime, around: Shape, to: Path, notify: Notify) -> dict[str, Any]:
    """Write the hardware file, and return what it holds, with each shape's time and error."""
    if to.suffix.lower() not in (".toml", ".json"):
        raise BadInput(f"{to}: a hardware file's name must end in .toml or .json")
    HARDWARE_FILE.check(to)
    require_installed(runtime, Path())
    serving, shapes = runtime.serving, [_shape(design, around, runtime) for design in _DESIGNS]
    device = _device(runtime, shapes)
    if runtime.uses_pytorch:
        preload_torch()
        import torch

        torch.set_num_threads(serving.threads)
    decoded, references = _time(runtime, shapes, "decode", notify)
    prefilled, drift = [], stdev(map(math.log, references))
    for length, designs in _PREFILLS.items():
        short = type(runtime)(replace(serving, batch=1, context=min(serving.context, length)))
        pair = [_shape(design, around, runtime) for design in designs]
        prefilled += _time(short, pair, "prefill", notify)[0]

    typical = known_hardware()[TYPICAL[serving.device]]
    constants, errors = fit([*decoded, *prefilled], typical)
    sizes = [shape.params.total for shape in shapes]
    error = max(_LEAST_ERROR, math.sqrt(np.mean(np.square(errors[: len(decoded)]))))
    version, params = str(runtime.version()), (min(sizes), max(sizes))
    calibration = Calibration(device.name, version, conditions_of(serving), params, error, drift, constants)
    table = _file_table(typical, device.memory, calibration)
    HARDWARE_FILE.write(
        to, to_toml(table) if to.suffix.lower() == ".toml" else json.dumps(table, indent=2) + "\n"
    )
    rows = [
        {"shape": summary(timed.shape), "phase": timed.phase, "ms": timed.ms, "error": math.expm1(error)}
        for timed, error in zip([*decoded, *prefilled], errors.tolist(), strict=True)
    ]
    return table | {"timings": rows, "warnings": list(runtime.warnings)}


def fit(timings: Sequence[Timed], typical: Hardware) -> tuple[dict[str, float], Array]:
    """The constants on the `typical` device's data sheet, and each timing's log error if it is left out."""
    # Processors differ too much for one's constants to be a start for another's.
    start = CostModel(typical, timings[0].runtime).basis.constants if typical.is_gpu else CPU
    blank = Calibration("", "", conditions_of(timings[0].runtime.serving), (1, 1), 0, 0, start)
    models = [CostModel(replace(typical, calibration=blank), timed.runtime) for timed in timings]
    passes = [model.forward(timed.shape, timed.phase) for model, timed in zip(models, timings, strict=True)]
    work = Work([forward.operations(forward.split.stages[0]) for forward in passes], typical)
    measured, every = np.array([timed.ms for timed in timings]) / 1000, np.arange(len(timings))

    def errors(factors: Mapping[str, float]) -> Array:
        return np.asarray(np.log(work.seconds(scaled(start, factors)).sum(axis=1) / measured))

    def without(index: int) -> dict[str, float]:
        return fit_factors(lambda factors: errors(factors)[every != index], _SPREADS)

    left_out = np.array([errors(without(index))[index] for index in range(len(timings))])
    return scaled(start, fit_factors(errors, _SPREADS)), left_out


def _shape(design: _Design, around: Shape, runtime: Runtime) -> Shape:
    head_dim, multiple = around.layers[0].head_dim, next(iter(runtime.multiples), 8)
    ideal = math.sqrt(design.size * around.params.non_embedding / design.depth / (3 + 3 * design.ff_ratio))
    if (step := math.lcm(head_dim * design.kv_ratio, multiple)) > ideal:  # the KV ratio gives way
        step = math.lcm(head_dim, multiple)
    width = step * max(1, round(ideal / step))
    heads, d_ff = width // head_dim, multiple * max(1, round(design.ff_ratio * width / multiple))
    ratios = (ratio for ratio in range(1, heads + 1) if heads % ratio == 0)
    kv_ratio = min(ratios, key=lambda ratio: abs(math.log(ratio / design.kv_ratio)))
    layers = (Layer(width, d_ff, heads, heads // kv_ratio),) * design.depth
    return Shape(vocab=math.ceil(design.vocab * around.vocab), d_model=width, tied=around.tied, layers=layers)


def _device(runtime: Runtime, shapes: Sequence[Shape]) -> machine.Device:
    """The device that is timed. Raises BadInput if the shapes cannot run on it."""
    serving = runtime.serving
    if serving.gpu_layers is not None:
        raise BadInput("gpu_layers: a hardware file is of one device, so time the CPU or the GPU alone")
    if (device := machine.this_node().devices.get(serving.device)) is None:
        raise BadInput(f'device: {machine.no_gpu()}; choose "cpu"')
    if reason := next(filter(None, map(runtime.objection, shapes)), None):
        raise BadInput(f"{serving.runtime} cannot run the shapes to time: {reason}")
    sizes = [served_bytes(shape, runtime) for shape in shapes]
    if (needed := 1.5 * (sizes[0] + max(sizes))) > device.memory:
        raise BadInput(
            f"the timings need {format_quantity(needed, 'bytes')}, and this device has "
            f"{format_quantity(device.memory, 'bytes')}; choose a smaller baseline, context or batch"
        )
    return device


def _time(
    runtime: Runtime, shapes: Sequence[Shape], phase: Phase, notify: Notify
) -> tuple[list[Timed], list[float]]:
    """Each shape's time, in turns with the first. Also all of that one's own times.

    Other load slows a device, and some shapes more than others. So the timings at which the reference was
    slowest are taken again, and of each shape the least disturbed one counts.
    """
    first, *others = shapes
    references: list[float] = []
    kept: dict[int, Timing] = {}
    try:
        reference = runtime.prepare(first)
        for turn in range(2 * len(others)):
            index = turn if turn < len(others) else max(kept, key=lambda at: kept[at].reference)
            if index in kept and kept[index].reference <= _DISTURBED * min(references):
                break
            timing = runtime.time(runtime.prepare(others[index]), reference, phase)
            references.append(timing.reference)
            kept[index] = min(timing, kept.get(index, timing), key=lambda timing: timing.reference)
            again = " again" if turn >= len(others) else ""
            line = f"{summary(others[index])}: {phase}{again} in {timing.ms:.3g} ms"
            notify(Progress(f"Timing {phase}", len(kept), len(others), line=line))
    except NasError:
        raise
    except Exception as error:
        raise NasError(f"{runtime.serving.runtime} failed: {describe_failure(error)}") from error
    usual = median(timing.reference for timing in kept.values())
    ratios = [1, *(timing.ratio for timing in kept.values())]
    timed = [Timed(runtime, shape, phase, usual * ratio) for shape, ratio in zip(shapes, ratios, strict=True)]
    return timed, references


def _file_table(typical: Hardware, memory: int, calibration: Calibration) -> dict[str, Any]:
    """The fitted rates go into the data sheet, so that they also serve for other runtimes."""
    constants, usual = dict(calibration.constants), {"bandwidth": 0.8, "flops": 0.8}
    rates = {name: constants[name] / share for name, share in usual.items()}
    fitted = asdict(replace(calibration, constants=constants | usual))
    return {
        "like": typical.name,
        "memory": f"{memory / 2**30:.4g}GiB",
        "memory_bandwidth": f"{rates['bandwidth'] * typical.memory_bandwidth / 1e9:.4g}GB/s",
        "flops": f"{rates['flops'] * typical.flops / 1e9:.4g}G",
        "calibration": json.loads(json.dumps(fitted), parse_float=lambda text: float(f"{float(text):.4g}")),
    }
