"""The training loop."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from nas.model import Decoder
from nas.settings import Proxy
from nas.training.checkpoint import Checkpoint
from nas.training.device import fitting_in_memory, using_threads
from nas.training.history import History
from nas.training.recipes import optimizers_for, schedule, steady_steps
from nas.training.trainer import Trainer
from nas.training.windows import Batch

# Reading a loss waits for the device, so they are read this many steps at a time.
STEPS_BETWEEN_CHECKS = 32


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
    """Take `steps` steps of the schedule, less those that the checkpoint holds."""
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
