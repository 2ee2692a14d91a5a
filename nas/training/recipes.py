"""How each weight starts and how fast it learns, by rules that suit every width and depth alike.

The model has no multipliers, so those of CompleteP are folded into the rates: AdamW's fall with a
matrix's inputs, and also with depth where it writes to the residual stream. Muon's steps have the
same spectral size at any width, and need no such rule.
"""

from collections import defaultdict
from typing import Literal

import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer

from nas.model import Decoder
from nas.settings import Proxy
from nas.shape import Shape
from nas.training.device import fitting_in_memory, using_threads
from nas.training.muon import Muon

Role = Literal["embedding", "input", "output", "router", "head", "tied_gain", "gain", "bias"]

MUON_RATE = 0.03
# Attention starts out nearly even, and so has no random pattern to unlearn.
QUERY_KEY_SCALE = 0.3
# AdamW's rates. Those of the second table are divided by the number of inputs.
RATES: dict[Role, float] = {"embedding": 0.075, "gain": 0.02, "bias": 0.02}
RATES_OVER_INPUTS: dict[Role, float] = {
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


def _role(name: str, tied: bool) -> Role:
    parts = name.split(".")
    if parts[-1] == "bias":
        return "bias"
    if "norm" in name:
        # A tied embedding is too large to be a head as it is, so the last gain takes on the head's scale.
        return "tied_gain" if tied and name == "norm.weight" else "gain"
    if parts[0] != "blocks":
        return "head" if parts[0] == "head" else "embedding"
    return "router" if "router" in parts else "output" if {"out", "down"} & set(parts) else "input"


def new_model(shape: Shape, proxy: Proxy, seed: int) -> Decoder:
    """A model ready to train, on `proxy.device`. Each of its layers starts as the identity."""
    generator = torch.Generator().manual_seed(seed % 2**64)
    with using_threads(proxy.threads), fitting_in_memory(shape), torch.no_grad():
        with torch.device("meta"):
            model = Decoder(shape)
        for name, weight in model.to_empty(device=proxy.device).named_parameters():
            inputs = weight.size(-1)
            match _role(name, shape.tied):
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
            if name.endswith("qkv.weight"):
                weight[: sum(_joined_rows(shape, name, weight)[:2])] *= QUERY_KEY_SCALE
    return model


def _fill_orthogonal(weight: Tensor, rms: float, generator: torch.Generator) -> None:
    """Orthogonal matrices differ less from seed to seed than Gaussian ones, and so do their losses."""
    wide = weight.size(-1) > weight.size(-2)
    tall = weight.mT if wide else weight
    basis, triangle = torch.linalg.qr(torch.randn(tall.shape, generator=generator).to(weight.device))
    signs = triangle.diagonal(dim1=-2, dim2=-1).sign()  # QR's own choice of signs is not random
    tall.copy_(basis * signs[..., None, :] * (rms * tall.size(-2) ** 0.5))


def _joined_rows(shape: Shape, name: str, weight: Tensor) -> list[int]:
    """The rows of each matrix that a block's weight holds."""
    _, index, *parts = name.split(".")
    layer = shape.layers[int(index)]
    if "qkv" in parts:
        return [heads * layer.head_dim for heads in (layer.heads, layer.kv_heads, layer.kv_heads)]
    return [layer.d_ff] * (weight.size(-2) // layer.d_ff) if "up" in parts else [weight.size(-2)]


def optimizers_for(model: Decoder, proxy: Proxy) -> list[Optimizer]:
    hidden: list[tuple[Tensor, list[int]]] = []
    by_rate: defaultdict[float, list[Tensor]] = defaultdict(list)
    for name, weight in model.named_parameters():
        role = _role(name, model.shape.tied)
        if proxy.recipe == "muon" and role in ("input", "output"):
            hidden.append((weight, _joined_rows(model.shape, name, weight)))
        elif role in RATES:
            by_rate[RATES[role]].append(weight)
        else:
            branch = BASE_DEPTH / model.shape.depth if role == "output" else 1
            by_rate[RATES_OVER_INPUTS[role] / weight.size(-1) * branch].append(weight)
    groups = [{"params": weights, "lr": rate * proxy.lr_scale} for rate, weights in by_rate.items()]
    adam = AdamW(groups, betas=(0.9, 0.95), eps=ADAM_EPSILON, weight_decay=0, fused=True)
    return [adam, Muon(hidden, MUON_RATE * proxy.lr_scale)] if hidden else [adam]


def steady_steps(steps: int) -> int:
    """How many steps come before the decay. They are the same in every longer run."""
    return steps // 2


def schedule(step: int, steps: int) -> float:
    """The share of the peak learning rate at a step, counted from 0."""
    return min(1, (step + 1) / WARM_UP_STEPS) * min(1, (steps - step) / (steps - steady_steps(steps)))
