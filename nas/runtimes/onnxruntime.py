"""The `onnxruntime` runtime: an ONNX model with random weights, whose KV cache is written in place."""

import os
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from nas.data.cache import cache_dir, scratch_folder
from nas.errors import BadInput, require_extra
from nas.formats import onnx_graph
from nas.formats.onnx_file import EXTRA, write_onnx
from nas.formats.onnx_graph import BLOCK, FLOATS, HEAD_MULTIPLE, QUANTS, Graph, cache_names, cached_head_dim
from nas.runtimes.native import NativeRuntime
from nas.settings import Serving
from nas.shape import Shape
from nas.timer import Phase, Step
from nas.units import DTYPE_BYTES

_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}


@cache
def library() -> Any:
    """ONNX Runtime. Its official builds send telemetry, unless this is set before they are loaded."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return require_extra("onnxruntime", EXTRA)


def _cached_values(shape: Shape) -> int:
    return sum(2 * layer.kv_heads * cached_head_dim(layer) for layer in shape.layers)


def _graph(shape: Shape, quant: str, serving: Serving) -> Graph:
    return Graph(shape, quant, serving.dtype, serving.context, last_only=True)


@lru_cache(maxsize=1024)  # the cost model asks for each shape many times
def _file_bytes(shape: Shape, quant: str, serving: Serving) -> int:
    return _graph(shape, quant, serving).file_bytes()


class Model(NamedTuple):
    shape: Shape
    session: Any


class OnnxRuntime(NativeRuntime):
    """Serves an ONNX graph, with float or block-quantised weights. It runs all but latent attention."""

    quants = tuple(QUANTS)
    kv_dtypes = tuple(FLOATS)

    @classmethod
    def defaults(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        dtype = "float16" if given["device"] == "cuda" else "float32"
        kv_dtype = given["dtype"] if given.get("dtype") in FLOATS else dtype
        return {"quant": "float", "dtype": dtype, "kv_dtype": kv_dtype}

    def __init__(self, serving: Serving) -> None:
        super().__init__(serving)
        if serving.dtype not in FLOATS:
            raise BadInput(f"it has no dtype {serving.dtype}; choose from {', '.join(FLOATS)}")
        if serving.kv_dtype != serving.dtype:
            raise BadInput(
                f"its cache has the model's dtype, {serving.dtype}, and kv_dtype is {serving.kv_dtype}; set "
                "them alike, also in a profile, which inherits both from [serving]"
            )
        self.quant = serving.quant or "float"
        self.multiples = [BLOCK] if QUANTS[self.quant] else []

    def version(self) -> str:
        runtime, provider = library(), _PROVIDERS[self.serving.device]
        require_extra("onnx", EXTRA)
        if provider not in runtime.get_available_providers():
            raise BadInput(
                'this build has no CUDA. Set device = "cpu", or run: '
                "pip uninstall onnxruntime && pip install onnxruntime-gpu"
            )
        return f"{runtime.__version__} ({runtime.get_build_info().removeprefix('ORT Build Info: ')})"

    def objection(self, shape: Shape) -> str | None:
        return onnx_graph.objection(shape) or super().objection(shape)

    def weight_bytes(self, shape: Shape) -> int:
        return _file_bytes(shape, self.quant, self.serving)

    def bytes_per_weight(self, shape: Shape) -> tuple[float, float]:
        bits, value = QUANTS[self.quant], DTYPE_BYTES[self.serving.dtype]
        size = bits / 8 + value / BLOCK if bits else value
        return size, size

    def cache_bytes(self, shape: Shape) -> int:
        """A layer with a window still keeps every token."""
        tokens = self.serving.batch * self.serving.context
        return tokens * _cached_values(shape) * DTYPE_BYTES[self.serving.dtype]

    def notes(self, shape: Shape) -> Iterator[str]:
        layers, context = shape.layers, self.serving.context
        if padded := sum(cached_head_dim(layer) > layer.head_dim for layer in layers):
            added = _cached_values(shape) / shape.kv_values_per_token - 1
            yield (
                f"In {padded} of {shape.depth} layers the head size is not a multiple of {HEAD_MULTIPLE}, so "
                f"heads are padded. That adds {added:.0%} to the cache and to attention's work."
            )
        rows = {shape.d_model, *shape.widths, *(layer.d_ff for layer in layers)}
        if self.multiples and (odd := [f"{size:,}" for size in sorted(rows) if size % BLOCK]):
            yield (
                f"Rows of {' and '.join(odd[:3])} weights are not multiples of {BLOCK}, so each is padded to "
                "whole blocks, which wastes memory and time."
            )
        if any(layer.cached_tokens(context) < context for layer in layers):
            yield "The cache holds every token, also in a layer with a window."

    def prepare(self, shape: Shape) -> Model:
        self._require(shape)
        options = library().SessionOptions()
        options.intra_op_num_threads = self.serving.threads
        # Idle threads would otherwise spin, and take cores from the other model's turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        with scratch_folder(cache_dir() / "scratch") as folder:
            write_onnx(folder / "model.onnx", _graph(shape, self.quant, self.serving))
            providers = [_PROVIDERS[self.serving.device]]
            session = library().InferenceSession(
                folder / "model.onnx", options, providers, enable_fallback=False
            )
        if session.get_providers()[0] != providers[0]:
            raise BadInput(f"ONNX Runtime could not start {providers[0]}; check its CUDA and cuDNN libraries")
        return Model(shape, session)

    def step(self, model: Model, phase: Phase) -> Step:
        batch, context, device = self.serving.batch, self.serving.context, self.serving.device
        binding, random = model.session.io_binding(), np.random.default_rng(0)
        held = []  # a binding does not keep its arrays alive
        for index, layer in enumerate(model.shape.layers):
            zeros = np.zeros((batch, layer.kv_heads, context, cached_head_dim(layer)), self.serving.dtype)
            for past, present in zip(
                cache_names(index, "past_key_values"), cache_names(index, "present"), strict=True
            ):
                # In ONNX Runtime's own memory, as NumPy asks for huge pages.
                held.append(library().OrtValue.ortvalue_from_shape_and_type(zeros.shape, zeros.dtype, device))
                held[-1].update_inplace(zeros)
                binding.bind_ortvalue_input(past, held[-1])
                binding.bind_ortvalue_output(present, held[-1])
        mask = np.ones((batch, context), np.int64)
        logits = np.empty((batch, 1, model.shape.vocab), self.serving.dtype)
        binding.bind_output("logits", "cpu", 0, logits.dtype, logits.shape, logits.ctypes.data)

        def run(keep_alive: object = held) -> object:
            # Each step has other tokens, or the same experts would stay in the processor's cache.
            tokens = random.integers(model.shape.vocab, size=(batch, 1 if phase == "decode" else context))
            binding.bind_cpu_input("input_ids", tokens)
            binding.bind_cpu_input("attention_mask", mask)
            model.session.run_with_iobinding(binding)
            return logits.argmax(-1)

        return run
