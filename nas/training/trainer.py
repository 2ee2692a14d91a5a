"""One optimiser step, and the loss on held-out text."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from nas.model import Decoder
from nas.shape.shape import BALANCE_WEIGHT
from nas.training.device import autocast, is_out_of_memory
from nas.training.loss import IGNORED, loss_and_gradients, summed_loss
from nas.training.recipes import MAX_GRAD_NORM


class Trainer:
    """Steps a model's optimisers. A step never waits for the device, except to route among experts.

    Batches of `compiled_rows` rows go through a compiled graph; other sizes are too few to pay for one.
    """

    def __init__(self, model: Decoder, optimizers: list[Optimizer], compiled_rows: int | None = None) -> None:
        self.model, self.optimizers, self.compiled_rows = model, optimizers, compiled_rows
        self.weights = list(model.parameters())
        self.device = self.weights[0].device
        self.pieces = 1  # of a batch, whose gradients are accumulated
        self._peaks = [group["lr"] for each in optimizers for group in each.param_groups]
        if compiled_rows is not None:
            torch.compiler.reset()  # or earlier shapes would use up the limit on recompilations
            self._compiled = torch.compile(model.hidden, dynamic=False)

    def step(self, inputs_BT: Tensor, targets_BT: Tensor, rate: float) -> Tensor:
        """Learn from a batch at `rate` times the peak rates. Returns its loss and gradient norm."""
        loss = self._gradients(self._moved(inputs_BT), self._moved(targets_BT))
        norm = torch.nn.utils.clip_grad_norm_(self.weights, MAX_GRAD_NORM, foreach=True)
        groups = (group for each in self.optimizers for group in each.param_groups)
        for group, peak in zip(groups, self._peaks, strict=True):
            group["lr"] = peak * rate
        for optimizer in self.optimizers:
            optimizer.step()
        self._forget_gradients()
        return torch.stack([loss, norm])

    @torch.no_grad()
    def evaluate(self, inputs_BT: Tensor, targets_BT: Tensor, batch_rows: int) -> float:
        """The mean loss, worked out in pieces no larger than those that training found room for."""
        self.model.eval()
        rows = max(1, batch_rows // self.pieces)
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        for inputs, targets in zip(torch.split(inputs_BT, rows), torch.split(targets_BT, rows), strict=True):
            with autocast(self.device):
                hidden_NW = self.model.hidden(self._moved(inputs)).flatten(0, 1)
            total += summed_loss(hidden_NW, self.model.unembedding, self._moved(targets).flatten())
        return total.item() / targets_BT.numel()

    def _moved(self, tokens: Tensor) -> Tensor:
        if self.device.type == "cuda" and tokens.is_cpu:
            return tokens.contiguous().pin_memory().to(self.device, non_blocking=True)
        return tokens.to(self.device)

    def _forget_gradients(self) -> None:
        for weight in self.weights:
            weight.grad = None

    def _gradients(self, inputs_BT: Tensor, targets_BT: Tensor) -> Tensor:
        """Backpropagate the mean loss, in ever smaller pieces until they fit in memory."""
        share = 1 / (targets_BT != IGNORED).sum().clamp_min(1)
        hidden = self._compiled if len(inputs_BT) == self.compiled_rows else self.model.hidden

        def backward(inputs: Tensor, targets: Tensor) -> Tensor:
            with autocast(self.device):
                hidden_NW = hidden(inputs).flatten(0, 1)
            roots = [hidden_NW, self.model.unembedding]
            loss, *gradients = loss_and_gradients(hidden_NW, roots[1], targets.flatten(), share)
            if (imbalance := self.model.take_imbalance()) is not None:
                roots.append(imbalance)
                gradients.append(torch.full_like(imbalance, BALANCE_WEIGHT * len(inputs) / len(inputs_BT)))
            torch.autograd.backward(roots, gradients)
            return loss

        while True:
            self._forget_gradients()
            try:
                losses = map(backward, inputs_BT.chunk(self.pieces), targets_BT.chunk(self.pieces))
                return torch.stack(list(losses)).sum()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or self.pieces >= len(inputs_BT):
                    raise
            self.model.take_imbalance()  # it holds on to the failed pass
            self.pieces *= 2
