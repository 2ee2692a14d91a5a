"""The model files that serving runtimes load: GGUF for llama.cpp, and ONNX for ONNX Runtime."""

from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

from tokenizers import Tokenizer

from nas.errors import BadInput, require_extra
from nas.export.gguf_tokenizer import gguf_tokenizer
from nas.export.tensors import Tensors
from nas.export.tokenizer import TokenizerFiles, unlikely_token
from nas.formats import gguf_architectures, gguf_file, gguf_layout, onnx_file, onnx_graph
from nas.formats.weights import Floats, Weights
from nas.plugins.runtimes import check_quant
from nas.shape import Shape

# RoPE's table is computed when the graph is loaded, so room beyond a short context costs the file nothing.
_MIN_ONNX_POSITIONS = 4096


class ServedFile(Protocol):
    """Making one raises BadInput if it cannot be written. `files` are JSON files to put beside it."""

    name: str
    model_type: str
    size: int
    notes: list[str]
    usage: str
    files: dict[str, Any]

    def write(self, path: Path, values: Tensors | None) -> None:
        """Without `values`, the weights are random blocks."""


class Gguf:
    name = "model.gguf"
    usage = (
        '```sh\nllama-completion -m model.gguf -p "Once upon a time" -n 32\nllama-bench -m model.gguf\n```'
    )

    def __init__(self, shape: Shape, quant: str | None, context: int, tokenizer: TokenizerFiles) -> None:
        shape = gguf_architectures.as_served(shape, context)
        self._shape, self._quant, self._context = shape, quant or "f32", context
        check_quant(self._quant, list(gguf_layout.QUANTS))
        if reason := gguf_architectures.objection(shape, context):
            other = "hf" if onnx_graph.objection(shape) else "onnx"
            raise BadInput(f"llama.cpp cannot run this shape: {reason}; try --as {other}")
        require_extra("gguf", gguf_file.EXTRA)
        self.model_type = gguf_architectures.architecture(shape)
        self.size = gguf_layout.file_bytes(shape, self._quant)
        self.files: dict[str, Any] = {}
        self.notes = [
            f"The file is {self._quant}, for a context of up to {shape.positions or context:,} tokens."
        ]
        self.notes += gguf_layout.fallback_notes(shape, self._quant)
        self._metadata: Mapping[str, Any] = {}
        if tokenizer.json is not None and tokenizer.config is not None:
            self._metadata, notes = gguf_tokenizer(tokenizer.json, tokenizer.config, shape.vocab)
            self.notes += notes

    def write(self, path: Path, values: Tensors | None) -> None:
        gguf_file.write_gguf(path, self._shape, self._quant, self._context, _by_name(values), self._metadata)


class Onnx:
    name, model_type = "model.onnx", "onnx"
    usage = """\
```python
import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession("model.onnx")
dtype = "float16" if "float16" in session.get_outputs()[0].type else "float32"
past = {port.name: np.zeros((1, port.shape[1], 0, port.shape[3]), dtype) for port in session.get_inputs()[2:]}
tokens = new = [1, 2, 3]
for _ in range(8):
    logits, *present = session.run(None, {"input_ids": [new], "attention_mask": [[1] * len(tokens)], **past})
    past, new = dict(zip(past, present)), [int(logits[0, -1].argmax())]
    tokens = tokens + new
```"""

    def __init__(
        self, shape: Shape, quant: str | None, dtype: str, context: int, tokenizer: TokenizerFiles
    ) -> None:
        quant = quant or "float"
        check_quant(quant, list(onnx_graph.QUANTS))
        if reason := onnx_graph.objection(shape):
            raise BadInput(f"ONNX Runtime cannot run this shape: {reason}; try --as hf")
        require_extra("onnx", onnx_file.EXTRA)
        self._graph = onnx_graph.Graph(shape, quant, dtype, max(context, _MIN_ONNX_POSITIONS))
        self.size = self._graph.file_bytes()
        self.notes = [
            f"The weights are {quant}, and the activations and the cache {dtype}. It needs ONNX Runtime 1.32."
        ]
        self.files = {"genai_config.json": _genai_config(shape, context, tokenizer)}

    def write(self, path: Path, values: Tensors | None) -> None:
        onnx_file.write_onnx(path, self._graph, _by_name(values))


def _genai_config(shape: Shape, context: int, tokenizer: TokenizerFiles) -> dict[str, Any]:
    """For ONNX Runtime GenAI, which needs an end token even where the tokenizer has none."""
    layer, context, ids = shape.layers[0], shape.positions or context, tokenizer.ids
    end = ids.get("eos_token_id", 0)
    if tokenizer.json and "eos_token_id" not in ids:
        end = unlikely_token(Tokenizer.from_str(tokenizer.json))
    decoder = {
        "filename": Onnx.name,
        "hidden_size": shape.d_model,
        "num_hidden_layers": shape.depth,
        "num_attention_heads": layer.heads,
        "num_key_value_heads": layer.kv_heads,
        "head_size": onnx_graph.cached_head_dim(layer),
    }
    model = {"type": "llama", "vocab_size": shape.vocab, "context_length": context, "decoder": decoder}
    tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], end) | dict(ids)
    return {"model": model | tokens, "search": {"max_length": context, "past_present_share_buffer": True}}


def _by_name(values: Tensors | None) -> Weights | None:
    """A file asks for tensors in nearly the order in which they are made, so few wait in memory."""
    if values is None:
        return None
    waiting: dict[str, Floats] = {}

    @lru_cache(maxsize=1)
    def find(name: str) -> Floats:
        while name not in waiting:
            found, tensor = next(values)
            waiting[found] = tensor.numpy()
        return waiting.pop(name)

    return find
