"""The `llama.cpp` runtime: a GGUF file with random weights, run through llama-cpp-python's C bindings."""

import ctypes
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nas.data.cache import cache_dir, scratch_folder
from nas.errors import BadInput, require_extra
from nas.formats import gguf_architectures, gguf_layout
from nas.formats.gguf_architectures import WINDOWED, architecture, as_served
from nas.formats.gguf_file import EXTRA, write_gguf
from nas.formats.gguf_layout import BLOCKS, QUANTS, stored_bytes
from nas.formats.weights import round_up
from nas.hardware import machine
from nas.runtimes.native import NativeRuntime
from nas.settings import Serving
from nas.shape import Shape
from nas.timer import Phase, Step

_FLOAT_QUANTS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_MAX_SEQUENCES = 256
_CONTEXT_MULTIPLE = 256
_MICROBATCH = 512  # tokens, which the cache of a local layer holds beside its window
_ALL_LAYERS = -1
_ERROR_LEVEL = 4
# The processor's flags that matter most for speed, and llama.cpp's names for them.
_VECTOR_INSTRUCTIONS = {
    "avx2": "AVX2",
    "avx512f": "AVX512",
    "avx512_vnni": "AVX512_VNNI",
    "asimddp": "DOTPROD",
    "i8mm": "MATMUL_INT8",
}
_REBUILD = "pip install --force-reinstall --no-deps --no-cache-dir --no-binary :all: llama-cpp-python"

_errors: list[str] = []


@cache
def _library() -> Any:
    """The bindings. Of llama.cpp's log, only errors are kept, for the exceptions that follow them."""
    library = require_extra("llama_cpp", EXTRA)

    def log(level: int, text: bytes, _: object) -> None:
        if level == _ERROR_LEVEL:
            _errors.append(text.decode(errors="replace").strip())

    library.nas_log = library.llama_log_callback(log)  # C holds no reference to it
    library.llama_log_set(library.nas_log, None)
    library.llama_backend_init()
    return library


def _failure(action: str) -> Exception:
    cause = "; ".join(_errors[-3:])
    _errors.clear()
    kind = MemoryError if "alloc" in cause else RuntimeError
    return kind(f"llama.cpp failed to {action}: {cause}")


@cache
def _build() -> list[str]:
    """The backends and processor features that the library was built with."""
    info = _library().llama_print_system_info().decode()
    return list(dict.fromkeys(re.findall(r"(\w+) (?::|= 1\b)", info)))


class LlamaCpp(NativeRuntime):
    """Serves a quantised GGUF file. It runs shapes of one width, dense or with experts."""

    quants = tuple(QUANTS)
    kv_dtypes = ("float16", "bfloat16", "float32", "q8_0", "q4_0")
    splits_layers = True
    platforms = ("cuda", "rocm", "metal", "cpu")

    @classmethod
    def defaults(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        quant = given.get("quant") or _FLOAT_QUANTS[given.get("dtype", "float16")]
        dtype = next((dtype for dtype, name in _FLOAT_QUANTS.items() if name == quant), "float16")
        return {"quant": quant, "dtype": dtype, "kv_dtype": "float16"}

    def __init__(self, serving: Serving) -> None:
        super().__init__(serving)
        if serving.batch > _MAX_SEQUENCES:
            raise BadInput(f"it serves at most {_MAX_SEQUENCES} sequences at once, not {serving.batch:,}")
        self.quant = serving.quant or _FLOAT_QUANTS[serving.dtype]
        self.cache_type = QUANTS[_FLOAT_QUANTS.get(serving.kv_dtype, serving.kv_dtype)]
        usual_layers = _ALL_LAYERS if serving.device == "cuda" else 0
        self.gpu_layers = usual_layers if serving.gpu_layers is None else serving.gpu_layers
        block = BLOCKS[QUANTS[self.quant]][0]
        self.multiples = [size for size in (256, 32) if size <= block]

    @property
    def on_gpu(self) -> bool:
        return self.gpu_layers != 0

    def version(self) -> str:
        library = _library()
        require_extra("gguf", EXTRA)
        if self.on_gpu and not library.llama_supports_gpu_offload():
            raise BadInput(
                'this build finds no GPU. Set device = "cpu" and no gpu_layers, or build it for one: '
                f"CMAKE_ARGS=-DGGML_CUDA=on {_REBUILD}"
            )
        bindings = f"llama-cpp-python {library.__version__}"
        return f"{library.llama_version().decode()}, {bindings} ({' '.join(_build())})"

    @property
    def warnings(self) -> Sequence[str]:  # type: ignore[override]
        flags = machine.cpu_flags()
        unused = [
            name for flag, name in _VECTOR_INSTRUCTIONS.items() if flag in flags and name not in _build()
        ]
        if not unused or self.gpu_layers == _ALL_LAYERS:
            return []
        return [
            f"llama.cpp was built without {', '.join(unused)}, which this processor has, so its timings "
            f"may be several times too long and rank shapes wrongly. Build it here: {_REBUILD}"
        ]

    def objection(self, shape: Shape) -> str | None:
        block = BLOCKS[self.cache_type][0]
        layer = shape.layers[0]
        if any(
            size % block
            for size in ([layer.kv_rank, layer.attention.rope_dim] if layer.kv_rank else [layer.head_dim])
        ):
            return f"a {self.serving.kv_dtype} cache needs a head size that divides by {block}"
        return gguf_architectures.objection(shape, self.serving.context) or super().objection(shape)

    def weight_bytes(self, shape: Shape) -> int:
        return gguf_layout.file_bytes(as_served(shape, self.serving.context), self.quant)

    def bytes_per_weight(self, shape: Shape) -> tuple[float, float]:
        return gguf_layout.bytes_per_weight(shape, self.quant)

    def cache_bytes(self, shape: Shape) -> int:
        context, values = self.serving.context, 0
        is_windowed = architecture(as_served(shape, context)) in WINDOWED
        for layer in shape.layers:
            tokens = min(layer.window + _MICROBATCH, context) if layer.window and is_windowed else context
            values += round_up(tokens, _CONTEXT_MULTIPLE) * layer.attention.cache_values_per_token
        return stored_bytes(self.serving.batch * values, self.cache_type)

    def notes(self, shape: Shape) -> Iterator[str]:
        yield from gguf_layout.fallback_notes(shape, self.quant)
        if (room := round_up(self.serving.context, _CONTEXT_MULTIPLE)) > self.serving.context:
            yield f"The cache is rounded up to {room:,} tokens per sequence."
        if any(layer.cached_tokens(self.serving.context) < self.serving.context for layer in shape.layers):
            if architecture(shape) in WINDOWED:
                yield f"A local layer caches {_MICROBATCH} tokens more than its window, as in llama-server."
            else:
                yield f"It ignores {architecture(shape)}'s window, and so attends to and caches every token."

    def prepare(self, shape: Shape) -> "Model":
        self._require(shape)
        with scratch_folder(cache_dir() / "scratch") as folder:
            write_gguf(folder / "model.gguf", shape, self.quant, self.serving.context)
            return Model(shape, folder / "model.gguf", self.gpu_layers)

    def step(self, model: "Model", phase: Phase) -> Step:
        batch, length = self.serving.batch, self.serving.context
        start = length - 1 if phase == "decode" else 0
        context = Context.filled(model, self, start)
        # Each step has other tokens, or the same experts would stay in the processor's cache.
        random = np.random.default_rng(0)
        return lambda: context.logits(
            random.integers(model.shape.vocab, size=(batch, length - start)), start
        ).argmax(1)


class Model:
    """The weights. The file may be deleted once they are loaded."""

    def __init__(self, shape: Shape, path: Path, gpu_layers: int) -> None:
        library = _library()
        params = library.llama_model_default_params()
        params.n_gpu_layers = gpu_layers
        self.shape, self.handle = shape, library.llama_model_load_from_file(bytes(path), params)
        if not self.handle:
            raise _failure("load the model")
        weakref.finalize(self, library.llama_model_free, self.handle)


class Context:
    """A model's KV cache and buffers, with llama.cpp's defaults for all that the serving settings leave open.

    Unless it `computes`, it only keeps track of which cells of the cache are taken.
    """

    def __init__(self, model: Model, runtime: LlamaCpp, computes: bool = True) -> None:
        library, serving = _library(), runtime.serving
        params = library.llama_context_default_params()
        params.n_ctx = serving.batch * round_up(serving.context, _CONTEXT_MULTIPLE)
        params.n_seq_max = serving.batch
        params.swa_full = False  # as in llama.cpp's own programs
        params.n_threads = params.n_threads_batch = serving.threads
        params.type_k = params.type_v = require_extra("gguf", EXTRA).GGMLQuantizationType[runtime.cache_type]
        params.op_offload = computes and runtime.on_gpu
        if not computes:  # ask to see the first operation, and then cancel the rest
            params.cb_eval = library.ggml_backend_sched_eval_callback(lambda tensor, ask, data: ask)
        self._vocab, self._params = model.shape.vocab, params  # C holds no reference to the callback
        self._handle = library.llama_init_from_model(model.handle, params)
        if not self._handle:
            raise _failure("create a context")
        # The finalizer holds the model, which llama.cpp still reads while it frees a context.
        weakref.finalize(self, lambda handle, _: library.llama_free(handle), self._handle, model)

    @classmethod
    def filled(cls, model: Model, runtime: LlamaCpp, length: int) -> "Context":
        """With `length` tokens of zeros cached for each sequence. A real prefill could take minutes."""
        if not length:
            return cls(model, runtime)
        state = cls(model, runtime, computes=False)._state_after(length)
        context = cls(model, runtime)
        for sequence in range(runtime.serving.batch):
            if not _library().llama_state_seq_set_data(context._handle, state, len(state), sequence):
                raise _failure("fill the cache")
        return context

    def _state_after(self, length: int) -> Any:
        self.logits(np.zeros((1, length), np.int32), 0)
        state = (ctypes.c_uint8 * _library().llama_state_seq_get_size(self._handle, 0))()
        _library().llama_state_seq_get_data(self._handle, state, len(state), 0)
        return state

    def logits(self, tokens_BT: NDArray[Any], start: int) -> NDArray[np.float32]:
        """Each sequence's next logits, once these tokens replace those from position `start` on."""
        library, (batch, count) = _library(), tokens_BT.shape
        library.llama_memory_seq_rm(library.llama_get_memory(self._handle), -1, start, -1)
        chunk = self._params.n_batch // batch
        for first in range(0, count, chunk):
            self._decode(
                tokens_BT[:, first : first + chunk], start + first, wants_logits=first + chunk >= count
            )
        logits = library.llama_get_logits(self._handle)  # which waits for a GPU
        return np.ctypeslib.as_array(logits, (batch, self._vocab))

    def _decode(self, tokens_BT: NDArray[Any], start: int, wants_logits: bool) -> None:
        library, last = _library(), tokens_BT.shape[1] - 1
        batch = library.llama_batch_init(tokens_BT.size, 0, 1)
        batch.n_tokens = tokens_BT.size
        for at, ((sequence, offset), token) in enumerate(np.ndenumerate(tokens_BT)):
            batch.token[at], batch.pos[at] = token, start + offset
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
            batch.logits[at] = wants_logits and offset == last
        status = library.llama_decode(self._handle, batch)
        library.llama_batch_free(batch)
        if status:
            raise _failure("decode")
