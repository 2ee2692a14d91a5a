"""Finding this machine's GPUs, and why PyTorch cannot use one. It needs no library but PyTorch."""

import os
import re
import subprocess
import warnings
from functools import cache
from typing import Any, NamedTuple

from nas.errors import headline
from nas.hardware.devices import Hardware, known_hardware

# By CUDA's major version: the oldest NVIDIA driver that runs it.
_DRIVERS = {"12": 525, "13": 580}
# The known devices, by the names that their drivers give. Other models of a chip have other data sheets.
_NAMES = {
    "a100-40gb": r"A100.*40GB",
    "a100-80gb": r"A100.*80GB",
    "h100": r"H100(?!.*(PCIe|NVL))",
    "h200": r"H200(?!.*NVL)",
    "gh200": r"GH200",
    "b200": r"B200",
    "l40s": r"L40S",
    "l4": r"L4",
    "a10": r"A10",
    "t4": r"T4",
    "rtx-4090": r"RTX 4090$",
    "mi300x": r"MI300X",
}


class Found(NamedTuple):
    """PyTorch's properties of each GPU that it can use; or else the error that it met, if it met one."""

    devices: tuple[Any, ...]
    error: str | None = None


@cache
def find() -> Found:
    import torch

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            # `device_count` alone would count a GPU whose driver is too old.
            count = torch.cuda.device_count() if torch.cuda.is_available() else 0
            devices = tuple(map(torch.cuda.get_device_properties, range(count)))
        except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
            return Found((), headline(error))
    return Found(devices, str(caught[0].message).splitlines()[0] if caught and not devices else None)


@cache
def driver() -> str | None:
    """The version of NVIDIA's driver, if it has a GPU."""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        printed = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return next(iter(re.findall(r"^\d+\.[\d.]+", printed)), None)


def problem() -> str | None:
    """Why PyTorch cannot use a GPU that this machine has. One that was hidden on purpose is no problem."""
    import torch

    if find().devices or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    built, installed = torch.version.cuda, driver()
    if installed is None:
        return find().error
    if built is None:
        return f"PyTorch {torch.__version__} was built without CUDA; install a CUDA build"
    if int(installed.split(".")[0]) < (needed := _DRIVERS.get(built.split(".")[0], 0)):
        return (
            f"the NVIDIA driver is {installed}, and this PyTorch, built for CUDA {built}, needs {needed} or "
            "later; update the driver, or install a PyTorch that was built for an older CUDA"
        )
    return find().error or "PyTorch does not find the driver; check LD_LIBRARY_PATH and CUDA_VISIBLE_DEVICES"


def data_sheet(name: str) -> Hardware | None:
    """That of the GPU which its driver calls so. A slice of a GPU has none."""
    matches = (key for key, pattern in _NAMES.items() if re.search(rf"\b{pattern}\b", name))
    return None if "MIG" in name else known_hardware().get(next(matches, ""))
