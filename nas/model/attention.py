"""Causal grouped-query attention with rotary positions."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nas.model.cache import LayerCache
from nas.model.norm import Norm
from nas.shape import Layer, Shape

Rotation = tuple[Tensor, Tensor]


def rotation(positions_T: Tensor, heads: int, head_dim: int, base: float, dtype: torch.dtype) -> Rotation:
    """The cosines and signed sines of half-split RoPE, repeated for up to `heads` heads.

    Broadcasting over heads would leave the CPU with inner loops only one head long.
    """
    rates = base ** (-torch.arange(0, head_dim, 2, device=positions_T.device) / head_dim)
    angles = positions_T[:, None, None] * rates
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    return torch.cat([cos, cos], -1).repeat(1, heads, 1), torch.cat([-sin, sin], -1).repeat(1, heads, 1)


def _rotate(x_BTHD: Tensor, by: Rotation) -> Tensor:
    heads, head_dim = x_BTHD.shape[2:]
    cos, sin = by[0][:, :heads], by[1][:, :heads]
    return (x_BTHD * cos).addcmul_(x_BTHD.roll(head_dim // 2, -1), sin).to(x_BTHD.dtype)


class Attention(nn.Module):
    def __init__(self, shape: Shape, layer: Layer, reads: int) -> None:
        super().__init__()
        self.layer = layer
        biased = shape.family == "gpt2"
        all_heads = layer.heads + 2 * layer.kv_heads
        self.qkv = nn.Linear(reads, all_heads * layer.head_dim, bias=biased or shape.qkv_bias)
        self.out = nn.Linear(layer.heads * layer.head_dim, layer.width, bias=biased)
        self.q_norm = Norm(layer.head_dim, layer.head_dim, centred=False) if shape.qk_norm else None
        self.k_norm = Norm(layer.head_dim, layer.head_dim, centred=False) if shape.qk_norm else None

    def forward(self, x_BTW: Tensor, by: Rotation | None, cache: LayerCache | None, start: int) -> Tensor:
        layer = self.layer
        qkv_BTHD = self.qkv(x_BTW).unflatten(-1, (-1, layer.head_dim))
        qk, v = qkv_BTHD.split_with_sizes([layer.heads + layer.kv_heads, layer.kv_heads], 2)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = qk.split_with_sizes([layer.heads, layer.kv_heads], 2)
            qk = torch.cat([self.q_norm(q), self.k_norm(k)], 2).to(v.dtype)
        if by is not None:
            qk = _rotate(qk, by)
        q, k = qk.split_with_sizes([layer.heads, layer.kv_heads], 2)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if cache is not None:
            k, v = cache.extend(k, v, start)
        mixed_BTW: Tensor = self.out(_attend(q, k, v, layer.window).transpose(1, 2).flatten(2))
        return mixed_BTW


def _attend(q_BHTD: Tensor, k_BHSD: Tensor, v_BHSD: Tensor, window: int | None) -> Tensor:
    """Attention in which the queries are the last T of the S tokens."""
    queries, keys = q_BHTD.size(2), k_BHSD.size(2)
    grouped = q_BHTD.size(1) != k_BHSD.size(1)
    if queries == 1:
        return F.scaled_dot_product_attention(q_BHTD, k_BHSD, v_BHSD, enable_gqa=grouped)
    if queries == keys and keys <= (window or keys):
        return F.scaled_dot_product_attention(q_BHTD, k_BHSD, v_BHSD, is_causal=True, enable_gqa=grouped)
    visible_TS = torch.ones(queries, keys, dtype=torch.bool, device=q_BHTD.device).tril(keys - queries)
    if window:
        visible_TS = visible_TS.triu(keys - queries - window + 1)
    return F.scaled_dot_product_attention(q_BHTD, k_BHSD, v_BHSD, visible_TS, enable_gqa=grouped)
