"""A run's state from before its decay, from which any longer run can go on. It can always be thrown away."""

import logging
import time
import uuid
from contextlib import suppress
from pathlib import Path

import torch

from nas.training.history import History
from nas.training.trainer import Trainer

SECONDS_BETWEEN_SAVES = 120.0

logger = logging.getLogger(__name__)


class Checkpoint:
    """A file that belongs to the run that `identity` names: all that affects it, except its length."""

    def __init__(self, path: Path, identity: str) -> None:
        self.path, self.identity = path, identity
        self.restored_steps = 0
        self._saved_steps, self._saved_at = 0, time.monotonic()

    def restore(self, trainer: Trainer, most_steps: int) -> History:
        """Load the state if it is this run's and no further on than `most_steps`; else start afresh."""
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
        if self._saved_steps > most_steps:
            return History()
        trainer.model.load_state_dict(state["model"])
        for optimizer, saved in zip(trainer.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        trainer.pieces, self.restored_steps = state["pieces"], self._saved_steps
        return History(state["losses"].tolist(), state["grad_norms"].tolist())

    @property
    def due(self) -> bool:
        return time.monotonic() - self._saved_at >= SECONDS_BETWEEN_SAVES

    def save(self, trainer: Trainer, history: History) -> None:
        """Replace the file in one move, unless it is further on. A full disk does not end the run."""
        if len(history) <= self._saved_steps:
            return
        state = {
            "identity": self.identity,
            "model": trainer.model.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in trainer.optimizers],
            "pieces": trainer.pieces,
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
