"""A linear layer that has a matrix for each group of rows, as routed experts need in a compiled graph.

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

# The limits of PyTorch's grouped kernel: Hopper and Blackwell data-centre GPUs, and rows of 16 bytes.
_FUSED_GENERATIONS, _FUSED_MULTIPLE, _FUSED_GROUPS = (9, 10), 8, 1023


def has_fused_kernel(weight_GOI: Tensor) -> bool:
    """Whether one kernel takes all groups. If not, their sizes go to the host, so no CUDA graph works."""
    if not (weight_GOI.is_cuda and torch.version.cuda and weight_GOI.dtype == torch.bfloat16):
        return False
    groups, outputs, inputs = weight_GOI.shape
    fits = groups <= _FUSED_GROUPS and outputs % _FUSED_MULTIPLE == inputs % _FUSED_MULTIPLE == 0
    return fits and torch.cuda.get_device_capability(weight_GOI.device)[0] in _FUSED_GENERATIONS


def multiply_groups(x_NI: Tensor, weight_GOI: Tensor, ends_G: Tensor) -> Tensor:
    """Multiply the rows of each group, which ends before row `ends_G[group]`, by that group's matrix."""
    if has_fused_kernel(weight_GOI):
        return F.grouped_mm(x_NI, weight_GOI.mT, offs=ends_G)
    out_NO: Tensor = _empty_output(x_NI, weight_GOI, ends_G)
    for group, (start, end) in enumerate(pairwise([0, *ends_G.tolist()])):
        if start < end:
            torch.mm(x_NI[start:end], weight_GOI[group].T, out=out_NO[start:end])
    return out_NO


grouped_linear = torch.library.custom_op("nas::grouped_linear", multiply_groups, mutates_args=())


@grouped_linear.register_fake
def _empty_output(x_NI: Tensor, weight_GOI: Tensor, ends_G: Tensor) -> Tensor:
    return x_NI.new_empty(x_NI.size(0), weight_GOI.size(1))


@register_flop_formula(torch.ops.nas.grouped_linear)
def _flops(x: torch.Size, weight: torch.Size, ends: torch.Size, **_: Any) -> int:
    return 2 * math.prod(x) * weight[1]
