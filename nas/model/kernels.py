"""Causal attention over a window, in the form that the device's fused kernels accept.

On a GPU, PyTorch silently falls back to whole matrices of scores if no kernel takes a call. Flash attention
takes no mask and no float32. The others need head sizes that are multiples of 8, and not all group heads.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from nas.model import cuda
from nas.model.cuda import KERNEL_MULTIPLE

# Flash attention's largest head size. Some GPUs have too little shared memory for its gradient at that size.
_FLASH_SIZE, _FLASH_TRAINING_SIZE = 256, 192


def attend(q_BHTD: Tensor, k_BHSD: Tensor, v_BHSD: Tensor, window: int | None) -> Tensor:
    """Attention in which the queries are the last T of the S tokens."""
    queries, keys = q_BHTD.size(2), k_BHSD.size(2)
    if queries == 1:
        return _decode(q_BHTD, k_BHSD, v_BHSD)
    if queries == keys and keys <= (window or keys):
        return _fused(q_BHTD, k_BHSD, v_BHSD)
    if _has_flash(v_BHSD):
        return _flash(q_BHTD, k_BHSD, v_BHSD, window or keys)
    return _fused(q_BHTD, k_BHSD, v_BHSD, _visible(queries, keys, window, q_BHTD.device))


def attend_with_sinks(q: Tensor, k: Tensor, v: Tensor, window: int | None, sinks_H: Tensor) -> Tensor:
    """As `attend`, with one more key for each head, whose score is its sink and whose value is zero."""
    (batch, heads, queries, size), groups = q.shape, k.size(1)
    sinks_BHT1 = sinks_H.to(q.dtype)[:, None, None].expand(batch, heads, queries, 1)
    if queries == 1:  # without a copy of the cache
        scores_BGHS = q.reshape(batch, groups, -1, size) @ k.mT * size**-0.5
        odds_BGHS = torch.cat([scores_BGHS, sinks_BHT1.reshape(batch, groups, -1, 1)], -1).softmax(-1)
        return (odds_BGHS[..., :-1] @ v).view(q.shape)
    # The fused kernels know no sinks, so that key has a coordinate to itself, where each query has its sink.
    q = F.pad(torch.cat([q * size**-0.5, sinks_BHT1], -1), (0, KERNEL_MULTIPLE - 1))
    k, v = (F.pad(tensor, (0, KERNEL_MULTIPLE, 0, 1)) for tensor in (k, v))
    k[:, :, -1, size].fill_(1)
    visible_TS = F.pad(_visible(queries, k.size(2) - 1, window, q.device), (0, 1), value=True)
    return _fused(q, k, v, visible_TS, scale=1)[..., :size]


def _has_flash(v: Tensor) -> bool:
    """The values' heads are at least as large as the queries'."""
    fits = v.size(-1) <= (_FLASH_TRAINING_SIZE if v.requires_grad else _FLASH_SIZE)
    return fits and v.element_size() == 2 and cuda.generation(v.device) >= cuda.AMPERE


def _visible(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    visible_TS = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    return visible_TS.triu(keys - queries - window + 1) if window else visible_TS


def _padded(*tensors: Tensor) -> list[Tensor]:
    """To one size. Zeros at the end of every head change no score."""
    size = max(tensor.size(-1) for tensor in tensors)
    size += -size % KERNEL_MULTIPLE
    return [F.pad(x, (0, size - x.size(-1))) if x.size(-1) < size else x for x in tensors]


def _decode(q_BH1D: Tensor, k: Tensor, v: Tensor) -> Tensor:
    grouped = q_BH1D.size(1) != k.size(1)
    if grouped and cuda.is_gpu(k.device) and not _has_flash(v):
        # A group's heads become the queries of one head, as repeating its keys would copy the cache.
        q_BGHD = q_BH1D.reshape(*k.shape[:2], -1, k.size(-1))
        return F.scaled_dot_product_attention(q_BGHD, k, v).reshape(q_BH1D.shape)
    return F.scaled_dot_product_attention(q_BH1D, k, v, enable_gqa=grouped)


def _fused(
    q: Tensor, k: Tensor, v: Tensor, visible_TS: Tensor | None = None, scale: float | None = None
) -> Tensor:
    """Causal, unless there is a mask."""
    size, ratio = v.size(-1), q.size(1) // k.size(1)
    if cuda.is_gpu(q.device):
        scale, (q, k, v) = scale or q.size(-1) ** -0.5, _padded(q, k, v)
        if ratio > 1 and (visible_TS is not None or not _has_flash(v)):
            k, v, ratio = k.repeat_interleave(ratio, 1), v.repeat_interleave(ratio, 1), 1
    mixed = F.scaled_dot_product_attention(
        q, k, v, visible_TS, is_causal=visible_TS is None, scale=scale, enable_gqa=ratio > 1
    )
    return mixed if mixed.size(-1) == size else mixed[..., :size]


def _flash(q_BHTD: Tensor, k_BHSD: Tensor, v_BHSD: Tensor, window: int) -> Tensor:
    """The kernel skips what lies outside the window. `scaled_dot_product_attention` cannot give it one."""
    q, k, v = _padded(*(tensor.transpose(1, 2) for tensor in (q_BHTD, k_BHSD, v_BHSD)))
    mixed_BTHD: Tensor = torch.ops.aten._flash_attention_forward(
        q,
        k,
        v,
        cum_seq_q=None,
        cum_seq_k=None,
        max_q=q.size(1),
        max_k=k.size(1),
        dropout_p=0.0,
        is_causal=False,
        return_debug_mask=False,
        scale=q_BHTD.size(-1) ** -0.5,
        window_size_left=window - 1,
        window_size_right=0,
    )[0]
    return mixed_BTHD[..., : v_BHSD.size(-1)].transpose(1, 2)
