"""The contract for runtimes: the software that serves a model, and so decides its speed and size."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, ClassVar

from nas.arguments import checked
from nas.settings import Serving
from nas.shape import Shape
from nas.timer import SECONDS, Phase, Step, Timing, time_in_turns
from nas.units import DTYPE_BYTES


class Runtime(ABC):
    """Sizes, prepares and times shapes. A subclass needs only `version`, `prepare` and `step`.

    It may add the method `peak_memory(model)`: the most bytes held during a prefill, weights included.
    `warnings` are shown with its timings. Set `uses_pytorch` if it runs on PyTorch, whose threads and seed
    are then set for it, and whose version is stored with its timings.
    """

    peak_memory: Callable[[Any], int]
    warnings: Sequence[str] = ()
    uses_pytorch: ClassVar[bool] = False

    @checked
    def __init__(self, serving: Serving) -> None:
        """Raise `nas.BadInput` here if the runtime is not installed, or cannot serve with these settings."""
        self.serving = serving

    @abstractmethod
    def version(self) -> str:
        """Its version and build. Measurements from different versions are never mixed."""

    def objection(self, shape: Shape) -> str | None:
        """Why it cannot run the shape, or None if it can."""
        return None

    @checked
    def weight_bytes(self, shape: Shape) -> int:
        """The size of the weights. It is asked for hundreds of shapes, so it must not build a model."""
        return shape.params.total * DTYPE_BYTES[self.serving.dtype]

    @checked
    def cache_bytes(self, shape: Shape) -> int:
        """The size of a full KV cache. It must not build a model either."""
        return shape.kv_bytes(self.serving.context, self.serving.batch, self.serving.kv_dtype)

    @abstractmethod
    def prepare(self, shape: Shape) -> Any:
        """A model with random weights, ready to run: any object that has the shape as its `shape`."""

    @abstractmethod
    def step(self, model: Any, phase: Phase) -> Step:
        """A function, called many times, that does `decode` (one token, with a full cache) or `prefill`."""

    def clock(self) -> float:
        """The time in seconds, read before and after each step. Wait here for any asynchronous device."""
        return perf_counter()

    @checked
    def time(self, model: Any, reference: Any, phase: Phase, seconds: float = SECONDS) -> Timing:
        """Time the model's step in turns with the reference's, for at least `seconds`."""
        return time_in_turns(self.step(model, phase), self.step(reference, phase), self.clock, seconds)
