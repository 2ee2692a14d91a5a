"""Serving and training settings, as plain values."""

import os
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal

from nas.arguments import checked

PathLike = str | os.PathLike[str]
Dtype = Literal["float32", "bfloat16", "float16"]
KVDtype = Literal["float32", "bfloat16", "float16", "float8", "q8_0", "q4_0"]
RecipeName = Literal["muon", "adamw"]
Basis = Literal["tokens", "flops", "time"]
Mode = Literal["auto", "eager", "graph", "compiled"]
ExportFormat = Literal["hf", "gguf", "onnx"]

MAX_DEVICES = 1024
# The format that each of these runtimes loads.
EXPORT_FORMATS = {"llama.cpp": "gguf", "onnxruntime": "onnx"}
# The runtimes that serve `nas.model`'s own Decoder.
PYTORCH_RUNTIMES = ("eager", "graph", "compiled")
# The default on a GPU, where eager timing would mostly count the kernels that Python launches.
GPU_RUNTIME = "graph"
GRAPH_NEEDS_A_GPU = 'a CUDA graph needs a GPU; on the CPU, choose "eager" or "compiled"'

# At a shorter context, fewer KV heads and narrower windows cost a proxy next to nothing.
LONG_CONTEXT = 512
# Per non-embedding parameter. With fewer tokens, a proxy's results are biased toward shallow shapes.
FEWEST_TOKENS = 5


@dataclass(frozen=True)
class _Settings:
    # The fields that every stored key holds. Never add to these: a new field is then left out of keys
    # while it has its default, so stored measurements stay valid.
    _ALWAYS_IN_KEY: ClassVar[tuple[str, ...]]

    def __repr__(self) -> str:
        # A plug-in's fingerprint includes the repr of its constants, so this is part of keys too.
        arguments = ", ".join(f"{name}={value!r}" for name, value in conditions_of(self).items())
        return f"{type(self).__name__}({arguments})"


@checked
@dataclass(frozen=True, repr=False)
class Serving(_Settings):
    """Where and how the finished model will run. `quant` is the runtime's own name for a quantisation.

    With `hardware`, timings are predicted for so many `devices` of that name, in `pipeline` stages, at a
    `price` for one device-hour.
    """

    _ALWAYS_IN_KEY = ("device", "dtype", "kv_dtype", "batch", "context", "runtime", "threads")

    device: str = "cpu"
    dtype: Dtype = "float32"
    kv_dtype: KVDtype = "float32"
    batch: int = 1
    context: int = 1024
    runtime: str = "eager"
    threads: int = 1
    quant: str | None = None
    gpu_layers: int | None = None
    hardware: str | None = None
    devices: int = 1
    pipeline: int | None = None
    price: float | None = None


@checked
@dataclass(frozen=True, repr=False)
class Proxy(_Settings):
    """The settings that all of a search's training runs share.

    `mode` is how a step runs. With "auto", it is eager on the CPU; on a GPU it is replayed as a CUDA graph,
    and compiled as well if the run is long enough.
    """

    _ALWAYS_IN_KEY = ("context", "batch_tokens", "recipe", "equal", "lr_scale", "device", "threads")

    context: int = 32
    batch_tokens: int = 1024
    recipe: RecipeName = "muon"
    equal: Basis = "tokens"
    lr_scale: float = 1.0
    device: str = "cpu"
    threads: int = 1
    mode: Mode = "auto"


def conditions_of(settings: _Settings) -> dict[str, Any]:
    """The settings as they appear in a measurement's key. Use this, never `asdict`, for anything stored."""
    values = {field: getattr(settings, field.name) for field in fields(settings)}
    return {
        field.name: value
        for field, value in values.items()
        if value != field.default or field.name in settings._ALWAYS_IN_KEY
    }
