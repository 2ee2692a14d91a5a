"""Muon: momentum whose singular values are all brought close to one.

`torch.optim.Muon` works in bfloat16, one matrix at a time, which on a CPU costs more than the rest of
the step. This one stacks the matrices of each size, and takes stacks of experts as they are.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_POLYNOMIALS = [(3.4445, -4.7750, 2.0315)] * 5


def orthogonalise(x_NRC: Tensor) -> Tensor:
    """Newton-Schulz iteration on each matrix of a stack."""
    if x_NRC.size(1) > x_NRC.size(2):
        return orthogonalise(x_NRC.mT).mT
    x = x_NRC / torch.linalg.vector_norm(x_NRC, dim=(1, 2), keepdim=True).clamp_min(1e-12)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
    for a, b, c in _POLYNOMIALS:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(x_NRC.dtype)


class Muon(torch.optim.Optimizer):
    """For hidden matrices, stored as (outputs, inputs) or (experts, outputs, inputs)."""

    def __init__(self, groups: Iterable[dict[str, Any]], momentum: float, weight_decay: float) -> None:
        alike = defaultdict(list)
        for group in groups:
            for weight in group["params"]:
                alike[weight.shape, group["lr"]].append(weight)
        stacks = [{"params": weights, "lr": lr} for (_, lr), weights in alike.items()]
        super().__init__(stacks, {"momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights, momentum = group["params"], group["momentum"]
            gradients = torch.stack([weight.grad for weight in weights])
            state = self.state[weights[0]]
            if not state:
                state["velocity"] = torch.zeros_like(gradients)
            velocity = state["velocity"].lerp_(gradients, 1 - momentum)
            nesterov = gradients.lerp_(velocity, momentum)
            updates = orthogonalise(nesterov.flatten(0, -3)).reshape(nesterov.shape)
            outputs, inputs = nesterov.shape[-2:]
            rate = group["lr"] * max(1, outputs / inputs) ** 0.5
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_add_(weights, updates.unbind(), alpha=-rate)
