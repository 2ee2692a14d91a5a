"""The process that takes the doctor's checks, since a CUDA error spoils a process and a driver may hang."""

import json
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

from nas.doctor import speeds
from nas.doctor.checks import Check, Figures, Mismatch
from nas.errors import headline
from nas.model import cuda


def figures_of(name: str, device: str) -> Figures:
    task, kind, mode = name.split()
    if task != "speed":
        return Check(task, kind, mode).run(device)
    if kind == "device":
        return speeds.ceilings(device)
    return (speeds.training if kind == "training" else speeds.decoding)(mode, device)  # type: ignore[arg-type]


def result_of(name: str, device: str) -> dict[str, Any]:
    start, result = time.perf_counter(), dict[str, Any](name=name, state="ok")
    try:
        result["figures"] = figures_of(name, device)
        if device == "cuda":
            cuda.release_memory()
    except Mismatch as error:
        result |= {"state": "failed", "error": str(error)}
    except Exception as error:
        result |= {"state": "failed", "error": headline(error), "traceback": traceback.format_exc()}
    return result | {"seconds": round(time.perf_counter() - start, 2)}


def main(device: str, names: Sequence[str]) -> None:
    """Prints a line of JSON for each check, and ends after one that raised an error."""
    for name in names:
        with redirect_stdout(sys.stderr):
            result = result_of(name, device)
        print(json.dumps(result), flush=True)
        if "traceback" in result:
            return
