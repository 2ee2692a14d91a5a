"""A worker's GPU between measurements: its share of the memory, the reference model, and what is freed."""

import sys
from functools import partial
from typing import Any

from nas.engine.measure.request import BoundObjective
from nas.plugins import Runtime
from nas.shape import Shape

# A reference that takes at most this share of a GPU stays there while proxies are trained.
_SMALL_REFERENCE = 0.05


class ReferenceCache:
    """The reference model, which is built once and timed in turns with one shape after another."""

    def __init__(self) -> None:
        self._key: tuple[Runtime, Shape] | None = None
        self._model: Any = None
        self._users: set[str] = set()

    def get(self, objective: BoundObjective, shape: Shape) -> Any:
        self._users.add(objective.name)
        if self._key != (key := (objective.load_runtime(), shape)):
            self.clear()  # first, as both may not fit
            self._model, self._key = key[0].prepare(shape), key
        return self._model

    def clear(self) -> None:
        """Drop the model, and with it any file, process or GPU memory that it holds."""
        self._key = self._model = None

    def make_room_for(self, objective: BoundObjective) -> None:
        """Drop a model on the GPU, unless this objective has used it before or it is in nobody's way."""
        if self._key is None:
            return
        runtime, shape = self._key
        if runtime.serving.device != "cuda" and not runtime.serving.gpu_layers:
            return
        if objective.name in self._users and objective.load_runtime() is runtime:
            return
        if objective.needs == "trained" and runtime.uses_pytorch:
            from nas.model import cuda

            if runtime.weight_bytes(shape) <= _SMALL_REFERENCE * cuda.usable_memory():
                return
        self.clear()
        release_memory()


references = ReferenceCache()


def cap_memory(objective: BoundObjective) -> None:
    """Keep PyTorch to the objective's share of a GPU, or one shape could make others run out of memory."""
    share = objective.resources.get("GPU", 0)
    if 0 < share < 1 or (share and "torch" in sys.modules):
        import torch

        # Only if CUDA comes to be used: starting it takes memory, and an objective may need to fork first.
        cap = partial(torch.cuda.set_per_process_memory_fraction, float(min(share, 1)))
        torch.cuda._lazy_call(cap)  # type: ignore[no-untyped-call]


def release_memory() -> None:
    """Free what the last measurement left on the GPU. If it used none, this loads no PyTorch."""
    if (torch := sys.modules.get("torch")) is not None and torch.cuda.is_initialized():
        from nas.model import cuda

        cuda.release_memory()
