"""Training steps that are replayed as CUDA graphs, compiled, or both.

A batch is taken in micro-batches of one size. One graph adds a micro-batch's gradients, and another steps
the optimisers, so the same two serve a batch of any number of micro-batches, at any learning rate.
"""

import logging
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.optim import Optimizer

from nas.errors import BadInput, headline, is_out_of_memory
from nas.model import Decoder, cuda
from nas.model.feed_forward import experts_in
from nas.settings import GRAPH_NEEDS_A_GPU, Mode
from nas.timer import Step
from nas.training.costs import CHUNK_LOGITS, COMPILED_CHUNK_LOGITS
from nas.training.device import autocast
from nas.training.trainer import IGNORED, Trainer, chunk_gradients

# These first steps of a size are real ones. They create the optimisers' state, compile, and tune kernels.
STEPS_BEFORE_CAPTURE = 2
# Each distinct layer is a recompilation of the same function, of which PyTorch would allow 8.
_RECOMPILATIONS = dict.fromkeys(["recompile_limit", "accumulated_recompile_limit"], 2**16)
_ACCUMULATE, _UPDATE = range(2)  # the order of the two graphs

logger = logging.getLogger(__name__)


def make_trainer(model: Decoder, optimizers: list[Optimizer], mode: Mode, rows: int | None = None) -> Trainer:
    """With "auto", a GPU gets graphs. A micro-batch has at most `rows`. Experts may rule graphs out."""
    device = model.unembedding.device
    if mode == "graph" and not cuda.is_gpu(device):
        raise BadInput(f"proxy.mode: {GRAPH_NEEDS_A_GPU}")
    with autocast(device):
        fused = all(layer.fused for layer in experts_in(model))
    captures = mode != "eager" and cuda.is_gpu(device) and fused
    if captures or mode == "compiled":
        return GraphTrainer(model, optimizers, rows, captures, compiles=mode == "compiled")
    return Trainer(model, optimizers)


class GraphTrainer(Trainer):
    """All that changes between steps is copied into tensors that stay in place, as do the gradients."""

    def __init__(
        self, model: Decoder, optimizers: list[Optimizer], rows: int | None, captures: bool, compiles: bool
    ) -> None:
        super().__init__(model, optimizers)
        self._most_rows, self._captures = rows, captures
        self._rate, self._share, self._part, self._loss, self._norm = (
            torch.zeros((), device=self.device) for _ in range(5)
        )
        self._inputs = self._targets = torch.empty(0)
        self._gradients: list[Tensor] = []
        self._graphs: list[Step] = []
        self._warm_steps = 0
        if compiles:
            # Layer by layer, so that equal layers are compiled once.
            self._blocks = [torch.compile(block, dynamic=False) for block in model.blocks]  # type: ignore[misc]
            self._chunk_gradients = torch.compile(chunk_gradients, dynamic=False)
            self._chunk_logits = COMPILED_CHUNK_LOGITS

    @property
    def mode(self) -> Mode:  # type: ignore[override]
        return "compiled" if self._blocks else "graph" if self._captures else "eager"

    def step(self, inputs_BT: Tensor, targets_BT: Tensor, rate: float) -> Tensor:
        self._rate.fill_(rate)
        with torch._dynamo.config.patch(_RECOMPILATIONS) if self._blocks else nullcontext():
            self._backward(self._to_device(inputs_BT), self._to_device(targets_BT))
        self._run(_UPDATE)
        self._warm_steps += 1
        return torch.stack([self._loss, self._norm])

    def close(self) -> None:
        super().close()
        self._gradients = []
        self._drop_graphs()

    def _micro_rows(self, batch_rows: int) -> int:
        return super()._micro_rows(min(batch_rows, self._most_rows or batch_rows))

    def _zero_gradients(self) -> None:
        if not self._gradients:
            learned = [weight for weight in self.weights if weight.requires_grad]
            self._gradients = [torch.empty_like(weight) for weight in learned]
            for weight, gradient in zip(learned, self._gradients, strict=True):
                weight.grad = gradient
        torch._foreach_zero_([*self._gradients, self._loss])

    def _micro_steps(self, inputs_BT: Tensor, targets_BT: Tensor, share: Tensor) -> Tensor:
        rows = self._micro_rows(len(inputs_BT))
        if self._inputs.shape != (size := (rows, inputs_BT.size(1))):
            self._drop_graphs()
            self._inputs, self._targets = inputs_BT.new_empty(size), targets_BT.new_empty(size)
        if self._captures and not self._graphs and self._warm_steps >= STEPS_BEFORE_CAPTURE:
            self._capture()
        if spare := -len(inputs_BT) % rows:
            inputs_BT = torch.cat([inputs_BT, inputs_BT[:spare]])
            targets_BT = torch.cat([targets_BT, torch.full_like(targets_BT[:spare], IGNORED)])
        self._share.copy_(share)
        self._part.fill_(rows / len(inputs_BT))
        for inputs, targets in zip(torch.split(inputs_BT, rows), torch.split(targets_BT, rows), strict=True):
            self._inputs.copy_(inputs)
            self._targets.copy_(targets)
            self._run(_ACCUMULATE)
        return self._loss

    def _steps(self) -> list[Step]:
        return [
            lambda: self._loss.add_(self._accumulate(self._inputs, self._targets, self._share, self._part)),
            lambda: self._norm.copy_(self._update(self._rate)),
        ]

    def _run(self, index: int) -> None:
        with cuda.warming_up() if self._captures and not self._graphs else nullcontext():
            (self._graphs or self._steps())[index]()

    def _capture(self) -> None:
        """Fused AdamW needs no change for a graph, but insists on being told, and warns if told too early."""
        try:
            for group in self._groups():
                group["capturable"] = True
            self._graphs = cuda.capture(*self._steps())
        finally:
            for group in self._groups():
                group["capturable"] = False

    def _drop_graphs(self) -> None:
        self._graphs, self._warm_steps = [], 0
        for group, peak in zip(self._groups(), self._peaks, strict=True):
            group["lr"] = peak  # the last one lies in the graphs' memory, and would keep it

    def _adapt(self, error: Exception, batch_rows: int) -> bool:
        self._drop_graphs()
        if is_out_of_memory(error):
            if self._micro_rows(batch_rows) > 1:
                self.micro_batches *= 2
                return True
            captured, self._captures = self._captures, False  # a graph's memory is packed less tightly
            return captured
        if self._blocks and isinstance(error, torch._dynamo.exc.TorchDynamoException):
            logger.warning("training without compiling, which failed: %s", headline(error))
            self._blocks, self._chunk_gradients, self._chunk_logits = (), chunk_gradients, CHUNK_LOGITS
            return True
        return False
