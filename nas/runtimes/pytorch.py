"""The `eager`, `graph` and `compiled` runtimes. PyTorch is imported on first use, so sizes are instant."""

from dataclasses import replace
from importlib.metadata import version
from typing import TYPE_CHECKING

from nas.errors import BadInput
from nas.plugins import Runtime
from nas.settings import GRAPH_NEEDS_A_GPU, Serving
from nas.shape import Shape
from nas.timer import SECONDS, Phase, Step, Timing

if TYPE_CHECKING:
    from nas.model import Decoder


class PyTorch(Runtime):
    """Serves a `nas.model.Decoder`, as it is or through `torch.compile`. It runs every shape but a hybrid."""

    uses_pytorch = True

    def version(self) -> str:
        return version("torch")

    def prepare(self, shape: Shape) -> "Decoder":
        from nas.model import served_model

        return served_model(shape, self.serving)

    def step(self, model: "Decoder", phase: Phase) -> Step:
        from nas.model import serving_step

        return serving_step(model, self.serving, phase)

    def time(self, model: "Decoder", reference: "Decoder", phase: Phase, seconds: float = SECONDS) -> Timing:
        from nas.model import time_against

        return time_against(model, reference, self.serving, phase, seconds)

    def peak_memory(self, model: "Decoder") -> int:
        from nas.model.serving import peak_bytes

        return peak_bytes(model, replace(self.serving, runtime="eager"))


class Graph(PyTorch):
    """Replays a `nas.model.Decoder` as a CUDA graph, as servers do, so launching kernels takes no time."""

    platforms = ("cuda", "rocm")

    def __init__(self, serving: Serving) -> None:
        super().__init__(serving)
        if serving.device != "cuda":
            raise BadInput(GRAPH_NEEDS_A_GPU)
