"""What llama.cpp and ONNX Runtime share: they run in this process, at the speed of its memory."""

from typing import Any

from nas.plugins import Runtime
from nas.shape import Shape
from nas.timer import SECONDS, Phase, Timing, blocks_seconds, cpu_clock, time_in_blocks

# Nominal bytes per second on one core: read by a decoding step, and written to set a timing up.
_BANDWIDTH, _SETTING_UP = 6e9, 5e7


class NativeRuntime(Runtime):
    """Its `step` must be quick to call, as a timing makes a new cache for each of its blocks."""

    @property
    def on_gpu(self) -> bool:
        return self.serving.device == "cuda"

    def objection(self, shape: Shape) -> str | None:
        if 0 < shape.positions < self.serving.context:
            return (
                f"it has learned {shape.positions:,} positions, and the context is {self.serving.context:,}"
            )
        return None

    def clock(self) -> float:
        """A step waits for its logits, so a GPU needs no synchronising."""
        return super().clock() if self.on_gpu else cpu_clock(self.serving.threads)

    def time(self, model: Any, reference: Any, phase: Phase, seconds: float = SECONDS) -> Timing:
        return time_in_blocks(
            lambda: [self.step(model, phase), self.step(reference, phase)], self.clock, seconds
        )

    def timing_seconds(self, shape: Shape) -> float:
        size = self.weight_bytes(shape) + self.cache_bytes(shape)
        return size / _SETTING_UP + blocks_seconds(size / _BANDWIDTH)
