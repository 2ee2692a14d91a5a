"""Training a shape on a task, and marking its answers."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

import nas
from nas.model import Decoder
from nas.training import new_model, train_on

from ._tasks import IGNORED, Items, Lessons, generator

_MARKED_AT_ONCE = 4096  # tokens


class Marks(NamedTuple):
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
def mark(model: Decoder, items: Items, answers: int | None = None) -> Marks:
    """With `answers`, the model chooses among that many first tokens, so that a blind guess is at chance."""
    rows, device = max(1, _MARKED_AT_ONCE // items.inputs.shape[1]), model.unembedding.device
    moved = (part.to(device) for part in tensors(items))
    right, losses = [], []
    for inputs_BT, targets_BT in zip(*(torch.split(part, rows) for part in moved), strict=True):
        logits_BTV = model(inputs_BT)
        right.append(logits_BTV[..., :answers].argmax(-1) == targets_BT)
        loss_N = F.cross_entropy(logits_BTV.flatten(0, 1), targets_BT.flatten(), reduction="none")
        losses.append(loss_N.view_as(targets_BT))
    return Marks(items.targets != IGNORED, torch.cat(right).cpu().numpy(), torch.cat(losses).cpu().numpy())


def tensors(items: Items) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.from_numpy(items.inputs), torch.from_numpy(items.targets)


def task_model(candidate: nas.Candidate, vocab: int, length: int) -> Decoder:
    """The proxy's layers, untrained, with a task's vocabulary and room for its longest row."""
    shape = candidate.proxy_shape
    positions = max(shape.positions, length) if shape.positions else 0
    return new_model(replace(shape, vocab=vocab, positions=positions), candidate.proxy, candidate.seed)


def learn(
    candidate: nas.Candidate,
    vocab: int,
    answers: int,
    draw: Callable[[np.random.Generator, int], Items],
    test: Items,
) -> Marks:
    """Train the proxy's layers from scratch on batches from `draw`, and mark them on `test`."""
    lessons, rng = Lessons.read(candidate.options), generator(candidate.seed)
    model = task_model(candidate, vocab, test.inputs.shape[1])
    train_on(
        model,
        lambda _: tensors(draw(rng, lessons.batch)),
        lessons.steps,
        candidate.proxy,
        lr_scale=lessons.lr_scale,
    )
    return mark(model, test, answers)
