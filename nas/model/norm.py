"""Normalisation over a layer's width."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EPSILON = 1e-5


class Norm(nn.Module):
    """RMSNorm, or LayerNorm when `centred`, over `width` coordinates, of which the first `kept` come out.

    The others are zeros that nothing has written yet, so gains for them would be dead weights.
    """

    def __init__(self, width: int, kept: int, centred: bool) -> None:
        super().__init__()
        self.width, self.kept = width, kept
        self.weight = nn.Parameter(torch.ones(kept))
        self.bias = nn.Parameter(torch.zeros(kept)) if centred else None

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None:
            if self.kept == self.width:
                return F.rms_norm(x, (self.width,), self.weight, EPSILON)
            return F.rms_norm(x, (self.width,), None, EPSILON)[..., : self.kept] * self.weight
        if self.kept == self.width:
            return F.layer_norm(x, (self.width,), self.weight, self.bias, EPSILON)
        return F.layer_norm(x, (self.width,), eps=EPSILON)[..., : self.kept] * self.weight + self.bias
