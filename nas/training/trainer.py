"""One optimiser step, and the loss on held-out text."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer

from nas.model import Decoder
from nas.training.machine import autocast, is_out_of_memory
from nas.training.recipes import H

IGNORED = -100
BALANCE_WEIGHT = 0.01
# Logits are made this many at a time: those of a whole batch can outweigh the model many times over.
CHUNK_LOGITS = 2**26


class Trainer:
    """Steps a model's optimisers. A step never waits for the device, except to route among experts."""

    def __init__(self, model: Decoder, optimizers: list[Optimizer], compiled: bool = False) -> None:
        self.model, self.optimizers = model, optimizers
        self.weights = list(model.parameters())
        self.device = self.weights[0].device
        self.pieces = 1  # of a batch, whose gradients are accumulated
        self._peaks = [group["lr"] for each in optimizers for group in each.param_groups]
        self._hidden = model.hidden
        if compiled:
            torch.compiler.reset()  # or earlier shapes would use up the limit on recompilations
            self._hidden = torch.compile(model.hidden, dynamic=False)

    def step(self, inputs_BT: Tensor, targets_BT: Tensor, rate: float) -> Tensor:
        """Learn from a batch at `rate` times the peak rates. Returns its loss and gradient norm."""
        loss = self._gradients(self._moved(inputs_BT), self._moved(targets_BT))
        norm = torch.nn.utils.clip_grad_norm_(self.weights, H["clip"], foreach=True)
        groups = (group for each in self.optimizers for group in each.param_groups)
        for group, peak in zip(groups, self._peaks, strict=True):
            group["lr"] = peak * rate
        for optimizer in self.optimizers:
            optimizer.step()
        self.forget_gradients()
        return torch.stack([loss, norm])

    def forget_gradients(self) -> None:
        for weight in self.weights:
            weight.grad = None

    @torch.no_grad()
    def evaluate(self, inputs_BT: Tensor, targets_BT: Tensor, batch_rows: int) -> float:
        """The mean loss, worked out in pieces no larger than those that training found room for."""
        self.model.eval()
        rows = max(1, batch_rows // self.pieces)
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        for inputs, targets in zip(inputs_BT.split(rows), targets_BT.split(rows), strict=True):
            with autocast(self.device):
                hidden_BTW = self.model.hidden(self._moved(inputs))
            total += sum(self._summed_losses(hidden_BTW, self._moved(targets)))
        return total.item() / targets_BT.numel()

    def _moved(self, tokens: Tensor) -> Tensor:
        if self.device.type == "cuda" and tokens.is_cpu:
            return tokens.contiguous().pin_memory().to(self.device, non_blocking=True)
        return tokens.to(self.device)

    def _gradients(self, inputs_BT: Tensor, targets_BT: Tensor) -> Tensor:
        """Backpropagate the mean loss, in ever smaller pieces until they fit in memory."""
        share = 1 / (targets_BT != IGNORED).sum().clamp_min(1)
        while True:
            self.forget_gradients()
            pieces = list(zip(inputs_BT.chunk(self.pieces), targets_BT.chunk(self.pieces), strict=True))
            try:
                return torch.stack([self._backward(*piece, share, len(pieces)) for piece in pieces]).sum()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or self.pieces >= len(inputs_BT):
                    raise
            self.model.take_imbalance()  # it holds on to the failed pass
            self.pieces *= 2

    def _backward(self, inputs_BT: Tensor, targets_BT: Tensor, share: Tensor, pieces: int) -> Tensor:
        with autocast(self.device):
            hidden_BTW = self._hidden(inputs_BT)
        # Cutting the graph here frees each chunk of logits before the next is made.
        cut_BTW = hidden_BTW.detach().requires_grad_()
        total = torch.zeros_like(share)
        for loss in self._summed_losses(cut_BTW, targets_BT):
            torch.autograd.backward(loss, share)
            total += loss.detach()
        roots, gradients = [hidden_BTW], [cut_BTW.grad]
        if (imbalance := self.model.take_imbalance()) is not None:
            roots.append(imbalance)
            gradients.append(torch.full_like(imbalance, BALANCE_WEIGHT / pieces))
        torch.autograd.backward(roots, gradients)
        return total * share

    def _summed_losses(self, hidden_BTW: Tensor, targets_BT: Tensor) -> Iterator[Tensor]:
        rows = max(1, CHUNK_LOGITS // self.model.shape.vocab)
        targets_N = targets_BT.flatten()
        for start in range(0, len(targets_N), rows):
            with autocast(self.device):
                logits_NV = F.linear(hidden_BTW.flatten(0, 1)[start : start + rows], self.model.unembedding)
            chunk = targets_N[start : start + rows]
            yield F.cross_entropy(logits_NV.float(), chunk, ignore_index=IGNORED, reduction="sum")
