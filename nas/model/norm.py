"""Normalisation over a layer's width."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nas.model import cuda
from nas.model.roles import Kind, Role
from nas.shape.parts.base import EPSILON


class Norm(nn.Module):
    """RMSNorm, or LayerNorm when `centred`, over `width` coordinates, of which the first `kept` are returned.

    The others are zeros that no layer has written yet, so they need no gains.
    """

    def __init__(self, width: int, kept: int, centred: bool, kind: Kind = "gain") -> None:
        super().__init__()
        self.width, self.kept = width, kept
        self.weight = nn.Parameter(torch.ones(kept))
        self.bias = nn.Parameter(torch.zeros(kept)) if centred else None
        self.roles = {"weight": Role(kind)}

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None:
            if self.kept == self.width:
                return _rms_norm(x, self.weight)
            return _rms_norm(x, F.pad(self.weight, (0, self.width - self.kept)))[..., : self.kept]
        if self.kept == self.width:
            return F.layer_norm(x, (self.width,), self.weight, self.bias, EPSILON)
        return F.layer_norm(x, (self.width,), eps=EPSILON)[..., : self.kept] * self.weight + self.bias


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    if x.requires_grad and not cuda.is_gpu(x.device) and x.dtype in (torch.float32, torch.float64):
        normed: Tensor = _CpuRmsNorm.apply(x, weight)  # type: ignore[no-untyped-call]
        return normed
    return F.rms_norm(x, weight.shape, weight.to(x.dtype), EPSILON)


class _CpuRmsNorm(torch.autograd.Function):
    """On the CPU, PyTorch fuses LayerNorm's gradient but not RMSNorm's, so this reuses LayerNorm's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale: Tensor = length.square_().div_(x.size(-1)).add_(EPSILON).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight, scale = ctx.saved_tensors
        x_grad, weight_grad, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, True, False]
        )
        # Given a mean of zero, LayerNorm differs only in centring the gradient, which this undoes.
        return x_grad.addcmul_(grad @ weight[:, None], scale, value=1 / x.size(-1)), weight_grad
