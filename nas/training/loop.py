"""The training loop, and its checkpoints."""

import logging
import time
import uuid
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from nas.arguments import checked
from nas.model import Decoder
from nas.settings import Proxy
from nas.training.batches import Batch
from nas.training.device import fitting_in_memory, using_threads
from nas.training.graphs import make_trainer
from nas.training.recipes import optimizers_for, schedule, steady_steps
from nas.training.report import History
from nas.training.trainer import Trainer

# Reading a loss waits for the device, so they are read this many steps at a time.
STEPS_BETWEEN_CHECKS = 32
SECONDS_BETWEEN_SAVES = 120.0

logger = logging.getLogger(__name__)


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
    optimizers = optimizers_for(model, replace(proxy, lr_scale=proxy.lr_scale * lr_scale))
    # These batches may have any size, and each would be compiled anew.
    trainer = make_trainer(model, optimizers, "auto" if proxy.mode == "compiled" else proxy.mode)
    with using_threads(proxy.threads), fitting_in_memory(model.shape), closing(trainer):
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
