"""Multi-head latent attention. Its cache holds only the latent and the rotary key. R is their size."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nas.model.attention import LayerCache, Rotation, rotate
from nas.model.kernels import attend
from nas.model.norm import Norm
from nas.model.roles import Role
from nas.shape.parts.base import Site
from nas.shape.parts.latent import LatentAttentionPart


class LatentAttention(nn.Module):
    """`down` gives the queries or their latent, and then what is cached. `kv_up` gives keys, then values."""

    def __init__(self, part: LatentAttentionPart, site: Site) -> None:
        super().__init__()
        self.part, q_rank, queries = part, part.q_rank, part.query_size
        keys, values = part.heads * part.head_dim, part.heads * part.v_dim
        rows = (q_rank or queries, part.cache_values_per_token)
        self.down = nn.Linear(site.reads, sum(rows), bias=False)
        self.q_norm = Norm(q_rank, q_rank, centred=False) if q_rank else nn.Identity()
        self.q_up = nn.Linear(q_rank, queries, bias=False) if q_rank else nn.Identity()
        self.kv_norm = Norm(part.kv_rank, part.kv_rank, centred=False)
        self.kv_up = nn.Linear(part.kv_rank, keys + values, bias=False)
        self.out = nn.Linear(values, site.width, bias=False)
        self.roles = {
            "down.weight": Role("input", rows, query_key_rows=0 if q_rank else queries),
            "q_up.weight": Role("input", query_key_rows=queries),
            "kv_up.weight": Role("input", (keys, values), query_key_rows=keys),
            "out.weight": Role("output"),
        }

    def forward(self, x_BTW: Tensor, by: Rotation, cache: LayerCache | None, start: int) -> Tensor:
        part = self.part
        sizes = [part.q_rank or part.query_size, part.kv_rank, part.rope_dim]
        q, latent, k_rope = self.down(x_BTW).split_with_sizes(sizes, -1)
        q_BTHD = self.q_up(self.q_norm(q)).unflatten(-1, (part.heads, -1))
        q, q_rope = q_BTHD.split_with_sizes([part.head_dim, part.rope_dim], -1)
        rotated_BTHD = rotate(torch.cat([q_rope, k_rope[:, :, None]], 2), by)
        q_rope, k_rope = rotated_BTHD.transpose(1, 2).split_with_sizes([part.heads, 1], 1)
        kept_B1SR = torch.cat([self.kv_norm(latent)[:, None].to(k_rope.dtype), k_rope], -1)
        if cache is not None:
            (kept_B1SR,) = cache.extend(start, kept_B1SR)
        mix = self._absorbed if x_BTW.size(1) == 1 else self._expanded
        mixed_BTW: Tensor = self.out(mix(q.transpose(1, 2), q_rope, kept_B1SR).transpose(1, 2).flatten(2))
        return mixed_BTW

    def _expanded(self, q_BHTD: Tensor, q_rope_BHTD: Tensor, kept_B1SR: Tensor) -> Tensor:
        """Ordinary attention over every head's keys and values, which is the cheaper way for many queries."""
        part = self.part
        latent, k_rope = kept_B1SR.split_with_sizes([part.kv_rank, part.rope_dim], -1)
        both = self.kv_up(latent[:, 0]).tensor_split([part.heads * part.head_dim], -1)
        k, v = (tensor.unflatten(-1, (part.heads, -1)).transpose(1, 2) for tensor in both)
        q = torch.cat([q_BHTD, q_rope_BHTD], -1)
        k = torch.cat([k, k_rope.expand(-1, part.heads, -1, -1)], -1)
        v = F.pad(v, (0, max(q.size(-1) - part.v_dim, 0)))  # the fused kernels need equal sizes
        return attend(q, k, v, part.window)[..., : part.v_dim]

    def _absorbed(self, q_BH1D: Tensor, q_rope_BH1D: Tensor, kept_B1SR: Tensor) -> Tensor:
        """The same for one query, which is projected to the latent, so that all heads read the cache once."""
        part = self.part
        both = self.kv_up.weight.tensor_split([part.heads * part.head_dim])
        keys_HDR, values_HDR = (matrix.view(part.heads, -1, part.kv_rank) for matrix in both)
        q_B1HR = torch.cat(
            [torch.einsum("bhtd,hdr->bthr", q_BH1D, keys_HDR), q_rope_BH1D.transpose(1, 2)], -1
        )
        scale = (part.head_dim + part.rope_dim) ** -0.5
        mixed_B1HR = F.scaled_dot_product_attention(q_B1HR, kept_B1SR, kept_B1SR, scale=scale)
        return torch.einsum("bthr,hdr->bhtd", mixed_B1HR[..., : part.kv_rank], values_HDR)
