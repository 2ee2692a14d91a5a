"""Feed-forward networks, dense and routed."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nas.model import cuda
from nas.model.grouped import aligned_linear, grouped_linear, has_grouped_kernel, is_aligned
from nas.model.roles import Role
from nas.shape.parts.base import Site
from nas.shape.parts.experts import ExpertsPart
from nas.shape.parts.feed_forward import FeedForwardPart


class FeedForward(nn.Module):
    """SwiGLU, with the gate in the first half of `up`; or GELU with biases."""

    def __init__(self, part: FeedForwardPart, site: Site) -> None:
        super().__init__()
        self.gated = site.gated
        rows = (part.d_ff, part.d_ff) if self.gated else (part.d_ff,)
        self.up = nn.Linear(site.width, sum(rows), bias=site.gpt2)
        self.down = nn.Linear(part.d_ff, site.writes, bias=site.gpt2)
        self.roles = {"up.weight": Role("input", rows), "down.weight": Role("output")}

    def forward(self, x: Tensor) -> Tensor:
        if not self.gated:
            hidden = F.gelu(self.up(x), approximate="tanh")
        elif x.requires_grad and not cuda.is_gpu(x.device):  # there, two products beat joining gradients
            gate, value = (F.linear(x, half) for half in self.up.weight.chunk(2))
            hidden = F.silu(gate) * value
        else:
            hidden = _swiglu(self.up(x))
        out: Tensor = self.down(hidden)
        return out


def _swiglu(hidden: Tensor) -> Tensor:
    gate, value = hidden.chunk(2, -1)
    return F.silu(gate) * value


def _biased(x: Tensor, bias_EW: Tensor | None, experts: Tensor) -> Tensor:
    return x if bias_EW is None else x + F.embedding(experts, bias_EW)


class Experts(nn.Module):
    """Top-k routing among SwiGLU experts, with no token dropped, beside any shared experts.

    The chosen experts' weights are renormalised to sum to one, as in Mixtral. In training, each call
    leaves its load-balancing loss in `imbalance`: 1 for an even load, up to `experts / active`.
    """

    def __init__(self, part: ExpertsPart, site: Site) -> None:
        super().__init__()
        self.active, biased = part.active_experts, site.traits.expert_bias
        self.router = nn.Linear(site.width, part.experts, bias=biased)
        self.up = nn.Parameter(torch.empty(part.experts, 2 * part.d_ff, site.width))
        self.down = nn.Parameter(torch.empty(part.experts, site.writes, part.d_ff))
        self.up_bias = nn.Parameter(torch.zeros(part.experts, 2 * part.d_ff)) if biased else None
        self.down_bias = nn.Parameter(torch.zeros(part.experts, site.writes)) if biased else None
        self.shared = FeedForward(part.shared, site) if part.shared_d_ff else None
        self.roles = {
            "up_bias": Role("bias"),
            "down_bias": Role("bias"),
            "router.weight": Role("router"),
            "up": Role("input", rows=(part.d_ff, part.d_ff)),
            "down": Role("output"),
        }
        for weight in (self.up, self.down):
            bound = weight.size(-1) ** -0.5
            nn.init.uniform_(weight, -bound, bound)
        self.imbalance: Tensor | None = None

    def forward(self, x_BTW: Tensor) -> Tensor:
        x_NW = x_BTW.flatten(0, -2)
        probs_NE = self.router(x_NW).float().softmax(-1)
        weights_NK, chosen_NK = probs_NE.topk(self.active, -1)
        weights_NK = weights_NK / weights_NK.sum(-1, keepdim=True)
        if self.training:
            load_E = torch.zeros_like(probs_NE).scatter_(1, chosen_NK, 1.0).mean(0) / self.active
            self.imbalance = len(load_E) * (load_E * probs_NE.mean(0)).sum()
        out_NKW = self._method(x_NW.size(0))(x_NW, chosen_NK)
        out_NW: Tensor = (_biased(out_NKW, self.down_bias, chosen_NK) * weights_NK[..., None]).sum(1)
        if self.shared is not None:
            out_NW = out_NW + self.shared(x_NW)
        return out_NW.to(x_BTW.dtype).view(*x_BTW.shape[:-1], -1)

    @property
    def fused(self) -> bool:
        """Whether one kernel runs all experts. Under autocast, their weights are cast and padded for it."""
        device, dtype = self.up.device, self._autocast_dtype
        fits = dtype is not None or is_aligned(*self.up.shape[1:], *self.down.shape[1:])
        return fits and has_grouped_kernel(device, dtype or self.up.dtype, len(self.up))

    def capturable(self, tokens: int) -> bool:
        """Whether a CUDA graph can hold a pass over this many tokens."""
        return self.fused or self._gathers(tokens)

    @property
    def _autocast_dtype(self) -> torch.dtype | None:
        kind = self.up.device.type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None

    def _method(self, tokens: int) -> Callable[[Tensor, Tensor], Tensor]:
        if torch.compiler.is_compiling():
            return self._gathered if self._gathers(tokens) else self._grouped
        if self.fused and (cuda.for_graph() or self._autocast_dtype is not None):
            return self._grouped
        return self._gathered if cuda.for_graph() and self._gathers(tokens) else self._dispatched

    def _gathers(self, tokens: int) -> bool:
        """So few tokens seldom share an expert, so each may as well read its own."""
        return not self.training and tokens * self.active <= len(self.up)

    def _dispatched(self, x_NW: Tensor, chosen_NK: Tensor) -> Tensor:
        """Sort the tokens by expert and run each expert once. The group sizes are read on the host."""
        order = chosen_NK.flatten().argsort(stable=True)
        sizes = chosen_NK.flatten().bincount(minlength=len(self.up)).tolist()
        # Unlike indexing, index_select sums its gradient in a fixed order on any number of threads.
        groups = x_NW.index_select(0, order // self.active).split_with_sizes(sizes)
        biases = [None] * len(groups) if self.up_bias is None else self.up_bias.unbind()
        outputs = [
            F.linear(_swiglu(F.linear(group, up, bias)), down)
            for group, up, bias, down in zip(
                groups, self.up.unbind(), biases, self.down.unbind(), strict=True
            )
            if len(group)
        ]
        return torch.cat(outputs)[order.argsort()].view(*chosen_NK.shape, -1)

    def _gathered(self, x_NW: Tensor, chosen_NK: Tensor) -> Tensor:
        """The same result from each token's own weights, which a compiler reads in place."""
        both_NKF = (self.up[chosen_NK] * x_NW[:, None, None]).sum(-1)
        hidden_NKF = _swiglu(_biased(both_NKF, self.up_bias, chosen_NK))
        return (self.down[chosen_NK] * hidden_NKF[:, :, None]).sum(-1)

    def _grouped(self, x_NW: Tensor, chosen_NK: Tensor) -> Tensor:
        """The same result and work as `_dispatched`, in tensors whose sizes do not depend on the data."""
        experts_S, order_S = chosen_NK.flatten().sort(stable=True)
        numbers_E = torch.arange(len(self.up), device=x_NW.device)
        ends_E = torch.searchsorted(experts_S, numbers_E, right=True, out_int32=True)
        dtype = self._autocast_dtype
        linear = grouped_linear if dtype is None else partial(aligned_linear, dtype=dtype)
        both_SF = linear(x_NW.index_select(0, order_S // self.active), self.up, ends_E)
        hidden_SF = _swiglu(_biased(both_SF, self.up_bias, experts_S))
        out_SW: Tensor = linear(hidden_SF, self.down, ends_E)
        return out_SW.index_select(0, order_S.argsort()).view(*chosen_NK.shape, -1)


def experts_in(model: nn.Module) -> list[Experts]:
    return [module for module in model.modules() if isinstance(module, Experts)]
