"""A decoder's tensors, trained or fresh, under the names that transformers expects, made one at a time."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from nas.errors import BadInput
from nas.model import Decoder
from nas.model.roles import parameter_roles
from nas.shape import Layer, Shape
from nas.shape.families import CUSTOM
from nas.shape.families.base import ImportedFamily
from nas.shape.huggingface import INIT_STD

Tensors = Iterator[tuple[str, Tensor]]


def _meta_model(shape: Shape) -> Decoder:
    with torch.device("meta"):
        return Decoder(shape)


def fresh(shape: Shape) -> Tensors:
    """GPT-2's initialisation, which shrinks what is added to the residual stream by the root of the depth."""
    generator, model = torch.Generator().manual_seed(0), _meta_model(shape)
    for name, role in parameter_roles(model).items():
        size = model.get_parameter(name).shape
        if role.kind == "bias" or len(size) == 1:
            yield name, torch.zeros(size) if role.kind == "bias" else torch.ones(size)
        else:
            std = INIT_STD / (2 * shape.depth) ** 0.5 if role.kind == "output" else INIT_STD
            yield name, torch.empty(size).normal_(std=std, generator=generator)


def trained(shape: Shape, weights: Mapping[str, Tensor]) -> Tensors:
    """The tensors of a `Decoder.state_dict()`, which is first checked against the shape."""
    sizes = {name: tuple(weight.shape) for name, weight in _meta_model(shape).named_parameters()}
    for name in sizes | dict(weights):
        found = tuple(weights[name].shape) if name in weights else None
        if found != sizes.get(name):
            raise BadInput(
                f"the weights belong to another shape: for {name} they have {found or 'nothing'}, "
                f"where this one has {sizes.get(name, 'nothing')}"
            )
    return ((name, weights[name].detach().to("cpu", torch.float32)) for name in sizes)


def renamed(shape: Shape, tensors: Iterable[tuple[str, Tensor]], family: ImportedFamily) -> Tensors:
    """The same values in the layout of the family's published checkpoints, which serving stacks read too."""
    roles = parameter_roles(_meta_model(shape))
    for name, tensor in tensors:
        if name == "head.weight":
            yield f"{family.head_name}.weight", tensor
        elif family is CUSTOM:
            yield f"model.{name}", tensor
        else:
            role = roles[name.replace(".bias", ".weight")]  # a bias is split as its matrix is
            stored = tensor - family.gain_offset if role.kind.endswith("gain") else tensor
            yield from _stock_tensors(family, shape, name, stored, role.rows)
    for index, layer in enumerate(shape.layers):
        for name, size in family.extra_tensors(layer):
            yield f"{family.layer_prefix}.{index}.{name}", torch.zeros(size)


def _stock_tensors(
    family: ImportedFamily, shape: Shape, name: str, tensor: Tensor, rows: tuple[int, ...]
) -> Tensors:
    """One of the Decoder's tensors, split into its experts and the pieces that the family stores apart."""
    prefix, layer = "", shape.layers[0]
    if name.startswith("blocks."):
        _, index, name = name.split(".", 2)
        prefix, layer = f"{family.layer_prefix}.{index}.", shape.layers[int(index)]
        tensor = tensor.t() if family.transposed else tensor
    if name == "attention.kv_up.weight":
        tensor = _by_head(tensor, rows, layer)
    suffix = next((suffix for suffix in (".weight", ".bias") if name.endswith(suffix)), "")
    targets = family.tensor_names[f"{name}.experts" if tensor.ndim == 3 else name.removesuffix(suffix)]
    is_split = "{expert}" in targets[0]
    if is_split:
        suffix = ".weight"
    elif tensor.ndim == 3:
        tensor = tensor.mT
    for expert, matrix in enumerate(tensor if is_split else [tensor]):
        pieces = matrix.split_with_sizes(rows) if len(targets) > 1 else [matrix]
        for target, piece in zip(targets, pieces, strict=True):
            yield (
                prefix + target.format(expert=expert, queries="q_a" if layer.q_rank else "q") + suffix,
                piece,
            )


def _by_head(matrix: Tensor, rows: tuple[int, ...], layer: Layer) -> Tensor:
    """Each head's rows together, in place of all the keys' and then all the values'."""
    pieces = [piece.view(layer.heads, -1, piece.size(1)) for piece in matrix.split_with_sizes(rows)]
    return torch.cat(pieces, 1).flatten(0, 1)
