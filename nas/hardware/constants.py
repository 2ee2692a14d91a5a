"""The cost model's constants for a device and a runtime, and how far they can be trusted.

`fitted.json` is written by benchmarks/cost_model.py. What no published timing covers is assumed here.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from nas.hardware.devices import Hardware, known_hardware
from nas.hardware.figures import Figure
from nas.hardware.fitting import scaled
from nas.hardware.operations import CONSTANTS, Constants, Penalty

CREDIT = (
    "Kernels: the operator tables of NVIDIA's AIConfigurator (Apache-2.0). Whole models: Argonne's "
    "LLM-Inference-Bench (BSD-3-Clause), IBM's LLM-Pilot data (CDLA-Permissive-2.0) and Rockchip's figures."
)
FILE = Path(__file__).with_name("fitted.json")

Level = Literal["models", "kernels", "data sheet"]
Tables = Mapping[str, Constants]

_NEUTRAL = dict.fromkeys(CONSTANTS, 1.0) | {"link_launch": 6e-6, "hop": 1e-6, "link_bandwidth": 0.5}
# Where fits start; `GPU` takes effect only through fitted.json.
# The overheads are also those of a runtime of which nothing is known.
GPU = _NEUTRAL | {"launch": 3e-6, "input": 2e-10, "bandwidth": 0.85, "flops": 0.75, "overlap": 2.0}
GPU |= {"score": 100.0, "stride": 0.0, "step": 4e-4, "layer": 2e-5, "sequence": 1e-5, "logit": 5e-11}
GPU |= {"request": 3e-3, "host": 5e-5, "prompt_host": 3e-4}
CPU = _NEUTRAL | {"launch": 1e-6, "input": 0.0, "bandwidth": 0.8, "flops": 0.8, "overlap": 1.0}
CPU |= {"attention_flops": 0.5, "prompt_flops": 0.5, "score": 300.0, "stride": 0.5}
CPU |= {"step": 1e-4, "layer": 2e-5, "sequence": 1e-5, "logit": 1e-9}
CPU |= {"request": 1e-4, "host": 1e-6, "prompt_host": 1e-6}
_ASSUMED: Tables = {
    # Plain transformers is reported to need 800 microseconds a layer. Its attention copies the cache.
    "gpu/eager": {"host": 8e-4, "prompt_host": 8e-4, "layer": 6e-5, "attention_bandwidth": 0.4},
    "gpu/graph": {"layer": 5e-5, "host": 0.0, "prompt_host": 0.0},  # a dozen small kernels a layer
    "gpu/compiled": {"host": 1.5e-4},
    "gpu/llama.cpp": {"bandwidth": 0.8, "flops": 0.5, "layer": 4e-5},
    "gpu/onnxruntime": {"host": 1.5e-4},
    # Rounded from `nas calibrate` on one core of an AMD EPYC. llama.cpp's quantised products are in 8 bits.
    "cpu/eager": {"bandwidth": 0.6, "attention_flops": 0.2, "prompt_flops": 1.0, "layer": 4e-4},
    "cpu/llama.cpp": {"bandwidth": 0.95, "flops": 2.0, "attention_bandwidth": 0.5, "attention_flops": 0.2},
}
# Further standard deviations of the log error, for what the published timings do not show.
_UNTIMED_RUNTIME, _BORROWED_RUNTIME, _OTHER_MAKER, _ANY_CPU = 0.3, 0.12, 0.2, 0.4
# No whole model was timed in these, so they have the mean overheads of those whose design they share.
BORROWED = {"sglang": ("vllm", "tensorrt-llm")}


class Basis(NamedTuple):
    """`level` is what was timed on the device, and the errors are standard deviations of logarithms."""

    constants: Constants
    level: Level
    decode_error: float
    prefill_error: float

    @property
    def margin(self) -> float:
        """The least share by which the 90% interval of a decoding time passes it."""
        return Figure.around(1, self.decode_error, "").high - 1


@dataclass(frozen=True)
class Fitted:
    """What published timings say.

    Attributes:
        gpu: The constants of the mean GPU's kernels.
        kernels: By device, factors on those.
        runtimes: By `gpu/RUNTIME` or `cpu/RUNTIME`, the constants that take the place of the mean device's.
        pairs: By `DEVICE/RUNTIME`, further factors.
        quants: By type of weight, the `Penalty` of a matrix and that of experts.
        errors: By level, and for the pairs that have more. That of `prefill` is added for a prefill.
    """

    gpu: Constants
    kernels: Tables
    runtimes: Tables
    pairs: Tables
    quants: Mapping[str, tuple[Penalty, Penalty]]
    errors: Mapping[str, float]

    @classmethod
    @cache
    def shipped(cls) -> "Fitted":
        data = json.loads(FILE.read_text(encoding="utf-8"))
        quants = {name: (Penalty(*pair[0]), Penalty(*pair[1])) for name, pair in data["quants"].items()}
        return cls(**data | {"quants": quants})

    def timed_runtimes(self, hardware: Hardware) -> list[str]:
        """Those in which whole models were timed on it."""
        if hardware.calibration:
            return [hardware.calibration.settings["runtime"]]
        pairs = (pair.partition("/") for pair in self.pairs)
        return [runtime for device, _, runtime in pairs if device == hardware.name and hardware.is_known]

    def level(self, hardware: Hardware, runtime: str) -> Level:
        if runtime in self.timed_runtimes(hardware):
            return "models"
        return "kernels" if hardware.is_known and hardware.name in self.kernels else "data sheet"

    def device_constants(self, hardware: Hardware, own: Constants | None = None) -> Constants:
        """With a runtime's `own` constants, or else with those of the bare kernels."""
        kernels = next((self.kernels[name] for name in _lineage(hardware) if name in self.kernels), {})
        return scaled({**(self.gpu if hardware.is_gpu else CPU), **(own or {})}, kernels)

    def basis(self, hardware: Hardware, runtime: str) -> Basis:
        level, calibration = self.level(hardware, runtime), hardware.calibration
        if calibration and level == "models":
            error = math.hypot(calibration.error, calibration.drift)
            constants = {**self.device_constants(hardware), **calibration.constants}
            return Basis(constants, level, error, math.hypot(error, self.errors["prefill"]))
        key = f"{'gpu' if hardware.is_gpu else 'cpu'}/{runtime}"
        own = self.runtimes.get(key) or _ASSUMED.get(key)
        pair = f"{hardware.name if hardware.is_known else hardware.like}/{runtime}"
        constants = scaled(self.device_constants(hardware, own), self.pairs.get(pair, {}))
        errors = [max(self.errors[level], self.errors.get(pair, 0))]
        if key not in self.runtimes or runtime in BORROWED:
            errors.append(_BORROWED_RUNTIME if key in self.runtimes else _UNTIMED_RUNTIME)
        if level != "models" and hardware.platform != "cuda":
            errors.append(_ANY_CPU if hardware.platform == "cpu" else _OTHER_MAKER)
        return Basis(constants, level, math.hypot(*errors), math.hypot(*errors, self.errors["prefill"]))


def _lineage(hardware: Hardware) -> list[str]:
    """The known devices whose constants serve for this one, the nearest first."""
    first = hardware if hardware.is_known else known_hardware().get(hardware.like or "")
    return [name for name in (first.name, first.like) if name] if first else []
