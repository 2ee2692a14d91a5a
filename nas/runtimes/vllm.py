"""The `vllm` runtime: an engine with dummy weights, in a process of vLLM's own environment."""

import json
import os
import shutil
import subprocess
import weakref
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

from nas.data.cache import cache_dir, scratch_folder
from nas.errors import BadInput
from nas.formats.weights import round_up
from nas.runtimes.stock import StockRuntime
from nas.settings import Serving
from nas.shape import Shape, hf_config
from nas.timer import Phase, Step
from nas.units import DTYPE_BYTES

# Only the environment names the program, so a spec that is submitted to a service cannot.
PYTHON_VARIABLE = "NAS_VLLM_PYTHON"
_WORKER = Path(__file__).with_name("vllm_worker.py")
_MIN_CONTEXT = 128
_BLOCK_TOKENS = {"cpu": 128, "cuda": 16}
_CPU_HEAD_SIZES = (32, 64, 80, 96, 112, 128, 160, 192, 224, 256, 512)
# By default, vLLM reports its usage, and finds its own address by way of a public one.
_OFFLINE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}
_CACHE_VARIABLES = ("VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_LOG_LINES = 30
_START_SECONDS = 150  # most of it is compiling
_INSTALL = (
    "run: python3 -m venv vllm-env && vllm-env/bin/pip install vllm && "
    f"export {PYTHON_VARIABLE}=$PWD/vllm-env/bin/python"
)


def _python() -> str:
    """The variable's, or else the one beside the `vllm` command."""
    if named := os.environ.get(PYTHON_VARIABLE):
        return named
    if command := shutil.which("vllm"):
        return str(Path(command).resolve().with_name("python"))
    raise BadInput(f"vLLM is not installed; {_INSTALL}")


@cache
def _version(python: str) -> str:
    try:
        done = subprocess.run(
            [python, "-I", _WORKER], capture_output=True, text=True, timeout=60, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BadInput(f"cannot run {python}: {error}; check {PYTHON_VARIABLE}") from None
    if done.returncode or not done.stdout.strip():
        raise BadInput(f"{python} has no vLLM; {_INSTALL}")
    return done.stdout.strip()


class VLLM(StockRuntime):
    """Serves the shapes that stock model classes hold, from an environment of its own."""

    platforms = ("cuda", "rocm", "cpu")

    def __init__(self, serving: Serving) -> None:
        super().__init__(serving)
        if serving.kv_dtype not in (serving.dtype, "float8"):
            raise BadInput(f"its cache is in the model's dtype, {serving.dtype}, or in float8")
        self._elapsed = 0.0

    def version(self) -> str:
        if self.serving.context < _MIN_CONTEXT:
            raise BadInput(f"it is timed at a context of {_MIN_CONTEXT} or more")
        if self.serving.quant not in (None, "fp8"):
            raise BadInput(f"{self.serving.quant} is only predicted; set serving.hardware, or time fp8")
        version = _version(_python())
        if self.serving.quant and self.serving.device == "cpu":
            raise BadInput(f"{self.serving.quant} needs a GPU; remove quant")
        return version

    def objection(self, shape: Shape) -> str | None:
        layer = shape.layers[0]
        if shape.stock and self.serving.device == "cpu" and layer.head_dim not in _CPU_HEAD_SIZES:
            return f"on a CPU, the head size must be one of {', '.join(map(str, _CPU_HEAD_SIZES))}"
        return super().objection(shape)

    def prepare(self, shape: Shape) -> "Engine":
        self._require(shape)
        serving = self.serving
        # A prompt is read whole even under a window, and vLLM keeps one block to itself.
        tokens = serving.batch * round_up(serving.context + 1, _BLOCK_TOKENS[serving.device])
        room = (tokens + 2 * _BLOCK_TOKENS[serving.device]) * shape.kv_values_per_token
        options = {
            "dtype": serving.dtype,
            "quantization": serving.quant,
            "kv_cache_dtype": "fp8" if serving.kv_dtype == "float8" else "auto",
            "kv_cache_memory_bytes": room * DTYPE_BYTES[serving.kv_dtype],
            "gpu_memory_utilization": 0.4,  # only checked at the start; the reference needs room too
            "max_model_len": serving.context,
            "max_num_seqs": serving.batch,
        }
        return Engine(shape, serving, options)

    def step(self, model: "Engine", phase: Phase) -> Step:
        def run() -> None:
            self._elapsed += model.seconds(phase)

        return run

    def timing_seconds(self, shape: Shape) -> float:
        return _START_SECONDS

    def clock(self) -> float:
        """The time that the engines measured themselves, without the messages to and from them."""
        return self._elapsed


class Engine:
    """A running `vllm_worker.py`. Its process and its folder end with this object."""

    def __init__(self, shape: Shape, serving: Serving, options: Mapping[str, Any]) -> None:
        self.shape = shape
        with ExitStack() as stack:
            folder = stack.enter_context(scratch_folder(cache_dir() / "scratch"))
            (folder / "config.json").write_text(json.dumps(hf_config(shape, serving.context)))
            environment = os.environ | _OFFLINE | dict.fromkeys(_CACHE_VARIABLES, str(folder / "cache"))
            # In one process, an engine is idle during the other's turn. Its subprocesses would poll.
            environment |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": str(serving.threads)}
            environment["TMPDIR"] = str(folder)
            self._log = folder / "log"
            self._process = stack.enter_context(
                subprocess.Popen(
                    [_python(), "-I", _WORKER, json.dumps({"model": str(folder), **options}), serving.device],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=stack.enter_context(self._log.open("w")),
                    bufsize=0,
                    env=environment,
                )
            )
            stack.callback(self._process.kill)
            self._reply()
            weakref.finalize(self, stack.pop_all().close)

    def seconds(self, phase: Phase) -> float:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):  # the missing reply then says why
            self._process.stdin.write(f"{phase}\n".encode())
        return self._reply()

    def _reply(self) -> float:
        assert self._process.stdout is not None
        if line := self._process.stdout.readline():
            return float(line)
        lines = self._log.read_text(errors="replace").strip().splitlines()[-_LOG_LINES:] or ["no message"]
        kind = MemoryError if "out of memory" in lines[-1].lower() else RuntimeError
        raise kind("\n".join([f"vLLM ended with status {self._process.wait()}: {lines[-1]}", *lines]))
