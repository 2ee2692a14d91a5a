"""A linear layer that has a matrix for each group of rows, as routed experts need in a graph.

It is one operator to the compiler, with an output whose size does not depend on the groups' sizes.
PyTorch's own `grouped_mm` compiles only in bfloat16, and only at sizes that are multiples of 8.
"""

import math
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from nas.model import cuda
from nas.model.cuda import KERNEL_MULTIPLE

# The limits of PyTorch's grouped kernel: Hopper and Blackwell data-centre GPUs, and one block's threads.
_FUSED_GENERATIONS, _FUSED_GROUPS = (9, 10), 1023


def has_grouped_kernel(device: torch.device, dtype: torch.dtype, groups: int) -> bool:
    """Whether one kernel takes all groups. If not, their sizes go to the host, so no CUDA graph works."""
    return (
        dtype == torch.bfloat16 and groups <= _FUSED_GROUPS and cuda.generation(device) in _FUSED_GENERATIONS
    )


def is_aligned(*sizes: int) -> bool:
    return all(size % KERNEL_MULTIPLE == 0 for size in sizes)


def aligned_linear(x_NI: Tensor, weight_GOI: Tensor, ends_G: Tensor, dtype: torch.dtype) -> Tensor:
    """`grouped_linear` in `dtype`, padded for the kernel. It suits training, which copies weights anyway."""
    outputs, inputs = weight_GOI.shape[1:]
    x_NI, weight_GOI = x_NI.to(dtype), weight_GOI.to(dtype)
    if not is_aligned(outputs, inputs):
        x_NI = F.pad(x_NI, (0, -inputs % KERNEL_MULTIPLE))
        weight_GOI = F.pad(weight_GOI, (0, -inputs % KERNEL_MULTIPLE, 0, -outputs % KERNEL_MULTIPLE))
    out_NO: Tensor = grouped_linear(x_NI, weight_GOI, ends_G)
    return out_NO[:, :outputs]


def _is_fused(x_NI: Tensor, groups: int, outputs: int) -> bool:
    return is_aligned(x_NI.size(1), outputs) and has_grouped_kernel(x_NI.device, x_NI.dtype, groups)


def _groups(ends_G: Tensor) -> list[tuple[int, slice]]:
    bounds = enumerate(pairwise([0, *ends_G.tolist()]))
    return [(group, slice(start, end)) for group, (start, end) in bounds if start < end]


def multiply_groups(x_NI: Tensor, weight_GOI: Tensor, ends_G: Tensor) -> Tensor:
    """Multiply the rows of each group, which ends before row `ends_G[group]`, by that group's matrix."""
    if _is_fused(x_NI, *weight_GOI.shape[:2]):
        return F.grouped_mm(x_NI.contiguous(), weight_GOI.mT, offs=ends_G)
    out_NO: Tensor = _empty_output(x_NI, weight_GOI, ends_G)
    for group, rows in _groups(ends_G):
        torch.mm(x_NI[rows], weight_GOI[group].T, out=out_NO[rows])
    return out_NO


def weight_gradient(grad_NO: Tensor, x_NI: Tensor, ends_G: Tensor) -> Tensor:
    if _is_fused(x_NI, len(ends_G), grad_NO.size(1)):
        grad_GOI = F.grouped_mm(grad_NO.contiguous().T, x_NI.contiguous(), offs=ends_G)
        # The kernel's output starts uninitialised, and a group with no rows may leave it so.
        return grad_GOI.masked_fill_((ends_G.diff(prepend=ends_G.new_zeros(1)) == 0)[:, None, None], 0)
    grad_GOI = torch.zeros_like(_empty_gradient(grad_NO, x_NI, ends_G))
    for group, rows in _groups(ends_G):
        torch.mm(grad_NO[rows].T, x_NI[rows], out=grad_GOI[group])
    return grad_GOI


grouped_linear = torch.library.custom_op("nas::grouped_linear", multiply_groups, mutates_args=())
_weight_gradient = torch.library.custom_op("nas::grouped_weight_gradient", weight_gradient, mutates_args=())


@grouped_linear.register_fake
def _empty_output(x_NI: Tensor, weight_GOI: Tensor, ends_G: Tensor) -> Tensor:
    return x_NI.new_empty(x_NI.size(0), weight_GOI.size(1))


@_weight_gradient.register_fake
def _empty_gradient(grad_NO: Tensor, x_NI: Tensor, ends_G: Tensor) -> Tensor:
    return x_NI.new_empty(ends_G.size(0), grad_NO.size(1), x_NI.size(1))


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad_NO: Tensor) -> tuple[Tensor, Tensor, None]:
    x_NI, weight_GOI, ends_G = ctx.saved_tensors
    return grouped_linear(grad_NO, weight_GOI.mT, ends_G), _weight_gradient(grad_NO, x_NI, ends_G), None


grouped_linear.register_autograd(_backward, setup_context=_save)


@register_flop_formula(torch.ops.nas.grouped_linear)
def _flops(x: torch.Size, weight: torch.Size, ends: torch.Size, **_: Any) -> int:
    return 2 * math.prod(x) * weight[1]
