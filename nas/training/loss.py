"""Cross-entropy from the last hidden states, without ever holding a whole batch's logits."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from nas.training.device import product_dtype

IGNORED = -100
# With a large vocabulary, a batch's logits would outweigh the model many times over.
CHUNK_LOGITS = 2**26


def _chunks(hidden_NW: Tensor, head_VW: Tensor, targets_N: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Hidden states, targets and float32 log-probabilities, some rows at a time."""
    rows = max(1, CHUNK_LOGITS // len(head_VW))
    for hidden, targets in zip(torch.split(hidden_NW, rows), torch.split(targets_N, rows), strict=True):
        hidden = hidden.to(head_VW.dtype)
        yield hidden, targets, F.linear(hidden, head_VW).log_softmax(-1, dtype=torch.float32)


@torch.no_grad()
def summed_loss(hidden_NW: Tensor, head_VW: Tensor, targets_N: Tensor) -> Tensor:
    chunks = _chunks(hidden_NW, head_VW.to(product_dtype(head_VW.device)), targets_N)
    return torch.stack([F.nll_loss(logs, targets, reduction="sum") for _, targets, logs in chunks]).sum()


@torch.no_grad()
def loss_and_gradients(
    hidden_NW: Tensor, head_VW: Tensor, targets_N: Tensor, share: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """`share` times the summed loss, and its gradients for the hidden states and the head.

    The gradient of a token's logits is its probabilities less one at the target, so a chunk's can be
    used up at once, where autograd would keep them all until the backward pass.
    """
    loss, hidden_grads, head_grad = torch.zeros_like(share), [], torch.zeros_like(head_VW)
    head_VW = head_VW.to(product_dtype(head_VW.device))
    for hidden, targets, logs in _chunks(hidden_NW, head_VW, targets_N):
        loss += F.nll_loss(logs, targets, ignore_index=IGNORED, reduction="sum")
        counted = (targets != IGNORED)[:, None].float()
        errors = logs.exp_().scatter_add_(1, targets.clamp_min(0)[:, None], -counted).to(head_VW.dtype)
        hidden_grads.append((errors @ head_VW) * (counted * share))
        head_grad += errors.T @ (hidden * counted.to(hidden.dtype))
    return loss * share, torch.cat(hidden_grads).to(hidden_NW.dtype), head_grad.mul_(share)
