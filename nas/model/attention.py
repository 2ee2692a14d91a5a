"""Causal grouped-query attention with rotary positions, and its KV cache, which is written in place."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nas.arguments import checked
from nas.errors import BadInput
from nas.model.norm import Norm
from nas.model.roles import Role
from nas.shape import Shape
from nas.shape.parts.attention import AttentionPart
from nas.shape.parts.base import Site
from nas.shape.parts.hybrid import NOT_SEARCHABLE

Rotation = tuple[Tensor, Tensor]
_KERNEL_MULTIPLE = 8  # of the head sizes that fused attention takes on a GPU


def rotation(positions_T: Tensor, heads: int, head_dim: int, base: float, dtype: torch.dtype) -> Rotation:
    """The cosines and signed sines of half-split RoPE, repeated for up to `heads` heads.

    Broadcasting over heads would leave the CPU with inner loops only one head long.
    """
    rates = base ** (-torch.arange(0, head_dim, 2, device=positions_T.device) / head_dim)
    angles = positions_T[:, None, None] * rates
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    return torch.cat([cos, cos], -1).repeat(1, heads, 1), torch.cat([-sin, sin], -1).repeat(1, heads, 1)


def rotate(x_BTHD: Tensor, by: Rotation) -> Tensor:
    heads, head_dim = x_BTHD.shape[2:]
    cos, sin = by[0][:, :heads], by[1][:, :heads]
    return (x_BTHD * cos).addcmul_(x_BTHD.roll(head_dim // 2, -1), sin).to(x_BTHD.dtype)


class LayerCache:
    """The tensors that one layer caches, such as keys and values. With a window, each is a ring buffer."""

    def __init__(self, tensors_BHSD: list[Tensor]) -> None:
        self.tensors = tensors_BHSD

    def extend(self, start: int, *new_BHTD: Tensor) -> list[Tensor]:
        """Store the tokens from position `start` on, and return all that they may attend to."""
        return [_extend(stored, new, start) for stored, new in zip(self.tensors, new_BHTD, strict=True)]


def _extend(stored_BHSD: Tensor, new_BHTD: Tensor, start: int) -> Tensor:
    slots, count = stored_BHSD.size(2), new_BHTD.size(2)
    if start + count <= slots or count == 1:
        # One query sees every slot, so it does not matter that a full ring is out of order.
        stored_BHSD.narrow(2, start % slots, count).copy_(new_BHTD)
        return stored_BHSD[:, :, : start + count].to(new_BHTD.dtype)
    past_BHSD = stored_BHSD[:, :, :start].to(new_BHTD.dtype).roll(-start, 2)
    seen_BHSD = torch.cat([past_BHSD, new_BHTD], 2)
    stored_BHSD.copy_(seen_BHSD[:, :, -slots:].roll(start + count, 2))
    return seen_BHSD


class KVCache:
    """Room for `batch` sequences of `context` tokens, of which `length` are filled."""

    @checked
    def __init__(
        self,
        shape: Shape,
        batch: int,
        context: int,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
    ) -> None:
        if shape.hybrid:
            raise BadInput(f"cannot make a cache for this shape: {NOT_SEARCHABLE}")
        self.context = context
        self.length = 0
        self.layers: list[LayerCache] = []
        for layer in shape.layers:
            tokens = layer.cached_tokens(context)
            sizes = [(batch, heads, tokens, size) for heads, size in layer.attention.cache_layout]
            self.layers.append(LayerCache([torch.zeros(size, dtype=dtype, device=device) for size in sizes]))

    def advance(self, count: int) -> int:
        """Make room for `count` more tokens, and return the position of the first."""
        if self.length + count > self.context:
            raise BadInput(f"the cache holds {self.context} tokens, and {self.length + count} do not fit")
        self.length += count
        return self.length - count

    def tensors(self) -> list[Tensor]:
        return [tensor for layer in self.layers for tensor in layer.tensors]

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return sum(tensor.untyped_storage().nbytes() for tensor in self.tensors())


class Attention(nn.Module):
    def __init__(self, part: AttentionPart, site: Site) -> None:
        super().__init__()
        self.part = part
        queries, keys = part.heads * part.head_dim, part.kv_heads * part.head_dim
        self.qkv = nn.Linear(site.reads, queries + 2 * keys, bias=site.gpt2 or site.qkv_bias)
        self.out = nn.Linear(queries, site.width, bias=site.out_bias)
        q_size, k_size = part.qk_norm_sizes(site)
        self.q_norm = Norm(q_size, q_size, centred=False) if site.qk_norm else None
        self.k_norm = Norm(k_size, k_size, centred=False) if site.qk_norm else None
        self.sinks = nn.Parameter(torch.zeros(part.heads)) if site.traits.sinks else None
        self.roles = {
            "qkv.weight": Role("input", rows=(queries, keys, keys), query_key_rows=queries + keys),
            "out.weight": Role("output"),
        }

    def forward(self, x_BTW: Tensor, by: Rotation | None, cache: LayerCache | None, start: int) -> Tensor:
        part = self.part
        qkv_BTHD = self.qkv(x_BTW).unflatten(-1, (-1, part.head_dim))
        qk, v = qkv_BTHD.split_with_sizes([part.heads + part.kv_heads, part.kv_heads], 2)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = qk.split_with_sizes([part.heads, part.kv_heads], 2)
            qk = torch.cat([_normalised(q, self.q_norm), _normalised(k, self.k_norm)], 2).to(v.dtype)
        if by is not None:
            qk = rotate(qk, by)
        q, k = qk.split_with_sizes([part.heads, part.kv_heads], 2)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if cache is not None:
            k, v = cache.extend(start, k, v)
        if self.sinks is None:
            mixed_BHTD = attend(q, k, v, part.window)
        else:
            mixed_BHTD = _attend_with_sinks(q, k, v, part.window, self.sinks)
        mixed_BTW: Tensor = self.out(mixed_BHTD.transpose(1, 2).flatten(2))
        return mixed_BTW


def _normalised(x_BTHD: Tensor, norm: Norm) -> Tensor:
    """Each head alone, or all together, as the norm's width says."""
    normed: Tensor = norm(x_BTHD if norm.width == x_BTHD.size(-1) else x_BTHD.flatten(2))
    return normed.view(x_BTHD.shape)


def attend(q_BHTD: Tensor, k_BHSD: Tensor, v_BHSD: Tensor, window: int | None) -> Tensor:
    """Attention in which the queries are the last T of the S tokens."""
    queries, keys = q_BHTD.size(2), k_BHSD.size(2)
    grouped = q_BHTD.size(1) != k_BHSD.size(1)
    if queries == 1:
        return F.scaled_dot_product_attention(q_BHTD, k_BHSD, v_BHSD, enable_gqa=grouped)
    if queries == keys and keys <= (window or keys):
        return F.scaled_dot_product_attention(q_BHTD, k_BHSD, v_BHSD, is_causal=True, enable_gqa=grouped)
    visible_TS = _visible(queries, keys, window, q_BHTD.device)
    return F.scaled_dot_product_attention(q_BHTD, k_BHSD, v_BHSD, visible_TS, enable_gqa=grouped)


def _visible(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    visible_TS = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    return visible_TS.triu(keys - queries - window + 1) if window else visible_TS


def _attend_with_sinks(q: Tensor, k: Tensor, v: Tensor, window: int | None, sinks_H: Tensor) -> Tensor:
    """As `attend`, with one more key for each head, whose score is its sink and whose value is zero."""
    (batch, heads, queries, size), groups = q.shape, k.size(1)
    sinks_BHT1 = sinks_H.to(q.dtype)[:, None, None].expand(batch, heads, queries, 1)
    if queries == 1:  # without a copy of the cache
        scores_BGHS = q.reshape(batch, groups, -1, size) @ k.mT * size**-0.5
        odds_BGHS = torch.cat([scores_BGHS, sinks_BHT1.reshape(batch, groups, -1, 1)], -1).softmax(-1)
        return (odds_BGHS[..., :-1] @ v).view(q.shape)
    # The fused kernels know no sinks, so that key has a coordinate to itself, where each query has its sink.
    q = F.pad(torch.cat([q * size**-0.5, sinks_BHT1], -1), (0, _KERNEL_MULTIPLE - 1))
    k, v = (F.pad(tensor, (0, _KERNEL_MULTIPLE, 0, 1)) for tensor in (k, v))
    k[:, :, -1, size] = 1
    visible_TS = F.pad(_visible(queries, k.size(2) - 1, window, q.device), (0, 1), value=True)
    return F.scaled_dot_product_attention(q, k, v, visible_TS, scale=1, enable_gqa=True)[..., :size]
