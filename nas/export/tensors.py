"""A decoder's tensors, trained or fresh, under the names that transformers expects. One is made at a time."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from nas.errors import BadInput
from nas.model import Decoder
from nas.shape import Shape
from nas.shape.hf_export import INIT_STD

Tensors = Iterator[tuple[str, Tensor]]

_GPT2_NAMES = {
    "embedding": "wte",
    "positions": "wpe",
    "norm": "ln_f",
    "attention_norm": "ln_1",
    "attention.qkv": "attn.c_attn",
    "attention.out": "attn.c_proj",
    "ff_norm": "ln_2",
    "ff.up": "mlp.c_fc",
    "ff.down": "mlp.c_proj",
}
_LLAMA_NAMES = {
    "embedding": "embed_tokens",
    "norm": "norm",
    "attention_norm": "input_layernorm",
    "attention.out": "self_attn.o_proj",
    "attention.q_norm": "self_attn.q_norm",
    "attention.k_norm": "self_attn.k_norm",
    "ff_norm": "post_attention_layernorm",
}


def _sizes(shape: Shape) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        return {name: tuple(tensor.shape) for name, tensor in Decoder(shape).state_dict().items()}


def fresh(shape: Shape) -> Tensors:
    """GPT-2's initialisation, which shrinks what is added to the residual stream by the root of the depth."""
    generator = torch.Generator().manual_seed(0)
    for name, size in _sizes(shape).items():
        if len(size) == 1:
            yield name, torch.zeros(size) if name.endswith("bias") else torch.ones(size)
        else:
            residual = ".attention.out" in name or ".ff.down" in name
            std = INIT_STD / (2 * shape.depth) ** 0.5 if residual else INIT_STD
            yield name, torch.empty(size).normal_(std=std, generator=generator)


def trained(shape: Shape, weights: Mapping[str, Tensor]) -> Tensors:
    """The tensors of a `Decoder.state_dict()`, which is first checked against the shape."""
    sizes = _sizes(shape)
    for name in sizes | dict(weights):
        found = tuple(weights[name].shape) if name in weights else None
        if found != sizes.get(name):
            raise BadInput(
                f"the weights belong to another shape: for {name} they have {found or 'nothing'}, "
                f"where this one has {sizes.get(name, 'nothing')}"
            )
    return ((name, weights[name].detach().to("cpu", torch.float32)) for name in sizes)


def renamed(shape: Shape, tensors: Iterable[tuple[str, Tensor]]) -> Tensors:
    """The same values in the layout of published checkpoints, which serving stacks read too."""
    for name, tensor in tensors:
        if name == "head.weight":
            yield "lm_head.weight", tensor
        elif not shape.stock:
            yield f"model.{name}", tensor
        else:
            index, local = name.split(".", 2)[1:] if name.startswith("blocks.") else (None, name)
            if shape.family == "gpt2":
                module, kind = local.rsplit(".", 1)
                prefix = "transformer" if index is None else f"transformer.h.{index}"
                # GPT-2 keeps its layers' matrices as (in, out).
                yield f"{prefix}.{_GPT2_NAMES[module]}.{kind}", tensor if index is None else tensor.t()
            else:
                prefix = "model" if index is None else f"model.layers.{index}"
                yield from ((f"{prefix}.{new}", part) for new, part in _llama_parts(shape, local, tensor))


def _llama_parts(shape: Shape, name: str, tensor: Tensor) -> Tensors:
    layer = shape.layers[0]
    mixtral = shape.stock_type == "mixtral"
    mlp = "block_sparse_moe" if mixtral else "mlp"
    gate, up, down = ("w1", "w3", "w2") if mixtral else ("gate_proj", "up_proj", "down_proj")
    module, kind = name.rsplit(".", 1)
    if module == "attention.qkv":
        rows = [heads * layer.head_dim for heads in (layer.heads, layer.kv_heads)]
        parts = tensor.tensor_split([rows[0], sum(rows)])
        yield from zip((f"self_attn.{letter}_proj.{kind}" for letter in "qkv"), parts, strict=True)
    elif module == "ff.router":
        yield f"{mlp}.gate.weight", tensor
    elif name.startswith(("ff.up", "ff.down")):
        names = (gate, up) if name.startswith("ff.up") else (down,)
        for expert, matrix in enumerate(tensor if layer.experts > 1 else [tensor]):
            owner = f"{mlp}.experts.{expert}" if layer.experts > 1 else mlp
            yield from zip((f"{owner}.{new}.weight" for new in names), matrix.chunk(len(names)), strict=True)
    else:
        yield f"{_LLAMA_NAMES[module]}.{kind}", tensor
