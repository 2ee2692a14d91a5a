"""Muon: momentum whose singular values are all brought close to one.

`torch.optim.Muon` works in bfloat16, one matrix at a time, which on a CPU costs more than the rest of
the step. This one stacks the matrices of each size, and takes stacks of experts as they are.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from nas.training.machine import product_dtype

MOMENTUM, WEIGHT_DECAY = 0.85, 0.02
ITERATIONS = 5


def orthogonalise(x_NRC: Tensor) -> Tensor:
    """The quintic Newton-Schulz iteration, on each matrix of a stack."""
    if x_NRC.size(1) > x_NRC.size(2):
        return orthogonalise(x_NRC.mT).mT
    size_N11 = torch.linalg.vector_norm(x_NRC, dim=(1, 2), keepdim=True).clamp_min(1e-12)
    x: Tensor = (x_NRC / size_N11).to(product_dtype(x_NRC.device))
    for _ in range(ITERATIONS):
        gram = x.bmm(x.mT)
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x.to(x_NRC.dtype)


class Muon(torch.optim.Optimizer):
    """For hidden matrices, stored as (outputs, inputs) or (experts, outputs, inputs)."""

    def __init__(self, weights: Iterable[Tensor], lr: float) -> None:
        by_size = defaultdict(list)
        for weight in weights:
            by_size[weight.shape].append(weight)
        super().__init__([{"params": alike} for alike in by_size.values()], {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights, rate = group["params"], group["lr"]
            gradients = torch.stack([weight.grad for weight in weights])
            state = self.state[weights[0]]
            if not state:
                state["velocity"] = torch.zeros_like(gradients)
            nesterov = gradients.lerp_(state["velocity"].lerp_(gradients, 1 - MOMENTUM), MOMENTUM)
            updates = orthogonalise(nesterov.flatten(0, -3)).reshape(nesterov.shape).contiguous()
            outputs, inputs = updates.shape[-2:]
            torch._foreach_mul_(weights, 1 - rate * WEIGHT_DECAY)
            torch._foreach_add_(weights, updates.unbind(), alpha=-rate * max(1, outputs / inputs) ** 0.5)
