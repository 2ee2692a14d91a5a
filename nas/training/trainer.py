"""The training loop: optimiser steps, the chunked cross-entropy, and checkpoints."""

import logging
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer

from nas.arguments import checked
from nas.model import Decoder
from nas.settings import Proxy
from nas.shape.parts.experts import BALANCE_WEIGHT
from nas.training.batches import Batch
from nas.training.device import autocast, fitting_in_memory, is_out_of_memory, product_dtype, using_threads
from nas.training.recipes import MAX_GRAD_NORM, optimizers_for, schedule, steady_steps
from nas.training.report import History

IGNORED = -100
# With a large vocabulary, a batch's logits would outweigh the model many times over.
CHUNK_LOGITS = 2**26
# Reading a loss waits for the device, so they are read this many steps at a time.
STEPS_BETWEEN_CHECKS = 32
SECONDS_BETWEEN_SAVES = 120.0

logger = logging.getLogger(__name__)


class Trainer:
    """Steps a model's optimisers. A step never waits for the device, except to route among experts.

    Batches of `compiled_rows` rows go through a compiled graph; other sizes are too rare to be worth one.
    """

    def __init__(self, model: Decoder, optimizers: list[Optimizer], compiled_rows: int | None = None) -> None:
        self.model, self.optimizers, self.compiled_rows = model, optimizers, compiled_rows
        self.weights = list(model.parameters())
        self.device = self.weights[0].device
        self.micro_batches = 1  # doubled whenever a batch runs out of memory
        self._peaks = [group["lr"] for optimizer in optimizers for group in optimizer.param_groups]
        if compiled_rows is not None:
            torch.compiler.reset()  # or earlier shapes would use up the limit on recompilations
            self._compiled = torch.compile(model.hidden, dynamic=False)

    def step(self, inputs_BT: Tensor, targets_BT: Tensor, rate: float) -> Tensor:
        """Learn from a batch at `rate` times the peak rates. Returns its loss and gradient norm."""
        loss = self._backward(self._to_device(inputs_BT), self._to_device(targets_BT))
        norm = torch.nn.utils.clip_grad_norm_(self.weights, MAX_GRAD_NORM, foreach=True)
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        for group, peak in zip(groups, self._peaks, strict=True):
            group["lr"] = peak * rate
        for optimizer in self.optimizers:
            optimizer.step()
        self._zero_gradients()
        return torch.stack([loss, norm])

    @torch.no_grad()
    def evaluate(self, inputs_BT: Tensor, targets_BT: Tensor, batch_rows: int) -> float:
        """The mean loss, in micro-batches no larger than those of training."""
        self.model.eval()
        rows = max(1, batch_rows // self.micro_batches)
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        for inputs, targets in zip(torch.split(inputs_BT, rows), torch.split(targets_BT, rows), strict=True):
            with autocast(self.device):
                hidden_NW = self.model.hidden(self._to_device(inputs)).flatten(0, 1)
            total += summed_loss(hidden_NW, self.model.unembedding, self._to_device(targets).flatten())
        return total.item() / targets_BT.numel()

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
            self._zero_gradients()
            try:
                losses = map(
                    backward, inputs_BT.chunk(self.micro_batches), targets_BT.chunk(self.micro_batches)
                )
                return torch.stack(list(losses)).sum()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or self.micro_batches >= len(inputs_BT):
                    raise
            self.model.take_imbalance()  # releases the graph of the failed pass
            self.micro_batches *= 2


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

    The gradient of a token's logits is its probabilities minus one at the target, so each chunk's logits
    can be freed at once. Autograd would keep them all until the backward pass.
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


class Checkpoint:
    """A run's state from before its learning rate decays, from which any longer run can resume.

    `identity` is a hash of all that affects the run, except its length. The file can always be deleted.
    """

    def __init__(self, path: Path, identity: str) -> None:
        self.path, self.identity = path, identity
        self.restored_steps = 0
        self._saved_steps, self._saved_at = 0, time.monotonic()

    def restore(self, trainer: Trainer, max_steps: int) -> History:
        """Load the state if it is this run's and has at most `max_steps` steps; else start from step 0."""
        try:
            state = torch.load(self.path, map_location="cpu", weights_only=True)
        except FileNotFoundError:
            return History()
        except Exception as error:  # a damaged file can fail in the zip reader or anywhere in unpickling
            logger.warning("ignoring the unreadable checkpoint %s (%s)", self.path, type(error).__name__)
            return History()
        if not isinstance(state, dict) or state.get("identity") != self.identity:
            return History()
        self._saved_steps = len(state["losses"])
        if self._saved_steps > max_steps:
            return History()
        trainer.model.load_state_dict(state["model"])
        for optimizer, saved in zip(trainer.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        trainer.micro_batches, self.restored_steps = state["pieces"], self._saved_steps
        return History(state["losses"].tolist(), state["grad_norms"].tolist())

    @property
    def due(self) -> bool:
        return time.monotonic() - self._saved_at >= SECONDS_BETWEEN_SAVES

    def save(self, trainer: Trainer, history: History) -> None:
        """Replace the file atomically, unless it has more steps. A full disk does not end the run."""
        if len(history) <= self._saved_steps:
            return
        state = {
            "identity": self.identity,
            "model": trainer.model.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in trainer.optimizers],
            "pieces": trainer.micro_batches,
            "losses": torch.tensor(history.losses),
            "grad_norms": torch.tensor(history.grad_norms),
        }
        partial = self.path.with_name(f"{self.path.name}.{uuid.uuid4().hex}.partial")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(state, partial)
            partial.replace(self.path)
        except (OSError, RuntimeError) as error:
            logger.warning("could not write the checkpoint %s: %s", self.path, error)
        finally:
            with suppress(OSError):
                partial.unlink()
        self._saved_steps, self._saved_at = len(history), time.monotonic()


@checked
def train_on(
    model: Decoder,
    batch: Callable[[int], Batch],
    steps: int,
    proxy: Proxy,
    *,
    lr_scale: float = 1.0,
    stop: Callable[[int], bool | None] | None = None,
) -> History:
    """Train `model` in place with the proxy's recipe, at `lr_scale` times its rates.

    `batch(step)` gives inputs and targets, of which those of -100 are ignored. After every
    step, `stop(steps done)` may look at the model, and ends training by returning True.
    Raises Infeasible if the model diverges or does not fit in memory.
    """
    trainer = Trainer(model, optimizers_for(model, replace(proxy, lr_scale=proxy.lr_scale * lr_scale)))
    with using_threads(proxy.threads), fitting_in_memory(model.shape):
        return run_steps(trainer, batch, steps, stop=stop)


@torch.enable_grad()
def run_steps(
    trainer: Trainer,
    batch: Callable[[int], Batch],
    steps: int,
    *,
    checkpoint: Checkpoint | None = None,
    stop: Callable[[int], bool | None] | None = None,
) -> History:
    """Take `steps` steps of the schedule, resuming from the checkpoint if there is one."""
    model, steady = trainer.model.train(), steady_steps(steps)
    history = checkpoint.restore(trainer, steady) if checkpoint else History()
    unread: list[Tensor] = []
    for done in range(len(history) + 1, steps + 1):
        unread.append(trainer.step(*batch(done - 1), schedule(done - 1, steps)))
        if stop or done % STEPS_BETWEEN_CHECKS == 0 or done in (steady, steps):
            losses, norms = torch.stack(unread).T.tolist()
            history.extend(losses, norms, model.shape.vocab)
            unread.clear()
            if checkpoint and (done == steady or (done < steady and checkpoint.due)):
                checkpoint.save(trainer, history)
        if stop is not None:
            model.eval()
            with torch.no_grad():
                if stop(done):
                    break
            model.train()
    model.eval()
    return history
