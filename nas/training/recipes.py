"""How each weight starts and how fast it learns, by rules that suit every width and depth alike."""

from collections import defaultdict
from typing import Literal

import torch
from torch import nn
from torch.optim import AdamW, Optimizer

from nas.model import Decoder
from nas.settings import Proxy
from nas.shape import Shape
from nas.training.machine import fitting_in_memory
from nas.training.muon import Muon

Role = Literal["embedding", "input", "output", "router", "head", "tied_gain", "gain", "bias"]

H = dict(
    muon=0.03,
    momentum=0.9,
    wd=0.0,
    emb=0.075,
    head=0.75,
    gain=0.01,
    b1=0.9,
    b2=0.95,
    adam=0.4,
    depth=0.0,
    emb_std=1.0,
    in_std=1.0,
    tied=0.3,
    tied0=0.0,
    warm=8,
    decay=0.6,
    out=1.0,
    clip=1.0,
    head_std=0.0,
    out_std=0.0,
)


def _role(name: str, tied: bool) -> Role:
    parts = name.split(".")
    if parts[-1] == "bias":
        return "bias"
    if "norm" in name:
        return "tied_gain" if tied and name == "norm.weight" else "gain"
    if parts[0] != "blocks":
        return "head" if parts[0] == "head" else "embedding"
    return "router" if "router" in parts else "output" if {"out", "down"} & set(parts) else "input"


def new_model(shape: Shape, proxy: Proxy, seed: int) -> Decoder:
    """A model ready to train, on `proxy.device`. It starts as the identity and guesses uniformly."""
    generator = torch.Generator().manual_seed(seed % 2**64)
    with fitting_in_memory(shape), torch.no_grad():
        with torch.device("meta"):
            model = Decoder(shape)
        for name, weight in model.to_empty(device="cpu").named_parameters():
            match _role(name, shape.tied):
                case "embedding":
                    weight.normal_(0, H["emb_std"], generator=generator)
                case "input" | "router":
                    weight.normal_(0, H["in_std"] * weight.size(-1) ** -0.5, generator=generator)
                case "gain":
                    weight.fill_(1)
                case "tied_gain":
                    weight.fill_(H["tied0"] / weight.size(-1))
                case "head" if H["head_std"]:
                    weight.normal_(0, H["head_std"] / weight.size(-1), generator=generator)
                case _:
                    weight.zero_()
        return model.to(proxy.device)


def optimizers_for(model: Decoder, proxy: Proxy) -> list[Optimizer]:
    shape = model.shape
    adam: defaultdict[float, list[nn.Parameter]] = defaultdict(list)
    muon = []
    for name, weight in model.named_parameters():
        role, inputs = _role(name, shape.tied), weight.size(-1)
        branch = H["out"] * (shape.depth / 4) ** -H["depth"] if role == "output" else 1.0
        if role in ("input", "output") and proxy.recipe == "muon":
            muon.append({"params": [weight], "lr": proxy.lr_scale * H["muon"] * branch})
            continue
        rate = {
            "embedding": H["emb"],
            "input": H["adam"] / inputs,
            "output": H["adam"] / inputs * branch,
            "router": H["adam"] / inputs,
            "head": H["head"] / inputs,
            "tied_gain": H["tied"] / inputs,
            "gain": H["gain"],
            "bias": H["gain"],
        }[role]
        adam[proxy.lr_scale * rate].append(weight)
    groups = [{"params": weights, "lr": rate} for rate, weights in adam.items()]
    optimizers: list[Optimizer] = [
        AdamW(groups, betas=(H["b1"], H["b2"]), eps=1e-12, weight_decay=0, fused=True)
    ]
    return [*optimizers, Muon(muon, H["momentum"], H["wd"])] if muon else optimizers


def steady_steps(steps: int) -> int:
    """How many steps come before the decay. They are the same in every longer run."""
    return int(steps * (1 - H["decay"]))


def schedule(step: int, steps: int) -> float:
    """The share of the peak learning rate at a step, counted from 0."""
    return min(1, (step + 1) / H["warm"]) * min(1, (steps - step) / (steps - steady_steps(steps)))
