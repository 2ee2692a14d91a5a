"""The doctor's report: what this machine has, and which checks it passes. It names no host, user or path."""

import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from nas.doctor.checks import SHAPES
from nas.hardware import gpus
from nas.units import format_count, format_quantity

Report = dict[str, Any]

PASSED, FAILED, NO_GPU = 0, 1, 4
# For all checks, and for any one of them.
SECONDS, CHECK_SECONDS = 260, 120
KINDS = tuple(SHAPES)
_LIBRARIES = ("aspect-nas", "torch", "triton", "numpy", "ray", "optuna", "transformers")
_VARIABLES = re.compile(r"(CUDA|HIP|ROCR)_VISIBLE_DEVICES|CUDA_LAUNCH_BLOCKING|PYTORCH_\w*ALLOC_CONF")
# The package need not be installed.
_WORKER = (
    "import sys; sys.path.append(sys.argv[1]); from nas.doctor import worker; "
    "worker.main(sys.argv[2], sys.argv[3:])"
)


def check_names(device: str) -> list[str]:
    """Those that compile come last, as they take longest."""
    mode = "eager" if device == "cpu" else "graph"
    names = [f"{task} {kind} {mode}" for kind in KINDS for task in ("train", "serve")]
    if device == "cpu":
        return names
    names += ["train dense eager", "memory experts graph", "speed device -", "speed decoding graph"]
    names += ["speed training graph", "speed training compiled"]
    return [*names, "train windowed compiled", "train experts compiled", "serve dense compiled"]


def examine(runtimes: Sequence[Report] = (), on_result: Callable[[Report], None] = lambda _: None) -> Report:
    """Check the first GPU, or else the CPU. `runtimes` are those that are known besides PyTorch's."""
    start, report = time.monotonic(), _machine()
    device, checks = "cuda" if report["gpus"] else "cpu", []
    for result in run_checks(check_names(device), device, start + SECONDS):
        checks.append(result)
        on_result(result)
    failed = report["gpu_problem"] or any(check["state"] == "failed" for check in checks)
    return report | {
        "runtimes": {runtime["name"]: runtime["version"] for runtime in runtimes},
        "device": device,
        "checks": checks,
        "seconds": round(time.monotonic() - start, 1),
        "status": FAILED if failed else NO_GPU if device == "cpu" else PASSED,
    }


def _machine() -> Report:
    try:
        from nas.hardware import machine

        cpu, cores, memory = machine.cpu().name, machine.cores(), machine.cpu().memory
    except ImportError:  # where only PyTorch is installed, a container's limits are not known
        cpu, cores = platform.machine(), os.cpu_count() or 1
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    libraries = {}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            libraries[name] = metadata.version(name)
    return {
        "platform": platform.platform(),
        "python": platform.python_version(),
        "libraries": libraries,
        "cpu": cpu,
        "cores": cores,
        "memory": memory,
        "driver": gpus.driver(),
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
        "gpus": [
            {"name": gpu.name, "memory": gpu.total_memory, "capability": f"{gpu.major}.{gpu.minor}"}
            for gpu in gpus.find().devices
        ],
        "gpu_problem": gpus.problem(),
        "variables": {key: value for key, value in os.environ.items() if _VARIABLES.fullmatch(key)},
    }


def run_checks(names: Sequence[str], device: str, deadline: float) -> Iterator[Report]:
    """A new process goes on after a check that ends its own. Those left at the deadline are skipped."""
    waiting = list(names)
    while waiting and time.monotonic() < deadline:
        for result in _in_one_process(list(waiting), device, deadline):
            waiting.pop(0)
            yield {
                key: _without_paths(value) if isinstance(value, str) else value
                for key, value in result.items()
            }
    yield from ({"name": name, "state": "skipped", "error": "there was no time left"} for name in waiting)


def _in_one_process(names: Sequence[str], device: str, deadline: float) -> Iterator[Report]:
    command = [sys.executable, "-P", "-c", _WORKER, str(Path(__file__).parents[2]), device, *names]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        child = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, text=True, start_new_session=True
        )
        assert child.stdout is not None

        def end() -> None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)  # with its compilers

        try:
            for name in names:
                start = time.monotonic()
                allowed = min(CHECK_SECONDS, deadline - start)
                (timer := threading.Timer(allowed, end)).start()
                try:
                    line = next((line for line in child.stdout if line.startswith('{"name"')), None)
                finally:
                    timer.cancel()
                if line is None:
                    log.seek(0)
                    late = time.monotonic() - start >= allowed
                    yield _unfinished(name, child.wait(), allowed if late else None, log.read())
                    return
                yield (result := json.loads(line))
                if "traceback" in result:
                    return
        finally:
            end()
            child.stdout.close()
            child.wait()


def _unfinished(name: str, status: int, allowed: float | None, log: str) -> Report:
    """Compiling on few cores is slow, and so is a small GPU. Any other check that is late has hung."""
    if allowed is None:
        error = f"its process ended with status {status}"
        return {"name": name, "state": "failed", "error": error, "traceback": log[-4000:]}
    hung = allowed == CHECK_SECONDS and not (name.endswith("compiled") or name.startswith("speed"))
    return {"name": name, "state": "failed" if hung else "skipped", "error": f"not done in {allowed:.0f} s"}


def _without_paths(text: str) -> str:
    text = re.sub(r'File "[^"]*/(?=(nas|torch|triton)/)', 'File "', text)
    return text.replace(str(Path.home()), "~") if Path.home().name else text


def describe_check(check: Report) -> str:
    figures = check.get("figures", {})
    details = check.get("error") or ", ".join(
        _FIGURES[key](value) for key, value in figures.items() if key in _FIGURES
    )
    return f"{check['state']:8}{check['name'].removesuffix(' -'):26}{details}"


_FIGURES: dict[str, Callable[[Any], str]] = {
    "ran": "ran in {} mode".format,
    "loss": "loss {:.3f}".format,
    "resumed_loss": "resumed {:.3f}".format,
    "cpu_loss": "on the CPU {:.3f}".format,
    "error": "{:.2%} off the CPU's result".format,
    "decode_ms": "decodes in {:.3g} ms".format,
    "allocated_bytes": lambda size: f"{format_quantity(size, 'bytes')} stay allocated",
    "flops": lambda rate: f"a product runs at {rate / 1e12:,.0f} TFLOP/s",
    "bandwidth": lambda rate: f"a copy at {rate / 1e9:,.0f} GB/s",
    "peaks": "peaks: {}".format,
    "tokens_per_second": lambda rate: f"{format_count(rate)} tokens/s at 110M parameters",
    "share_of_peak": "{:.0%} of the peak (on an H100, the aim is 40% when compiled)".format,
    "layers": "{} layers of a 7B shape".format,
    "ms": "{:.3g} ms per token".format,
    "over_reading": "{:.2f} times the time to read its weights (on an H100, the aim is 1.5)".format,
}


def describe(report: Report) -> str:
    """All but the checks, which are shown as they end."""
    built = (
        f"CUDA {report['cuda']}" if report["cuda"] else f"ROCm {report['rocm']}" if report["rocm"] else "CPUs"
    )
    found = [f"{gpu['name']} ({format_quantity(gpu['memory'], 'bytes')})" for gpu in report["gpus"]]
    installed = [f"{name} {version}" for name, version in report["runtimes"].items() if version]
    missing = [name for name, version in report["runtimes"].items() if not version]
    rows = {
        "Python": f"{report['python']} on {report['platform']}",
        "PyTorch": f"{report['libraries'].get('torch')}, built for {built}",
        "Driver": report["driver"] or "none of NVIDIA's found",
        "GPUs": ", ".join(f"{found.count(name)} x {name}" for name in dict.fromkeys(found)) or "none",
        "CPU": f"{report['cpu']}, {report['cores']} cores, {format_quantity(report['memory'], 'bytes')}",
        "Runtimes": "; ".join(installed) or "PyTorch's",
        "Missing": ", ".join(missing),
    }
    states = [check["state"] for check in report["checks"]]
    counts = ", ".join(
        f"{states.count(state)} {state}" for state in ("ok", "failed", "skipped") if state in states
    )
    device = "CPU" if report["device"] == "cpu" else "first GPU"
    verdict = f"Checks on the {device}: {counts}, in {report['seconds']:.0f} s."
    if report["gpu_problem"]:
        verdict += f" The GPU cannot be used: {report['gpu_problem']}."
    elif report["device"] == "cpu":
        verdict += " There was no GPU to check."
    if report["status"] == FAILED:
        verdict += " For a bug report, add --format json."
    return "\n".join([*(f"{key:10}{text}" for key, text in rows.items() if text), "", verdict])


def print_report(as_json: bool, runtimes: Sequence[Report] = ()) -> int:
    """Run the checks, and return the exit status."""
    progress = sys.stderr if as_json else sys.stdout
    report = examine(runtimes, lambda check: print(describe_check(check), file=progress, flush=True))
    print(json.dumps(report, indent=2) if as_json else f"\n{describe(report)}")
    return int(report["status"])
