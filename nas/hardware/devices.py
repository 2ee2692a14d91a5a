"""Devices that timings are predicted for: their data sheets, and what `nas calibrate` adds."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

Platform = Literal["cuda", "rocm", "metal", "rknn", "cpu"]

# By `serving.device`: what stands for a device of which nothing else is known.
TYPICAL = {"cpu": "cpu-core", "cuda": "h100"}


@dataclass(frozen=True)
class Calibration:
    """The cost model's constants, as fitted to one runtime on one device.

    Attributes:
        device, version: The names of the processor or GPU, and of the runtime's build.
        settings: The serving settings that were timed.
        params: The sizes of the smallest and the largest shape that was timed.
        error: The standard deviation of the log error on a shape that was left out of the fit.
        drift: That of the device's own speed while it was timed.
    """

    device: str
    version: str
    settings: Mapping[str, Any]
    params: tuple[int, int]
    error: float
    drift: float
    constants: Mapping[str, float]


@dataclass(frozen=True)
class Hardware:
    """One device, in bytes and per second. `flops` are dense and 16-bit, whether or not it has `fp8`.

    `like` names a known device whose constants stand in for its own, and `runtime` is its usual one. With no
    `platform`, it is taken for a GPU of an unknown maker.
    """

    name: str
    memory: float
    memory_bandwidth: float
    flops: float
    link_bandwidth: float = 32e9  # PCIe 4.0
    fp8: bool = False
    platform: Platform | None = None
    like: str | None = None
    runtime: str = "vllm"
    title: str = ""
    calibration: Calibration | None = None

    @property
    def is_gpu(self) -> bool:
        """Whether it is neither a CPU nor an NPU."""
        return self.platform not in ("cpu", "rknn")

    @property
    def is_known(self) -> bool:
        """Whether it is one that `nas hardware` lists, and not a user's own."""
        return known_hardware().get(self.name) == self


@cache
def known_hardware() -> Mapping[str, Hardware]:
    sheets = tomllib.loads(Path(__file__).with_name("data_sheets.toml").read_text(encoding="utf-8"))
    return {name: Hardware(name, **sheet) for name, sheet in sheets.items()}
