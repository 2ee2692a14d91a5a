"""An objective that runs an external program."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import Field

import nas
from nas.shape import hf_config
from nas.text import read_json

from ._options import Options

# The program inherits only these variables and those in `pass_env`, so that it gets no secret unasked.
_INHERITED = ("PATH", "HOME", "LANG", "LC_ALL", "TMPDIR", "LD_LIBRARY_PATH", "VIRTUAL_ENV", "OMP_NUM_THREADS")
_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
_RESULT_KEYS = ("value", "samples", "metrics", "details", "warnings", "source", "infeasible")
_LOG_TAIL = 4_000
_GRACE_SECONDS = 2
_NO_MEMORY = re.compile(
    r"DefaultCPUAllocator|\b(CUDA|HIP)\b.{0,20}out of memory|\b(OutOf)?MemoryError\b"
    r"|_STATUS_\w*ALLOC\w*_FAILED"
)
# The exit statuses after these signals, as Python and as a shell report them.
_KILLED = {status: sent for sent in (signal.SIGKILL, signal.SIGTERM) for status in (-sent, 128 + sent)}


class _Options(Options):
    argv: list[str] = Field(min_length=1, description='a list of words, such as ["python", "train.py"]')
    pass_env: list[str] = Field(description='a list of names, such as ["HF_TOKEN"]')
    env: dict[str, str | int | float] = Field(description='a table of texts, such as {NCCL_DEBUG = "WARN"}')


def _check(options: Mapping[str, Any]) -> list[str]:
    """Refuse a program that cannot start, and name the files among its arguments as inputs."""
    argv = _Options.read(options).argv
    if argv[0] != "{python}" and shutil.which(argv[0], path=_environment(options).get("PATH")) is None:
        cause = (
            "is not executable; try chmod +x"
            if Path(argv[0]).is_file() and "/" in argv[0]
            else "was not found"
        )
        raise nas.BadInput(f"the program {argv[0]!r} {cause} (there is no shell: give each word separately)")
    words = [part for word in argv for part in (word, word.partition("=")[2])]  # also --config=FILE
    return [word for word in words if os.path.isfile(word)]  # noqa: PTH113 (Path raises on an over-long word)


@nas.objective(expensive=True, options={"argv": [], "env": {}, "pass_env": [], "settings": {}}, check=_check)
def command(candidate: nas.Candidate) -> nas.Measurement:
    """Run your own trainer or benchmark, which reads a JSON request and writes a JSON result."""
    folder = Path(tempfile.mkdtemp(prefix=f"run-{candidate.tokens}-", dir=candidate.workdir))
    request, result, log = (folder / name for name in ("request.json", "result.json", "output.log"))
    request.write_text(json.dumps(_request(candidate, result), indent=2), encoding="utf-8")
    places = {"{request}": str(request), "{result}": str(result), "{python}": sys.executable}
    argv = [
        re.sub(r"\{\w+\}", lambda found: places.get(found[0], found[0]), word)
        for word in candidate.options["argv"]
    ]
    env = _environment(candidate.options) | {"NAS_REQUEST": str(request), "NAS_RESULT": str(result)}
    status = _run(argv, env, log)
    if status or not result.exists():
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - _LOG_TAIL))
            tail = file.read().decode(errors="replace").strip()
        problem = f"exited with status {status}" if status else "wrote no result to $NAS_RESULT"
        if status and _NO_MEMORY.search(tail):
            raise nas.Infeasible("out of memory")
        if status in _KILLED:
            problem = f"was killed by {_KILLED[status].name}"
        kind = InterruptedError if status in _KILLED else RuntimeError
        error = kind(f"{argv[0]} {problem}" + (f": {tail.splitlines()[-1]}" if tail else ""))
        vars(error)["signal"] = _KILLED.get(status)  # the search tells an out-of-memory kill by it
        error.add_note(f"The end of its output:\n{tail}")
        raise error
    return _measurement(read_json(result))


def _request(candidate: nas.Candidate, result: Path) -> dict[str, Any]:
    checkpoints = candidate.workdir / "checkpoints"
    checkpoints.mkdir(exist_ok=True)
    return {
        "shape": candidate.shape.to_dict(),
        "proxy_shape": candidate.proxy_shape.to_dict(),
        "hf_config": hf_config(candidate.shape, candidate.serving.context),
        "proxy_hf_config": hf_config(candidate.proxy_shape, candidate.proxy.context),
        "tokens": candidate.tokens,
        "seed": candidate.seed,
        "checkpoint_dir": str(checkpoints),
        "result": str(result),
        "serving": asdict(candidate.serving),
        "proxy": asdict(candidate.proxy),
        "settings": candidate.options["settings"],
    }


def _environment(options: Mapping[str, Any]) -> dict[str, str]:
    names = (*_INHERITED, *_GPU_VARIABLES, *options["pass_env"])
    env = {name: os.environ[name] for name in names if name in os.environ}
    return env | {name: str(value) for name, value in options["env"].items()}


def _run(argv: list[str], env: dict[str, str], log: Path) -> int:
    with log.open("wb") as output:
        process = subprocess.Popen(
            argv, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0
        )
    try:
        return process.wait()
    finally:
        # Also after a clean exit: a server that the program left running would keep its GPU.
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(_GRACE_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _measurement(result: Any) -> nas.Measurement:
    if result == "infeasible":
        result = {"infeasible": True}
    if not isinstance(result, dict):
        return nas.Measurement(result)
    if reason := result.get("infeasible"):
        raise nas.Infeasible(reason if isinstance(reason, str) else "the program said so")
    if "value" not in result or result.keys() - set(_RESULT_KEYS):
        raise ValueError(
            f'the result needs "value" and may have {", ".join(_RESULT_KEYS[1:])}; it has {list(result)}'
        )
    return nas.Measurement(**{key: value for key, value in result.items() if key != "infeasible"})
