"""The usual recipe, as a baseline: weights of 0.02, one learning rate, weight decay and a 5% warm-up.

It goes through the product's loop, so its data, batches, clipping, decay and validation are the same.
"""

import torch
from torch.optim import AdamW, Optimizer

from nas.model import Decoder
from nas.settings import Proxy
from nas.shape import Shape

RATE = 0.003


def plain_recipe(shape: Shape, proxy: Proxy, steps: int, seed: int) -> tuple[Decoder, list[Optimizer]]:
    model, generator = Decoder(shape), torch.Generator().manual_seed(seed)
    matrices = [weight for weight in model.parameters() if weight.ndim > 1]
    gains = [weight for weight in model.parameters() if weight.ndim == 1]
    for matrix in matrices:
        torch.nn.init.normal_(matrix, std=0.02, generator=generator)
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": gains, "weight_decay": 0.0}]
    optimizer = AdamW(groups, lr=RATE * proxy.lr_scale, betas=(0.9, 0.95), fused=True)
    step_numbers = iter(range(1, steps + 1))

    def warm_up(*_: object) -> None:
        share = min(1.0, next(step_numbers) / (0.05 * steps))
        for group in optimizer.param_groups:
            group["lr"] *= share  # the loop sets it afresh before every step

    optimizer.register_step_pre_hook(warm_up)
    return model, [optimizer]
