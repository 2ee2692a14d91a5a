"""Writing a GGUF file, one tensor at a time."""

import ctypes
import math
from collections.abc import Mapping
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nas.errors import require_extra
from nas.formats.gguf_layout import BLOCKS, Tensor, architecture, stored_bytes, tensors
from nas.formats.weights import Floats, Weights, random_sample
from nas.shape import Shape
from nas.shape.parts.base import EPSILON

EXTRA = "llama-cpp"


def write_gguf(
    path: Path,
    shape: Shape,
    quant: str,
    context: int,
    weights: Weights | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Without `weights`, they are random. `metadata` adds keys, such as those of a tokenizer."""
    gguf, arch = require_extra("gguf", EXTRA), architecture(shape)
    layout = list(tensors(shape, quant))
    file_type = gguf.LlamaFileType["ALL_F32" if quant == "f32" else f"MOSTLY_{quant.upper()}"]
    keys = {f"{arch}.{key}": value for key, value in _hyperparameters(shape, context).items()}
    keys |= {"general.file_type": int(file_type), "general.quantization_version": gguf.GGML_QUANT_VERSION}
    with closing(gguf.GGUFWriter(path, arch)) as writer:
        for key, value in (keys | {"tokenizer.ggml.model": "none"} | dict(metadata or {})).items():
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
        for tensor, kind in layout:
            size = stored_bytes(math.prod(tensor.size), kind)
            writer.add_tensor_info(
                tensor.name, tensor.size, np.float32, size, gguf.GGMLQuantizationType[kind]
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor, kind in layout:
            data = _quantize(_values(tensor, shape, weights), kind) if weights else _random(tensor, kind)
            writer.write_tensor_data(data)


def _hyperparameters(shape: Shape, context: int) -> dict[str, Any]:
    def per_layer(name: str) -> int | list[int]:
        sizes: list[int] = [getattr(layer, name) for layer in shape.layers]
        return sizes if len(set(sizes)) > 1 else sizes[0]

    first = shape.layers[0]
    keys: dict[str, Any] = {
        "vocab_size": shape.vocab,
        "context_length": shape.positions or context,
        "embedding_length": shape.d_model,
        "block_count": shape.depth,
        "feed_forward_length": per_layer("d_ff"),
        "attention.head_count": per_layer("heads"),
        "attention.head_count_kv": per_layer("kv_heads"),
        "attention.key_length": first.head_dim,
        "attention.value_length": first.head_dim,
    }
    if shape.family == "gpt2":
        return keys | {"attention.layer_norm_epsilon": EPSILON}
    if first.experts > 1:
        keys |= {
            "expert_count": first.experts,
            "expert_used_count": first.active_experts,
            "expert_feed_forward_length": first.d_ff,
        }
    return keys | {
        "attention.layer_norm_rms_epsilon": EPSILON,
        "rope.dimension_count": first.head_dim,
        "rope.freq_base": shape.rope_base,
    }


def _values(tensor: Tensor, shape: Shape, weights: Weights) -> Floats:
    source = weights(tensor.source)
    if len(tensor.size) == 3:
        return source[:, tensor.first : tensor.first + tensor.size[1]]
    rows = source[tensor.first : tensor.first + tensor.size[0]]
    if tensor.kind in ("attn_q", "attn_k") and architecture(shape) in ("llama", "deci"):
        # These rotate neighbouring coordinates, where a Decoder pairs the two halves of a head.
        halves = rows.reshape(-1, 2, shape.layers[0].head_dim // 2, *tensor.size[1:])
        return halves.swapaxes(1, 2).reshape(tensor.size)
    return rows


def _random(tensor: Tensor, kind: str) -> NDArray[Any]:
    if len(tensor.size) == 1:
        return np.full(tensor.size, tensor.name.endswith("weight"), np.float32)
    return np.resize(_sample_blocks(kind), stored_bytes(math.prod(tensor.size), kind))


@cache
def _sample_blocks(kind: str) -> NDArray[np.uint8]:
    return _quantize(random_sample(), kind).view(np.uint8).ravel()


def _quantize(values: Floats, kind: str) -> NDArray[Any]:
    gguf, values = require_extra("gguf", EXTRA), np.ascontiguousarray(values)
    ggml_type = gguf.GGMLQuantizationType[kind]
    if BLOCKS[kind][0] < 256:
        return np.asarray(gguf.quantize(values, ggml_type))
    # The gguf package can only read K-quants, so llama.cpp's own quantiser writes them.
    quantize_rows = require_extra("llama_cpp", EXTRA).llama_cpp._lib.ggml_quantize_chunk
    quantize_rows.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    blocks, columns = np.empty(stored_bytes(values.size, kind), np.uint8), values.shape[-1]
    quantize_rows(ggml_type, values.ctypes.data, blocks.ctypes.data, 0, values.size // columns, columns, None)
    return blocks
