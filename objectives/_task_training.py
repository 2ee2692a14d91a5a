"""Training a shape on a task, and scoring its answers."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

import nas
from nas.model import Decoder
from nas.shape import scale_windows
from nas.training import new_model, train_on

from ._tasks import IGNORED, Batch, TrainingOptions, generator

_SCORED_AT_ONCE = 4096  # tokens


class Scores(NamedTuple):
    """For each position: whether it has a target, whether the likeliest token is that, and the loss."""

    asked: NDArray[np.bool_]
    right: NDArray[np.bool_]
    losses: NDArray[np.float32]

    @property
    def accuracy(self) -> float:
        return float(self.right[self.asked].mean())

    @property
    def loss(self) -> float:
        return float(self.losses[self.asked].mean())


@torch.no_grad()
def score(model: Decoder, batch: Batch, answers: int | None = None) -> Scores:
    """Score a batch. With `answers`, only the first that many tokens count as predictions."""
    rows, device = max(1, _SCORED_AT_ONCE // batch.inputs.shape[1]), model.unembedding.device
    moved = (part.to(device) for part in tensors(batch))
    right, losses = [], []
    for inputs_BT, targets_BT in zip(*(torch.split(part, rows) for part in moved), strict=True):
        logits_BTV = model(inputs_BT)
        right.append(logits_BTV[..., :answers].argmax(-1) == targets_BT)
        loss_N = F.cross_entropy(logits_BTV.flatten(0, 1), targets_BT.flatten(), reduction="none")
        losses.append(loss_N.view_as(targets_BT))
    return Scores(batch.targets != IGNORED, torch.cat(right).cpu().numpy(), torch.cat(losses).cpu().numpy())


def tensors(batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.from_numpy(batch.inputs), torch.from_numpy(batch.targets)


def task_model(candidate: nas.Candidate, vocab: int, length: int, keep_windows: bool = False) -> Decoder:
    """The proxy's layers, untrained, with a task's vocabulary, and its longest row as their context."""
    shape = candidate.proxy_shape
    if not keep_windows:
        shape = scale_windows(shape, candidate.proxy.context, length)
    positions = max(shape.positions, length) if shape.positions else 0
    return new_model(replace(shape, vocab=vocab, positions=positions), candidate.proxy, candidate.seed)


def train_from_scratch(
    candidate: nas.Candidate,
    options: TrainingOptions,
    vocab: int,
    answers: int,
    draw: Callable[[np.random.Generator, int], Batch],
    test: Batch,
) -> Scores:
    """Train the proxy's layers from scratch on batches from `draw`, and score them on `test`."""
    rng = generator(candidate.seed)
    model = task_model(candidate, vocab, test.inputs.shape[1])
    train_on(
        model,
        lambda _: tensors(draw(rng, options.batch)),
        options.steps,
        candidate.proxy,
        lr_scale=options.lr_scale,
    )
    return score(model, test, answers)
