"""The contract for runtimes: the software that serves a model, and so decides its speed and size."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any, ClassVar

from nas.arguments import checked
from nas.errors import BadInput, brief
from nas.settings import Serving
from nas.shape import Shape
from nas.shape.explanation import Explanation, Note, explain
from nas.timer import SECONDS, Phase, Step, Timing, time_in_turns
from nas.units import DTYPE_BYTES


class Runtime(ABC):
    """Sizes, prepares and times shapes. A subclass needs only `version`, `prepare` and `step`.

    It may add the method `peak_memory(model)`: the most bytes held during a prefill, weights included.

    Attributes:
        warnings: Shown with its timings.
        multiples: What widths and d_ff should divide by, the best first. Spaces take the first that suits.
        quants, kv_dtypes: The values that `serving.quant` and `serving.kv_dtype` may have.
        splits_layers: It obeys `serving.gpu_layers`, and splits a model over devices by layers alone.
        platforms: Those of the hardware that it runs on, if not all.
        uses_pytorch: PyTorch's threads and seed are set for it, and its version is stored with timings.
    """

    peak_memory: Callable[[Any], int]
    warnings: Sequence[str] = ()
    multiples: Sequence[int] = ()
    quants: ClassVar[Sequence[str]] = ()
    kv_dtypes: ClassVar[Sequence[str]] = tuple(DTYPE_BYTES)
    splits_layers: ClassVar[bool] = False
    platforms: ClassVar[Sequence[str]] = ()
    uses_pytorch: ClassVar[bool] = False

    @classmethod
    def defaults(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Its own values for the serving settings that are not among those `given`."""
        return {}

    @checked
    def __init__(self, serving: Serving) -> None:
        """Raise `nas.BadInput` here if it cannot serve with these settings."""
        self.serving = serving

    @abstractmethod
    def version(self) -> str:
        """Its version and build, or `nas.BadInput` if it is not installed. Versions are never mixed."""

    def objection(self, shape: Shape) -> str | None:
        """Why it cannot run the shape, or None if it can."""
        return None

    def _require(self, shape: Shape) -> None:
        if reason := self.objection(shape):
            raise BadInput(f"{self.serving.runtime} cannot run this shape: {reason}")

    @checked
    def weight_bytes(self, shape: Shape) -> int:
        """The size of the weights. It is asked for hundreds of shapes, so it must not build a model."""
        return shape.params.total * DTYPE_BYTES[self.serving.dtype]

    @checked
    def bytes_per_weight(self, shape: Shape) -> tuple[float, float]:
        """The mean size of a weight in the layers, and in the unembedding, for the cost model."""
        size = self.weight_bytes(shape) / shape.params.total
        return size, size

    @checked
    def cache_bytes(self, shape: Shape) -> int:
        """The size of a full KV cache. It must not build a model either."""
        return shape.kv_bytes(self.serving.context, self.serving.batch, self.serving.kv_dtype)

    def notes(self, shape: Shape) -> Iterable[str]:
        """Where the shape wastes memory or time in this runtime."""
        return ()

    @checked
    def explain(self, shape: Shape, uniform: Shape | None = None) -> Explanation:
        """As `nas.explain`, with this runtime's sizes and notes. Raises BadInput if it objects."""
        self._require(shape)
        serving = self.serving
        settings = {name: getattr(serving, name) for name in ("context", "batch", "dtype", "kv_dtype")}
        plain = explain(shape, uniform=uniform, **settings)
        return replace(
            plain,
            conditions=settings | {"runtime": serving.runtime, "quant": serving.quant},
            kv_bytes=self.cache_bytes(shape),
            weight_bytes=self.weight_bytes(shape),
            notes=(*(Note("runtime", text, serving.runtime) for text in self.notes(shape)), *plain.notes),
        )

    @abstractmethod
    def prepare(self, shape: Shape) -> Any:
        """A model with random weights, ready to run: any object that has the shape as its `shape`."""

    @abstractmethod
    def step(self, model: Any, phase: Phase) -> Step:
        """A function, called many times, that does `decode` (one token, with a full cache) or `prefill`."""

    def timing_seconds(self, shape: Shape) -> float | None:
        """Roughly how long preparing and timing the shape takes, for plans. None assumes PyTorch's time."""
        return None

    def clock(self) -> float:
        """The time in seconds, read before and after each step. Wait here for any asynchronous device."""
        return perf_counter()

    @checked
    def time(self, model: Any, reference: Any, phase: Phase, seconds: float = SECONDS) -> Timing:
        """Time the model's step in turns with the reference's, for at least `seconds`."""
        return time_in_turns(self.step(model, phase), self.step(reference, phase), self.clock, seconds)


def check_settings(runtime: type[Runtime], serving: Serving) -> None:
    """Raise BadInput for a setting that the runtime does not declare."""
    if serving.quant is not None:
        check_quant(serving.quant, runtime.quants)
    if serving.kv_dtype not in runtime.kv_dtypes:
        raise BadInput(f"it has no kv_dtype {serving.kv_dtype}; choose from {', '.join(runtime.kv_dtypes)}")
    if serving.gpu_layers is not None and not runtime.splits_layers:
        raise BadInput("it cannot put only some layers on a GPU; remove gpu_layers")


def check_quant(quant: str, known: Sequence[str]) -> None:
    if quant not in known:
        hint = (
            f"choose from {', '.join(known)}"
            if known
            else "it has none, and `nas runtimes` lists those that do"
        )
        raise BadInput(f"unknown quantisation {brief(quant)}; {hint}")
