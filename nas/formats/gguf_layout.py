"""How llama.cpp stores a shape: its architecture, its tensors, their types, and the size of the file."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from nas.formats.weights import round_up
from nas.shape import Layer, Shape
from nas.units import format_quantity

# Each type's values and bytes per block. A row holds whole blocks.
BLOCKS = {
    "F32": (1, 4),
    "F16": (1, 2),
    "BF16": (1, 2),
    "Q8_0": (32, 34),
    "Q5_1": (32, 24),
    "Q5_0": (32, 22),
    "Q4_0": (32, 18),
    "Q6_K": (256, 210),
    "Q5_K": (256, 176),
    "Q4_K": (256, 144),
}
# The type of most matrices under each of llama-quantize's mixtures.
QUANTS = {
    "f32": "F32",
    "f16": "F16",
    "bf16": "BF16",
    "q8_0": "Q8_0",
    "q6_k": "Q6_K",
    "q5_k_m": "Q5_K",
    "q4_k_m": "Q4_K",
    "q4_0": "Q4_0",
}
_FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_MAX_LAYERS, _MAX_EXPERTS = 512, 1024
_ALIGNMENT = 32
_HEADER_BYTES = 900
# A token with its type and its merge. GPT-2's, SmolLM2's and Qwen's take 35 to 39 bytes; a byte takes 14.
_TOKEN_BYTES, _BYTE_TOKEN_BYTES = 36, 14


class Tensor(NamedTuple):
    """A tensor of the file, which is `size[-2]` rows of the Decoder's `source`, from row `first` on."""

    name: str
    source: str
    size: tuple[int, ...]
    first: int = 0

    @property
    def kind(self) -> str:
        """Such as `attn_q`: the name without its layer and suffix."""
        return self.name.split(".")[-2]


def objection(shape: Shape, context: int) -> str | None:
    """Why none of llama.cpp's architectures is this shape at this context, or None if one is."""
    layers, first = shape.layers, shape.layers[0]
    if set(shape.widths) != {shape.d_model}:
        return "it has no architecture for varying widths"
    if shape.depth > _MAX_LAYERS or first.experts > _MAX_EXPERTS:
        return f"it holds at most {_MAX_LAYERS} layers and {_MAX_EXPERTS:,} experts"
    if any(layer.cached_tokens(context) < context for layer in layers):
        return "its architectures for these layers have no sliding window"
    if len({(layer.head_dim, layer.experts, layer.active_experts) for layer in layers}) > 1:
        return "all layers need the same head size and experts"
    if shape.family == "gpt2" and (_varies(shape) or first.heads * first.head_dim != first.width):
        return "a gpt2 shape needs equal layers, whose heads fill the width"
    if _varies(shape) and first.experts > 1:
        return "layers of experts need the same d_ff and heads"
    if _varies(shape) and shape.qk_norm and (shape.qkv_bias or not shape.tied):
        return "with qk_norm, per-layer sizes need tied embeddings and no qkv_bias"
    return None


def _varies(shape: Shape) -> bool:
    return len({(layer.d_ff, layer.heads, layer.kv_heads) for layer in shape.layers}) > 1


def architecture(shape: Shape) -> str:
    """Of a shape with no objection. `deci` and `openelm` are `llama` and `qwen3` with per-layer sizes."""
    first = shape.layers[0]
    if shape.family == "gpt2":
        return "gpt2"
    if _varies(shape):
        return "openelm" if shape.qk_norm else "deci"
    if shape.qk_norm:
        return "qwen3moe" if first.experts > 1 else "qwen3"
    fills_width = first.heads * first.head_dim == first.width
    return "qwen2" if shape.qkv_bias and first.experts == 1 and fills_width else "llama"


def tensors(shape: Shape, quant: str, layers: Iterable[int] | None = None) -> Iterator[tuple[Tensor, str]]:
    """Each tensor, with the type that llama-quantize gives it. `layers` are the only ones to list."""
    for tensor, wanted in _wanted_types(shape, quant, layers):
        options = (wanted, _FALLBACKS.get(wanted, wanted), "F16")
        yield tensor, next(option for option in options if tensor.size[-1] % BLOCKS[option][0] == 0)


def _wanted_types(
    shape: Shape, quant: str, layers: Iterable[int] | None = None
) -> Iterator[tuple[Tensor, str]]:
    """Each tensor, with the type that it has if its rows hold whole blocks."""
    usual, width, arch = QUANTS[quant], shape.d_model, architecture(shape)
    output = "Q6_K" if usual.startswith(("Q4", "Q5")) else usual
    yield (
        Tensor("token_embd.weight", "embedding.weight", (shape.vocab, width)),
        (output if shape.tied else usual),
    )
    if shape.positions:
        yield Tensor("position_embd.weight", "positions.weight", (shape.positions, width)), "F32"
    for index in range(shape.depth) if layers is None else layers:
        for tensor in _layer_tensors(shape, arch, shape.layers[index]):
            named = Tensor(f"blk.{index}.{tensor.name}", f"blocks.{index}.{tensor.source}", *tensor[2:])
            is_matrix = len(tensor.size) > 1 and tensor.kind != "ffn_gate_inp"
            yield named, _matrix_type(shape, arch, quant, tensor.kind, index) if is_matrix else "F32"
    for tensor in _norm("output_norm", "norm", width, arch == "gpt2"):
        yield tensor, "F32"
    if not shape.tied:
        yield Tensor("output.weight", "head.weight", (shape.vocab, width)), output


def _layer_tensors(shape: Shape, arch: str, layer: Layer) -> Iterator[Tensor]:
    gpt2, width, d_ff = arch == "gpt2", layer.width, layer.d_ff
    queries, keys = layer.heads * layer.head_dim, layer.kv_heads * layer.head_dim
    qkv = {"attn_q": queries, "attn_k": keys, "attn_v": keys}
    if arch in ("gpt2", "openelm"):
        qkv = {"attn_qkv": queries + 2 * keys}
    yield from _norm("attn_norm", "attention_norm", width, gpt2)
    yield from _linear(qkv, "attention.qkv", width, gpt2 or shape.qkv_bias)
    yield from _linear({"attn_output": width}, "attention.out", queries, gpt2)
    if shape.qk_norm:
        yield from _norm("attn_q_norm", "attention.q_norm", layer.head_dim, False)
        yield from _norm("attn_k_norm", "attention.k_norm", layer.head_dim, False)
    yield from _norm("ffn_norm", "ff_norm", width, gpt2)
    if layer.experts == 1:
        yield from _linear(
            {"ffn_up": d_ff} if gpt2 else {"ffn_gate": d_ff, "ffn_up": d_ff}, "ff.up", width, gpt2
        )
        yield from _linear({"ffn_down": width}, "ff.down", d_ff, gpt2)
    else:
        yield from _linear({"ffn_gate_inp": layer.experts}, "ff.router", width, False)
        yield Tensor("ffn_gate_exps.weight", "ff.up", (layer.experts, d_ff, width))
        yield Tensor("ffn_up_exps.weight", "ff.up", (layer.experts, d_ff, width), first=d_ff)
        yield Tensor("ffn_down_exps.weight", "ff.down", (layer.experts, width, d_ff))


def _norm(name: str, source: str, size: int, bias: bool) -> Iterator[Tensor]:
    for suffix in ("weight", "bias") if bias else ("weight",):
        yield Tensor(f"{name}.{suffix}", f"{source}.{suffix}", (size,))


def _linear(pieces: dict[str, int], source: str, inputs: int, bias: bool) -> Iterator[Tensor]:
    """A matrix of the Decoder, split into pieces of so many rows."""
    for suffix in ("weight", "bias") if bias else ("weight",):
        first = 0
        for name, rows in pieces.items():
            size = (rows, inputs) if suffix == "weight" else (rows,)
            yield Tensor(f"{name}.{suffix}", f"{source}.{suffix}", size, first)
            first += rows


def _matrix_type(shape: Shape, arch: str, quant: str, kind: str, index: int) -> str:
    """llama-quantize spends more bits on some matrices. Two of its rules are meant for well-known models."""
    usual, depth, first = QUANTS[quant], shape.depth, shape.layers[0]
    if BLOCKS[usual][0] == 1:
        return usual
    is_value = kind in ("attn_v", "attn_qkv")
    if first.experts == 8:  # as in Mixtral
        if is_value or kind == "attn_k":
            return "Q8_0"
        if kind == "attn_output" and usual == "Q4_K":
            return "Q5_K"
    if quant.endswith("_k_m") and _is_sensitive(index, depth) and (is_value or kind.startswith("ffn_down")):
        return "Q6_K"
    like_70b = depth == 80 and (
        arch in ("qwen2", "deci") or (arch == "llama" and first.heads > first.kv_heads)
    )
    return "Q5_K" if is_value and like_70b and usual == "Q4_K" else usual


def _is_sensitive(index: int, depth: int) -> bool:
    return index < depth // 8 or index >= 7 * depth // 8 or (index - depth // 8) % 3 == 2


def stored_bytes(values: int, kind: str) -> int:
    count, size = BLOCKS[kind]
    return values // count * size


class _Sizes(NamedTuple):
    file: int
    layers: int
    unembedding: int


@lru_cache(maxsize=1024)  # the cost model asks for each shape many times
def _sizes(shape: Shape, quant: str) -> _Sizes:
    file = (
        _HEADER_BYTES + _BYTE_TOKEN_BYTES * min(shape.vocab, 256) + _TOKEN_BYTES * max(shape.vocab - 256, 0)
    )
    # Of the layers whose tensors have the same types, sizes and lengths of name, only the first is listed.
    firsts: dict[object, int] = {}
    copies = Counter(
        firsts.setdefault((layer, _is_sensitive(index, shape.depth), len(str(index))), index)
        for index, layer in enumerate(shape.layers)
    )
    layers = unembedding = 0
    for tensor, kind in tensors(shape, quant, copies):
        size, in_layer = stored_bytes(math.prod(tensor.size), kind), tensor.name.startswith("blk.")
        count = copies[int(tensor.name.split(".")[1])] if in_layer else 1
        entry = 24 + len(tensor.name) + 8 * len(tensor.size)  # in the file's index
        file += count * (entry + round_up(size, _ALIGNMENT))
        if in_layer:
            layers += count * size
        elif tensor.source in ("embedding.weight", "head.weight"):  # the head comes last, if there is one
            unembedding = size
    return _Sizes(file, layers, unembedding)


def file_bytes(shape: Shape, quant: str) -> int:
    """With a tokenizer of the usual size for the vocabulary."""
    return _sizes(shape, quant).file


def bytes_per_weight(shape: Shape, quant: str) -> tuple[float, float]:
    """In the layers, and in the unembedding."""
    sizes = _sizes(shape, quant)
    return sizes.layers / shape.params.non_embedding, sizes.unembedding / shape.vocab / shape.d_model


def fallback_notes(shape: Shape, quant: str) -> Iterator[str]:
    """What is lost to rows that do not hold whole blocks, if anything."""
    layouts = zip(tensors(shape, quant), _wanted_types(shape, quant), strict=True)
    fallen = [(tensor, kind, wanted) for (tensor, kind), (_, wanted) in layouts if kind != wanted]
    if not fallen:
        return
    values, wasted = 0, 0
    for tensor, kind, wanted in fallen:
        count = math.prod(tensor.size)
        values, wasted = values + count, wasted + stored_bytes(count, kind) - stored_bytes(count, wanted)
    rows = " and ".join(f"{length:,}" for length in sorted({tensor.size[-1] for tensor, _, _ in fallen})[:3])
    block = max(BLOCKS[wanted][0] for _, _, wanted in fallen)
    types = ", ".join(sorted({kind for _, kind, _ in fallen}))
    yield (
        f"Rows of {rows} weights are not multiples of {block}, so {values / shape.params.total:.0%} of the "
        f"weights fall back to wider types ({types}). That wastes {format_quantity(wasted, 'bytes')}, "
        f"{wasted / file_bytes(shape, quant):.0%} of the file, and slows decoding, which reads every byte."
    )
