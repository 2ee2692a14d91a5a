"""Muon: momentum whose singular values are all brought close to one, and whose rows are then evened out.

`torch.optim.Muon` works in bfloat16, one matrix at a time, which on a CPU costs more than the rest of
the step. This one stacks the matrices of each size, and takes stacks of experts as they are.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from nas.training.device import product_dtype

MOMENTUM, ROW_MEMORY, WEIGHT_DECAY = 0.85, 0.95, 0.02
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
    """For hidden weights, stored as (outputs, inputs) or (experts, outputs, inputs).

    Each comes with the numbers of rows of the matrices that it joins, such as queries, keys and values.
    They are stepped apart, or the one with the largest gradient would take most of the step.
    """

    def __init__(self, weights: Iterable[tuple[Tensor, Sequence[int]]], lr: float) -> None:
        self._weights = list(weights)
        matrices = self._split(weight.detach() for weight, _ in self._weights)
        super().__init__([{"params": alike} for alike in matrices], {"lr": lr})

    def _split(self, tensors: Iterable[Tensor | None]) -> list[list[Tensor]]:
        """One tensor for each weight, as views of its matrices, grouped by size."""
        by_size = defaultdict(list)
        for tensor, (_, rows) in zip(tensors, self._weights, strict=True):
            assert tensor is not None
            for matrix in tensor.split_with_sizes(rows, -2):
                by_size[matrix.shape].append(matrix)
        return list(by_size.values())

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        grouped = self._split(weight.grad for weight, _ in self._weights)
        for group, alike in zip(self.param_groups, grouped, strict=True):
            matrices, rate = group["params"], group["lr"]
            gradients_NRC = torch.stack(alike).flatten(0, -3)
            state = self.state[matrices[0]]
            if not state:
                state["velocity"] = torch.zeros_like(gradients_NRC)
                state["row_squares"] = torch.zeros_like(gradients_NRC[..., :1])
            nesterov_NRC = gradients_NRC.lerp_(state["velocity"].lerp_(gradients_NRC, 1 - MOMENTUM), MOMENTUM)
            updates_NRC = _evened(orthogonalise(nesterov_NRC).contiguous(), state["row_squares"])
            outputs, inputs = updates_NRC.shape[1:]
            updates = updates_NRC.view(-1, *matrices[0].shape).unbind()
            torch._foreach_mul_(matrices, 1 - rate * WEIGHT_DECAY)
            torch._foreach_add_(matrices, updates, alpha=-rate * max(1, outputs / inputs) ** 0.5)


def _evened(updates_NRC: Tensor, recent_NR1: Tensor) -> Tensor:
    """Each row over its recent size, at the same size in all, so that no neuron is starved (NorMuon)."""
    squares_NR1 = torch.linalg.vector_norm(updates_NRC, dim=2, keepdim=True).square_()
    gains_NR1 = (recent_NR1.lerp_(squares_NR1, 1 - ROW_MEMORY) + 1e-20).reciprocal_()
    kept_N11 = squares_NR1.sum(1, keepdim=True) / (squares_NR1 * gains_NR1).sum(1, keepdim=True).add_(1e-20)
    return updates_NRC.mul_(gains_NR1.mul_(kept_N11).sqrt_())
