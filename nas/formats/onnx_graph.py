"""A shape as an ONNX graph with a KV cache, in the operators that ONNX Runtime has fast kernels for.

Inputs and outputs have the names that ONNX Runtime GenAI and Optimum use.
"""

import math
from typing import Any, Literal, NamedTuple

from nas.formats.weights import round_up
from nas.shape import Layer, Shape
from nas.shape.parts.base import EPSILON, Site
from nas.shape.parts.hybrid import NOT_SEARCHABLE
from nas.units import DTYPE_BYTES

QUANTS = {"float": 0, "int8": 8, "int4": 4}  # the bits of a quantised weight
BLOCK = 32  # weights that share a scale
HEAD_MULTIPLE = 16  # of the head sizes that the attention kernel takes
ALIGNMENT = 64
CONTRIB_OPS = ("GatherBlockQuantized", "GroupQueryAttention", "MatMulNBits", "MoE", "QMoE")
INT32, INT64 = 6, 7
FLOATS = {"float32": 1, "float16": 10}

_INT8_COMPUTE = 4  # the accuracy level at which activations are quantised too
_FLOAT_BYTES = 4


class Node(NamedTuple):
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]


class Weight(NamedTuple):
    """The Decoder's tensor of this name, padded with zeros to `size`.

    It is stored as it is, transposed, or in quantised blocks of its rows, with their scales in `name.scales`.
    A `gated` one has the rows of its two halves interleaved.
    """

    name: str
    size: tuple[int, ...]
    form: Literal["plain", "transposed", "blocks"] = "plain"
    gated: bool = False


def cached_head_dim(layer: Layer) -> int:
    return round_up(layer.head_dim, HEAD_MULTIPLE)


def objection(shape: Shape) -> str | None:
    if shape.hybrid:
        return NOT_SEARCHABLE
    if any(layer.kv_rank for layer in shape.layers):
        return "its attention kernel caches keys and values, and none caches a latent"
    return None


def cache_names(index: int, prefix: Literal["past_key_values", "present"]) -> list[str]:
    return [f"{prefix}.{index}.{kind}" for kind in ("key", "value")]


class Graph:
    """With `last_only`, it gives the logits of the last position alone, as a server needs them."""

    def __init__(self, shape: Shape, quant: str, dtype: str, context: int, last_only: bool = False) -> None:
        self.shape, self.bits, self.dtype, self.context = shape, QUANTS[quant], dtype, context
        self.nodes: list[Node] = []
        self.weights: list[Weight] = []
        self.constants: dict[Any, str] = {}  # by value: an int or a tuple of ints or floats
        self._rotations: dict[int, tuple[str, str]] = {}

        lengths = self._op("ReduceSum", "attention_mask", self._constant((1,)))
        self._last = self._op(
            "Cast",
            self._op("Sub", self._op("Squeeze", lengths, self._constant((1,))), self._constant(1)),
            to=INT32,
        )
        self._total = self._op("Cast", self._columns("attention_mask"), to=INT32)
        stream, width = self._embed(), shape.d_model
        if shape.positions:
            stream = self._op("Add", stream, self._positions(lengths))
        for index, (layer, site) in enumerate(zip(shape.layers, shape.sites, strict=True)):
            stream, width = self._block(index, layer, site, stream, width)
        if last_only:
            stream = self._slice(stream, -1, context + shape.positions, axis=1)
        hidden = self._norm("norm", self._resize(stream, width, shape.d_model), shape.d_model, shape.d_model)
        self.nodes.append(Node("Identity", (self._unembed(hidden),), ("logits",), {}))

    def stored(self, weight: Weight) -> list[tuple[str, tuple[int, ...], str]]:
        """The name, size and dtype of each tensor that holds a weight."""
        if weight.form != "blocks":
            return [
                (weight.name, weight.size[::-1] if weight.form == "transposed" else weight.size, self.dtype)
            ]
        *rows, columns = weight.size
        blocks, per_block = columns // BLOCK, BLOCK * self.bits // 8
        packed = (blocks, per_block) if len(rows) == 1 else (blocks * per_block,)  # as each operator wants
        return [
            (weight.name, (*rows, *packed), "uint8"),
            (f"{weight.name}.scales", (*rows, blocks), self.dtype),
        ]

    def file_bytes(self) -> int:
        """Of the graph's file and the weights' together. The constants are what Protocol Buffers add."""
        size = 250 + 310 * self.shape.depth
        for node in self.nodes:
            size += 2 + sum(len(text) + 2 for text in (node.op, *node.inputs, *node.outputs))
            size += sum(len(name) + 10 for name in node.attributes) + (15 if node.op in CONTRIB_OPS else 0)
        size += sum(
            16 + (_FLOAT_BYTES * len(value) if isinstance(value, tuple) else 0) for value in self.constants
        )
        for name, dims, dtype in (tensor for weight in self.weights for tensor in self.stored(weight)):
            size += 76 + len(name) + round_up(math.prod(dims) * DTYPE_BYTES.get(dtype, 1), ALIGNMENT)
        return size

    def _block(self, index: int, layer: Layer, site: Site, stream: str, width: int) -> tuple[str, int]:
        """The stream after a layer, and its width. This mirrors `nas.model.decoder.Block`."""
        name, x = f"blocks.{index}", self._resize(stream, width, layer.width)
        before, after = site.traits.pre_norms, site.traits.post_norms

        def norm(present: bool, kind: str, x: str, kept: int = layer.width) -> str:
            return self._norm(f"{name}.{kind}_norm", x, layer.width, kept) if present else x

        update = self._attention(index, layer, site, norm(before, "attention", x, site.reads))
        x = self._op("Add", x, norm(after, "attention_post", update))
        normed = norm(before, "ff", x)
        if layer.experts > 1:
            update = self._experts(f"{name}.ff", layer, site, normed)
        else:
            update = self._dense(f"{name}.ff", layer.d_ff, site, normed)
        if layer.shared_d_ff:
            update = self._op(
                "Add", update, self._dense(f"{name}.ff.shared", layer.shared_d_ff, site, normed)
            )
        update = norm(after, "ff_post", update)
        x = self._op("Add", self._resize(x, layer.width, site.writes), update)
        if width > layer.width and self.shape.resize == "carry" and site.writes == layer.width:
            return self._op("Concat", x, self._slice(stream, layer.width, width), axis=-1), width
        return x, site.writes

    def _attention(self, index: int, layer: Layer, site: Site, x: str) -> str:
        name, size, padded = f"blocks.{index}.attention", layer.head_dim, cached_head_dim(layer)
        queries, keys = layer.heads * size, layer.kv_heads * size
        qkv = self._linear(f"{name}.qkv", x, site.reads, queries + 2 * keys, site.gpt2 or site.qkv_bias)
        if site.qk_norm:
            unit = () if site.traits.wide_qk_norm else (size,)
            counts = self._constant(tuple(count // math.prod(unit) for count in (queries, keys, keys)))
            q, k, v = self._split(self._reshape(qkv, -1, *unit), counts, 3, axis=2)
            q_size, k_size = layer.attention.qk_norm_sizes(site)
            q = self._norm(f"{name}.q_norm", q, q_size, q_size)
            k = self._norm(f"{name}.k_norm", k, k_size, k_size)
            qkv = self._reshape(self._op("Concat", q, k, v, axis=2), -1)
        qkv = self._resize_heads(qkv, size, padded)
        attributes = {"num_heads": layer.heads, "kv_num_heads": layer.kv_heads, "scale": size**-0.5}
        inputs = (qkv, "", "", *cache_names(index, "past_key_values"), self._last, self._total)
        if not self.shape.positions:
            inputs, attributes = (*inputs, *self._rotation(size, padded)), attributes | {"do_rotary": 1}
        if site.traits.sinks:
            inputs = (*inputs, "", "", self._weight(Weight(f"{name}.sinks", (layer.heads,))))
        if layer.window:
            attributes["local_window_size"] = layer.window
        mixed = f"{name}.mixed"
        self.nodes.append(
            Node("GroupQueryAttention", inputs, (mixed, *cache_names(index, "present")), attributes)
        )
        return self._linear(
            f"{name}.out", self._resize_heads(mixed, padded, size), queries, layer.width, site.out_bias
        )

    def _resize_heads(self, x: str, size: int, wanted: int) -> str:
        """Pad or cut both halves of every head, as RoPE pairs one half with the other."""
        if size == wanted:
            return x
        return self._reshape(self._resize(self._reshape(x, -1, size // 2), size // 2, wanted // 2), -1)

    def _rotation(self, size: int, padded: int) -> tuple[str, str]:
        """RoPE's cosines and sines. ONNX Runtime computes them when it loads the graph."""
        if size not in self._rotations:
            rates = [self.shape.rope_base ** (-at / size) if at < size else 0.0 for at in range(0, padded, 2)]
            positions = self._op("Range", self._constant(0), self._constant(self.context), self._constant(1))
            column = self._op(
                "Unsqueeze", self._op("Cast", positions, to=FLOATS["float32"]), self._constant((1,))
            )
            angles = self._op("Mul", column, self._constant(tuple(rates)))
            cos, sin = (
                self._op("Cast", self._op(op, angles), to=FLOATS[self.dtype]) for op in ("Cos", "Sin")
            )
            self._rotations[size] = cos, sin
        return self._rotations[size]

    def _dense(self, name: str, d_ff: int, site: Site, x: str) -> str:
        if site.gpt2:
            hidden = self._op(
                "Gelu", self._linear(f"{name}.up", x, site.width, d_ff, True), approximate="tanh"
            )
        else:
            both = self._linear(f"{name}.up", x, site.width, 2 * d_ff)
            gate, value = self._split(both, self._constant((d_ff, d_ff)), 2, axis=-1)
            hidden = self._op("Mul", self._op("Mul", gate, self._op("Sigmoid", gate)), value)
        return self._linear(f"{name}.down", hidden, d_ff, site.writes, site.gpt2)

    def _experts(self, name: str, layer: Layer, site: Site, x: str) -> str:
        router = self._weight(Weight(f"{name}.router.weight", (layer.experts, layer.width), "transposed"))
        logits = self._op("Reshape", self._op("MatMul", x, router), self._constant((-1, layer.experts)))
        width, d_ff = self._whole_blocks(layer.width), self._whole_blocks(layer.d_ff)
        form: Any = "blocks" if self.bits else "plain"
        up = self._weight(Weight(f"{name}.up", (layer.experts, 2 * d_ff, width), form, gated=True))
        down = self._weight(Weight(f"{name}.down", (layer.experts, width, d_ff), form))
        up_bias = down_bias = ""
        if site.traits.expert_bias:
            logits = self._op("Add", logits, self._weight(Weight(f"{name}.router.bias", (layer.experts,))))
            up_bias = self._weight(Weight(f"{name}.up_bias", (layer.experts, 2 * d_ff), gated=True))
            down_bias = self._weight(Weight(f"{name}.down_bias", (layer.experts, width)))
        x = self._resize(x, layer.width, width)
        routing = {"k": layer.active_experts, "normalize_routing_weights": 1}
        swiglu = {
            "activation_type": "swiglu",
            "swiglu_fusion": 1,
            "activation_alpha": 1.0,
            "activation_beta": 0.0,
        }
        if self.bits:
            inputs = (x, logits, up, f"{up}.scales", up_bias, down, f"{down}.scales", down_bias)
            blocks = {"expert_weight_bits": self.bits, "block_size": BLOCK, "accuracy_level": _INT8_COMPUTE}
            out = self._op("QMoE", *inputs, **routing, **swiglu, **blocks)
        else:
            out = self._op("MoE", x, logits, up, up_bias, down, down_bias, **routing, **swiglu)
        return self._resize(out, width, site.writes)

    def _embed(self) -> str:
        vocab, width = self.shape.vocab, self._whole_blocks(self.shape.d_model)
        table = self._weight(Weight("embedding.weight", (vocab, width), "blocks" if self.bits else "plain"))
        if not self.bits:
            return self._op("Gather", table, "input_ids")
        scales = self._op("Unsqueeze", f"{table}.scales", self._constant((2,)))
        rows = self._op(
            "GatherBlockQuantized",
            table,
            "input_ids",
            scales,
            bits=self.bits,
            block_size=BLOCK,
            quantize_axis=2,
        )
        return self._resize(self._reshape(rows, -1), width, self.shape.d_model)

    def _positions(self, lengths: str) -> str:
        table = self._weight(Weight("positions.weight", (self.shape.positions, self.shape.d_model)))
        count, zero = self._columns("input_ids"), self._constant(0)
        start = self._op("Max", self._op("Sub", lengths, count), zero)
        return self._op(
            "Gather", table, self._op("Add", start, self._op("Range", zero, count, self._constant(1)))
        )

    def _unembed(self, x: str) -> str:
        width, vocab = self.shape.d_model, self.shape.vocab
        if not self.shape.tied:
            return self._linear("head", x, width, vocab)
        if self.bits:
            return self._quantized_product(x, "embedding.weight", width, vocab)
        return self._op("MatMul", x, self._op("Transpose", "embedding.weight"))

    def _linear(self, name: str, x: str, inputs: int, outputs: int, bias: bool = False) -> str:
        size = (outputs, self._whole_blocks(inputs))
        matrix = self._weight(Weight(f"{name}.weight", size, "blocks" if self.bits else "transposed"))
        y = (
            self._quantized_product(x, matrix, inputs, outputs)
            if self.bits
            else self._op("MatMul", x, matrix)
        )
        return self._op("Add", y, self._weight(Weight(f"{name}.bias", (outputs,)))) if bias else y

    def _quantized_product(self, x: str, matrix: str, inputs: int, outputs: int) -> str:
        blocks = {"bits": self.bits, "block_size": BLOCK, "accuracy_level": _INT8_COMPUTE}
        return self._op("MatMulNBits", x, matrix, f"{matrix}.scales", K=inputs, N=outputs, **blocks)

    def _norm(self, name: str, x: str, width: int, kept: int) -> str:
        gain = self._weight(Weight(f"{name}.weight", (width,)))
        if self.shape.family == "gpt2":
            bias = self._weight(Weight(f"{name}.bias", (width,)))
            return self._resize(self._op("LayerNormalization", x, gain, bias, epsilon=EPSILON), width, kept)
        return self._resize(self._op("RMSNormalization", x, gain, epsilon=EPSILON), width, kept)

    def _whole_blocks(self, size: int) -> int:
        return round_up(size, BLOCK) if self.bits else size

    def _resize(self, x: str, size: int, wanted: int) -> str:
        """Cut the last axis, or pad it with zeros."""
        if wanted > size:
            return self._op("Pad", x, self._constant((0, wanted - size)), "", self._constant((-1,)))
        return self._slice(x, 0, wanted) if wanted < size else x

    def _slice(self, x: str, start: int, end: int, axis: int = -1) -> str:
        return self._op("Slice", x, *(self._constant((value,)) for value in (start, end, axis)))

    def _split(self, x: str, sizes: str, count: int, axis: int) -> tuple[str, ...]:
        outputs = tuple(f"{x}.{piece}" for piece in range(count))
        self.nodes.append(Node("Split", (x, sizes), outputs, {"axis": axis}))
        return outputs

    def _reshape(self, x: str, *sizes: int) -> str:
        """Keep the batch and the positions."""
        return self._op("Reshape", x, self._constant((0, 0, *sizes)))

    def _columns(self, x: str) -> str:
        return self._op("Gather", self._op("Shape", x), self._constant(1))

    def _op(self, op: str, *inputs: str, **attributes: Any) -> str:
        output = f"t{len(self.nodes)}"
        self.nodes.append(Node(op, inputs, (output,), attributes))
        return output

    def _weight(self, weight: Weight) -> str:
        self.weights.append(weight)
        return weight.name

    def _constant(self, value: int | tuple[float, ...]) -> str:
        return self.constants.setdefault(value, f"c{len(self.constants)}")
