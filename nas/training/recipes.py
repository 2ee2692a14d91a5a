"""The recipes: initial weights, optimisers and the learning-rate schedule, the same for every shape.

The model has no multipliers, so those of CompleteP are folded into the rates: AdamW's fall with a
matrix's inputs, and also with depth where it writes to the residual stream. Muon's steps have the
same spectral size at any width, and need no such rule.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer

from nas.arguments import checked
from nas.model import Decoder
from nas.model.roles import Kind, parameter_roles
from nas.settings import Proxy
from nas.shape import Shape
from nas.training.costs import NEWTON_SCHULZ_STEPS
from nas.training.device import fitting_in_memory, product_dtype, using_threads

MUON_RATE, MOMENTUM, ROW_MEMORY, WEIGHT_DECAY = 0.03, 0.85, 0.95, 0.02
# Small queries and keys make attention nearly uniform at first, with no random pattern to unlearn.
QUERY_KEY_SCALE = 0.3
# AdamW's rates. Those of the second table are divided by the number of inputs.
RATES: dict[Kind, float] = {"embedding": 0.075, "gain": 0.02, "bias": 0.02}
RATES_OVER_INPUTS: dict[Kind, float] = {
    "input": 0.25,
    "output": 0.25,
    "router": 0.25,
    "head": 1.2,
    "tied_gain": 0.5,
}
BASE_DEPTH = 4
# Far below any gradient, so that it needs no rule for width and depth.
ADAM_EPSILON = 1e-12
MAX_GRAD_NORM = 0.25
# In steps, not as a share of the run, so that a short run is the start of a long one.
WARM_UP_STEPS = 8


@checked
def new_model(shape: Shape, proxy: Proxy, seed: int) -> Decoder:
    """A model ready to train, on `proxy.device`. Each of its layers starts as the identity."""
    generator = torch.Generator().manual_seed(seed % 2**64)
    with using_threads(proxy.threads), fitting_in_memory(shape), torch.no_grad():
        with torch.device("meta"):
            model = Decoder(shape)
        roles = parameter_roles(model)
        for name, weight in model.to_empty(device=proxy.device).named_parameters():
            role, inputs = roles[name], weight.size(-1)
            match role.kind:
                case "embedding":
                    _fill_orthogonal(weight, 1.0, generator)
                case "input" | "router":
                    _fill_orthogonal(weight, inputs**-0.5, generator)
                case "head":
                    _fill_orthogonal(weight, 4 / inputs, generator)
                case "gain":
                    weight.fill_(1)
                case "output" | "tied_gain" | "bias":
                    weight.zero_()
            weight[: role.query_key_rows] *= QUERY_KEY_SCALE
    return model


def _fill_orthogonal(weight: Tensor, rms: float, generator: torch.Generator) -> None:
    """Orthogonal matrices differ less from seed to seed than Gaussian ones, and so do their losses."""
    wide = weight.size(-1) > weight.size(-2)
    tall = weight.mT if wide else weight
    basis, triangle = torch.linalg.qr(torch.randn(tall.shape, generator=generator).to(weight.device))
    signs = triangle.diagonal(dim1=-2, dim2=-1).sign()  # QR's own choice of signs is not random
    tall.copy_(basis * signs[..., None, :] * (rms * tall.size(-2) ** 0.5))


def optimizers_for(model: Decoder, proxy: Proxy) -> list[Optimizer]:
    hidden: list[tuple[Tensor, Sequence[int]]] = []
    by_rate: defaultdict[float, list[Tensor]] = defaultdict(list)
    for weight, role in zip(model.parameters(), parameter_roles(model).values(), strict=True):
        if proxy.recipe == "muon" and role.kind in ("input", "output"):
            hidden.append((weight, role.rows or [weight.size(-2)]))
        elif role.kind in RATES:
            by_rate[RATES[role.kind]].append(weight)
        else:
            branch = BASE_DEPTH / model.shape.depth if role.kind == "output" else 1
            by_rate[RATES_OVER_INPUTS[role.kind] / weight.size(-1) * branch].append(weight)
    groups = [{"params": weights, "lr": rate * proxy.lr_scale} for rate, weights in by_rate.items()]
    adam = AdamW(groups, betas=(0.9, 0.95), eps=ADAM_EPSILON, weight_decay=0, fused=True)
    return [adam, Muon(hidden, MUON_RATE * proxy.lr_scale)] if hidden else [adam]


def steady_steps(steps: int) -> int:
    """How many steps come before the decay. They are the same in every longer run."""
    return steps // 2


def schedule(step: int, steps: int) -> float:
    """The share of the peak learning rate at a step, counted from 0."""
    return min(1, (step + 1) / WARM_UP_STEPS) * min(1, (steps - step) / (steps - steady_steps(steps)))


def orthogonalise(x_NRC: Tensor) -> Tensor:
    """The quintic Newton-Schulz iteration, on each matrix of a stack."""
    if x_NRC.size(1) > x_NRC.size(2):
        return orthogonalise(x_NRC.mT).mT
    size_N11 = torch.linalg.vector_norm(x_NRC, dim=(1, 2), keepdim=True).clamp_min(1e-12)
    x: Tensor = (x_NRC / size_N11).to(product_dtype(x_NRC.device))
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x.bmm(x.mT)
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x.to(x_NRC.dtype)


class Muon(torch.optim.Optimizer):
    """Orthogonalised momentum for hidden weights, stored as ([experts,] outputs, inputs).

    Each weight comes with the rows of the matrices that it joins, such as queries, keys and values. They
    are updated separately, or the one with the largest gradient would take most of the step.
    `torch.optim.Muon` works in bfloat16, one matrix at a time, which on a CPU costs more than the rest of
    the step. This one stacks the matrices of each size.
    """

    def __init__(self, weights: Iterable[tuple[Tensor, Sequence[int]]], lr: float) -> None:
        self._weights = list(weights)
        matrices = self._split(weight.detach() for weight, _ in self._weights)
        super().__init__([{"params": same_size} for same_size in matrices], {"lr": lr})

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
        for group, same_size in zip(self.param_groups, grouped, strict=True):
            matrices, rate = group["params"], group["lr"]
            gradients_NRC = torch.stack(same_size).flatten(0, -3)
            state = self.state[matrices[0]]
            if not state:
                state["velocity"] = torch.zeros_like(gradients_NRC)
                state["row_squares"] = torch.zeros_like(gradients_NRC[..., :1])
            nesterov_NRC = gradients_NRC.lerp_(state["velocity"].lerp_(gradients_NRC, 1 - MOMENTUM), MOMENTUM)
            updates_NRC = _normalise_rows(orthogonalise(nesterov_NRC).contiguous(), state["row_squares"])
            outputs, inputs = updates_NRC.shape[1:]
            size = -rate * max(1, outputs / inputs) ** 0.5
            if isinstance(size, Tensor):  # as in a CUDA graph; an `alpha` would be read on the host
                updates_NRC, size = updates_NRC.mul_(size), 1
            torch._foreach_mul_(matrices, 1 - rate * WEIGHT_DECAY)
            torch._foreach_add_(matrices, updates_NRC.view(-1, *matrices[0].shape).unbind(), alpha=size)


def _normalise_rows(updates_NRC: Tensor, recent_NR1: Tensor) -> Tensor:
    """Divide each row by its running norm, and restore the matrix's norm (NorMuon)."""
    squares_NR1 = torch.linalg.vector_norm(updates_NRC, dim=2, keepdim=True).square_()
    gains_NR1 = (recent_NR1.lerp_(squares_NR1, 1 - ROW_MEMORY) + 1e-20).reciprocal_()
    kept_N11 = squares_NR1.sum(1, keepdim=True) / (squares_NR1 * gains_NR1).sum(1, keepdim=True).add_(1e-20)
    return updates_NRC.mul_(gains_NR1.mul_(kept_N11).sqrt_())
