"""Causal grouped-query attention with rotary positions, and its KV cache, which is written in place."""

import torch
from torch import Tensor, nn

from nas.arguments import checked
from nas.errors import BadInput
from nas.model.kernels import attend, attend_with_sinks
from nas.model.norm import Norm
from nas.model.roles import Role
from nas.shape import Shape
from nas.shape.parts.attention import AttentionPart
from nas.shape.parts.base import Site
from nas.shape.parts.hybrid import NOT_SEARCHABLE

Rotation = tuple[Tensor, Tensor]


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
            mixed_BHTD = attend_with_sinks(q, k, v, part.window, self.sinks)
        mixed_BTW: Tensor = self.out(mixed_BHTD.transpose(1, 2).flatten(2))
        return mixed_BTW


def _normalised(x_BTHD: Tensor, norm: Norm) -> Tensor:
    """Each head alone, or all together, as the norm's width says."""
    normed: Tensor = norm(x_BTHD if norm.width == x_BTHD.size(-1) else x_BTHD.flatten(2))
    return normed.view(x_BTHD.shape)
