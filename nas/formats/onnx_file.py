"""Writing an ONNX model: the graph, and beside it the weights, one tensor at a time."""

import math
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nas.errors import require_extra
from nas.formats.onnx_graph import (
    ALIGNMENT,
    BLOCK,
    CONTRIB_OPS,
    FLOATS,
    INT64,
    Graph,
    Weight,
    cache_names,
    cached_head_dim,
)
from nas.formats.weights import Floats, Weights, random_sample

EXTRA = "onnx"
_CONTRIB = "com.microsoft"
_OPSET, _IR_VERSION = 23, 11


def write_onnx(path: Path, graph: Graph, weights: Weights | None = None) -> None:
    """Write `path` and `path.data`. Without `weights`, they are random."""
    onnx = require_extra("onnx", EXTRA)
    helper, data_name = onnx.helper, f"{path.name}.data"
    initializers = []
    for value, name in graph.constants.items():
        array = np.array(value)
        initializers.append(
            onnx.numpy_helper.from_array(array.astype("f4" if array.dtype.kind == "f" else "i8"), name)
        )
    with path.with_name(data_name).open("wb") as file:
        for number, weight in enumerate(graph.weights):
            arrays = (
                _encode(weight, weights(weight.name), graph.bits)
                if weights
                else _random(weight, graph, number)
            )
            for (name, size, dtype), array in zip(graph.stored(weight), arrays, strict=True):
                data = np.ascontiguousarray(array, dtype)
                tensor = onnx.TensorProto(name=name, dims=size, data_location=onnx.TensorProto.EXTERNAL)
                tensor.data_type = helper.np_dtype_to_tensor_dtype(data.dtype)
                for key, value in (("location", data_name), ("offset", file.tell()), ("length", data.nbytes)):
                    tensor.external_data.add(key=key, value=str(value))
                initializers.append(tensor)
                file.write(data.data)
                file.write(bytes(-data.nbytes % ALIGNMENT))

    nodes = [
        helper.make_node(op, inputs, outputs, domain=_CONTRIB if op in CONTRIB_OPS else None, **attributes)
        for op, inputs, outputs, attributes in graph.nodes
    ]
    inputs, outputs = ([helper.make_tensor_value_info(*port) for port in ports] for ports in _ports(graph))
    model = helper.make_model(
        helper.make_graph(nodes, graph.shape.id, inputs, outputs, initializers),
        opset_imports=[helper.make_opsetid("", _OPSET), helper.make_opsetid(_CONTRIB, 1)],
        ir_version=_IR_VERSION,
        producer_name="aspect-nas",
    )
    path.write_bytes(model.SerializeToString())


def _ports(graph: Graph) -> tuple[list[Any], list[Any]]:
    """The name, type and size of each input, and of each output."""
    floats, batch, total = FLOATS[graph.dtype], "batch_size", "total_sequence_length"
    inputs: list[Any] = [
        ("input_ids", INT64, [batch, "sequence_length"]),
        ("attention_mask", INT64, [batch, total]),
    ]
    outputs: list[Any] = [("logits", floats, [batch, "logits_length", graph.shape.vocab])]
    for index, layer in enumerate(graph.shape.layers):
        heads, size = layer.kv_heads, cached_head_dim(layer)
        past = [batch, heads, "past_sequence_length", size]
        inputs += [(name, floats, past) for name in cache_names(index, "past_key_values")]
        outputs += [(name, floats, [batch, heads, total, size]) for name in cache_names(index, "present")]
    return inputs, outputs


def _encode(weight: Weight, values: Floats, bits: int) -> list[NDArray[Any]]:
    if weight.gated:
        values = np.stack(np.split(values, 2, axis=1), axis=2).reshape(values.shape)
    if values.shape != weight.size:
        values = np.pad(
            values, [(0, wanted - size) for size, wanted in zip(values.shape, weight.size, strict=True)]
        )
    if weight.form == "blocks":
        return _quantize(values, bits)
    return [values.T if weight.form == "transposed" else values]


def _quantize(values: Floats, bits: int) -> list[NDArray[Any]]:
    """Round to the nearest step, with each block's largest value at the lowest. Returns codes and scales."""
    blocks, zero = values.reshape(-1, BLOCK), 2 ** (bits - 1)
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(1, keepdims=True), 1) / -zero
    steps = np.divide(blocks, scales, out=np.zeros_like(blocks), where=scales != 0)
    codes = (steps.round() + zero).clip(0, 2 * zero - 1).astype(np.uint8)
    return [codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4, scales]


def _random(weight: Weight, graph: Graph, number: int) -> list[NDArray[Any]]:
    """Each weight starts elsewhere in the sample.

    ONNX Runtime keeps one copy of equal tensors, which would then stay in the processor's cache.
    """
    if len(weight.size) == 1:
        return [np.full(weight.size, weight.name.endswith("weight"))]
    samples = _sample(graph.bits if weight.form == "blocks" else 0)
    sizes = (math.prod(size) for _, size, _ in graph.stored(weight))
    return [np.resize(np.roll(sample, number), size) for sample, size in zip(samples, sizes, strict=True)]


@cache
def _sample(bits: int) -> list[NDArray[Any]]:
    return _quantize(random_sample(), bits) if bits else [random_sample()]
