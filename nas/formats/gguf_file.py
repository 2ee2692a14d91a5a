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
from nas.formats.gguf_architectures import ADJACENT_ROPE, architecture, as_served, hyperparameters
from nas.formats.gguf_layout import BLOCKS, Tensor, stored_bytes, tensors
from nas.formats.weights import Floats, Weights, random_sample
from nas.shape import Shape

EXTRA = "llama-cpp"
_ROTATED = ("attn_q", "attn_k", "attn_q_b", "attn_kv_a_mqa")


def write_gguf(
    path: Path,
    shape: Shape,
    quant: str,
    context: int,
    weights: Weights | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Without `weights`, they are random. `metadata` adds keys, such as those of a tokenizer."""
    shape = as_served(shape, context)
    gguf, arch = require_extra("gguf", EXTRA), architecture(shape)
    layout = list(tensors(shape, quant))
    file_type = gguf.LlamaFileType["ALL_F32" if quant == "f32" else f"MOSTLY_{quant.upper()}"]
    keys = {f"{arch}.{key}": value for key, value in hyperparameters(shape, context).items()}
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
            writer.write_tensor_data(_data(tensor, kind, shape, weights))


def _data(tensor: Tensor, kind: str, shape: Shape, weights: Weights | None) -> NDArray[Any]:
    if tensor.constant is not None:
        return np.full(tensor.size, tensor.constant, np.float32)
    return _quantize(_values(tensor, shape, weights), kind) if weights else _random(tensor, kind)


def _values(tensor: Tensor, shape: Shape, weights: Weights) -> Floats:
    source, layer = weights(tensor.source), shape.layers[0]
    if tensor.kind.endswith("_exps"):
        return source[:, tensor.first : tensor.first + tensor.size[1]]
    if tensor.kind == "attn_k_b":  # it takes each head's query to the latent
        return source[: layer.heads * layer.head_dim].reshape(layer.heads, layer.head_dim, -1).swapaxes(1, 2)
    rows = source[tensor.first : tensor.first + math.prod(tensor.size[:-1] or tensor.size)].reshape(
        tensor.size
    )
    if tensor.kind not in _ROTATED or architecture(shape) not in ADJACENT_ROPE:
        return rows
    rotated = layer.attention.rope_dim
    unrotated = 0  # with latent attention, the rows that come before the rotated ones
    if layer.kv_rank:
        unrotated = layer.kv_rank if tensor.kind == "attn_kv_a_mqa" else layer.head_dim
    order = [*range(unrotated), *(unrotated + np.arange(rotated).reshape(2, -1).T.ravel())]
    return rows.reshape(-1, len(order), *tensor.size[1:])[:, order].reshape(tensor.size)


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
