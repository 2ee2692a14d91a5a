"""One training step in eager mode: the chunked cross-entropy, the backward pass and the optimisers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from nas.errors import is_out_of_memory
from nas.model import Decoder
from nas.settings import Mode
from nas.shape.parts.experts import BALANCE_WEIGHT
from nas.training.costs import CHUNK_LOGITS
from nas.training.device import autocast, product_dtype
from nas.training.recipes import MAX_GRAD_NORM

IGNORED = -100

ChunkGradients = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


class Trainer:
    """Steps a model's optimisers. Only experts without a grouped kernel make a step wait for the device."""

    mode: Mode = "eager"

    def __init__(self, model: Decoder, optimizers: list[Optimizer]) -> None:
        self.model, self.optimizers = model, optimizers
        self.weights = list(model.parameters())
        self.device = self.weights[0].device
        self.micro_batches = 1  # doubled whenever a batch runs out of memory
        self._peaks = [group["lr"] for group in self._groups()]
        # A subclass may put compiled versions here.
        self._blocks: Sequence[nn.Module] = ()
        self._chunk_gradients: ChunkGradients = chunk_gradients
        self._chunk_logits = CHUNK_LOGITS

    def step(self, inputs_BT: Tensor, targets_BT: Tensor, rate: float) -> Tensor:
        """Learn from a batch at `rate` times the peak rates. Returns its loss and gradient norm."""
        loss = self._backward(self._to_device(inputs_BT), self._to_device(targets_BT))
        norm = self._update(rate)
        self._zero_gradients()
        return torch.stack([loss, norm])

    @torch.no_grad()
    def evaluate(self, inputs_BT: Tensor, targets_BT: Tensor, batch_rows: int) -> float:
        """The mean loss, in micro-batches no larger than those of training."""
        self.model.eval()
        rows = self._micro_rows(batch_rows)
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        head_VW = self.model.unembedding.to(product_dtype(self.device))
        for inputs, targets in zip(torch.split(inputs_BT, rows), torch.split(targets_BT, rows), strict=True):
            with autocast(self.device):
                hidden_NW = self.model.hidden(self._to_device(inputs)).flatten(0, 1)
            chunks = _chunks(hidden_NW, head_VW, self._to_device(targets).flatten(), CHUNK_LOGITS)
            losses = [
                F.nll_loss(_log_probs(part, head_VW), wanted, reduction="sum") for part, wanted in chunks
            ]
            total += torch.stack(losses).sum()
        return total.item() / targets_BT.numel()

    def close(self) -> None:
        """Free what only training needs."""
        for weight in self.weights:
            weight.grad = None

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def _micro_rows(self, batch_rows: int) -> int:
        return max(1, batch_rows // self.micro_batches)

    def _to_device(self, tokens: Tensor) -> Tensor:
        if self.device.type == "cuda" and tokens.is_cpu:
            return tokens.contiguous().pin_memory().to(self.device, non_blocking=True)
        return tokens.to(self.device)

    def _zero_gradients(self) -> None:
        for weight in self.weights:
            weight.grad = None

    def _backward(self, inputs_BT: Tensor, targets_BT: Tensor) -> Tensor:
        """Backpropagate the mean loss, in ever smaller micro-batches until they fit in memory."""
        share = 1 / (targets_BT != IGNORED).sum().clamp_min(1)
        while True:
            try:
                self._zero_gradients()
                return self._micro_steps(inputs_BT, targets_BT, share)
            except (RuntimeError, MemoryError) as error:
                if not self._adapt(error, len(inputs_BT)):
                    raise
            self.model.take_imbalance()  # releases the graph of the failed pass

    def _adapt(self, error: Exception, batch_rows: int) -> bool:
        """Change what made a batch fail, if anything can be changed."""
        if not is_out_of_memory(error) or self.micro_batches >= batch_rows:
            return False
        self.micro_batches *= 2
        return True

    def _micro_steps(self, inputs_BT: Tensor, targets_BT: Tensor, share: Tensor) -> Tensor:
        pieces = zip(inputs_BT.chunk(self.micro_batches), targets_BT.chunk(self.micro_batches), strict=True)
        losses = [self._accumulate(*piece, share, len(piece[0]) / len(inputs_BT)) for piece in pieces]
        return torch.stack(losses).sum()

    def _accumulate(
        self, inputs_BT: Tensor, targets_BT: Tensor, share: Tensor, part: float | Tensor
    ) -> Tensor:
        """Add the gradients of a micro-batch, which is this `part` of a batch. A token counts for `share`."""
        with autocast(self.device):
            hidden_NW = self.model._through(self._blocks or self.model.blocks, inputs_BT).flatten(0, 1)
        roots = [hidden_NW, self.model.unembedding]
        loss, *gradients = self._loss_and_gradients(hidden_NW, targets_BT.flatten(), share)
        if (imbalance := self.model.take_imbalance()) is not None:
            roots.append(imbalance)
            gradients.append(torch.full_like(imbalance, BALANCE_WEIGHT) * part)
        torch.autograd.backward(roots, gradients)
        return loss

    @torch.no_grad()
    def _loss_and_gradients(
        self, hidden_NW: Tensor, targets_N: Tensor, share: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`share` times the summed loss, and its gradients for the hidden states and the head."""
        loss, hidden_grads, head_grad = torch.zeros_like(share), [], torch.zeros_like(self.model.unembedding)
        head_VW = self.model.unembedding.to(product_dtype(self.device))
        for hidden, targets in _chunks(hidden_NW, head_VW, targets_N, self._chunk_logits):
            summed, for_hidden, for_head = self._chunk_gradients(hidden, head_VW, targets, share)
            loss += summed
            hidden_grads.append(for_hidden)
            head_grad += for_head
        return loss * share, torch.cat(hidden_grads).to(hidden_NW.dtype), head_grad.mul_(share)

    def _update(self, rate: float | Tensor) -> Tensor:
        norm = torch.nn.utils.clip_grad_norm_(self.weights, MAX_GRAD_NORM, foreach=True)
        for group, peak in zip(self._groups(), self._peaks, strict=True):
            group["lr"] = peak * rate
        for optimizer in self.optimizers:
            optimizer.step()
        return norm


def _chunks(
    hidden_NW: Tensor, head_VW: Tensor, targets_N: Tensor, logits: int
) -> Iterator[tuple[Tensor, ...]]:
    """Hidden states in the head's type and their targets, for about so many logits at a time."""
    rows = max(1, logits // len(head_VW))
    return zip(torch.split(hidden_NW.to(head_VW.dtype), rows), torch.split(targets_N, rows), strict=True)


def _log_probs(hidden_NW: Tensor, head_VW: Tensor) -> Tensor:
    return F.linear(hidden_NW, head_VW).log_softmax(-1, dtype=torch.float32)


def chunk_gradients(
    hidden_NW: Tensor, head_VW: Tensor, targets_N: Tensor, share: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The summed loss, `share` times its gradient for the hidden states, and its gradient for the head.

    The gradient of a token's logits is its probabilities minus one at the target, so the logits can be
    freed at once. Autograd would keep those of all chunks until the backward pass.
    """
    logs_NV, counted_N1 = _log_probs(hidden_NW, head_VW), (targets_N != IGNORED)[:, None].float()
    loss = F.nll_loss(logs_NV, targets_N, ignore_index=IGNORED, reduction="sum")
    if torch.compiler.is_compiling():  # a comparison fuses with the softmax, and a scatter does not
        is_target_NV = torch.arange(len(head_VW), device=head_VW.device) == targets_N[:, None]
        errors_NV = logs_NV.exp() - is_target_NV.float()
    else:
        errors_NV = logs_NV.exp_().scatter_add_(1, targets_N.clamp_min(0)[:, None], -counted_N1)
    errors_NV, kept_NW = errors_NV.to(head_VW.dtype), hidden_NW * counted_N1.to(hidden_NW.dtype)
    return loss, (errors_NV @ head_VW) * (counted_N1 * share), errors_NV.T @ kept_NW
