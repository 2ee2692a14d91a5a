"""Runtimes that load stock model classes. All but vLLM are known only to the cost model."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NoReturn

from nas.errors import BadInput
from nas.plugins import Runtime
from nas.shape import Shape
from nas.timer import Phase
from nas.units import DTYPE_BYTES

_LATENT_KERNEL = (512, 64)


class StockRuntime(Runtime):
    """`quant_bytes` has the size of a quantised weight. Embeddings and norms stay in the dtype."""

    # As in GPTQ and AWQ, 128 whole numbers share a 16-bit scale and a zero point.
    quant_bytes: ClassVar[Mapping[str, float]] = {"fp8": 1, "int8": 1 + 3 / 128, "int4": 0.5 + 2.5 / 128}
    quants = tuple(quant_bytes)
    multiples = (64, 32)

    @classmethod
    def defaults(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"dtype": "bfloat16"}

    def objection(self, shape: Shape) -> str | None:
        return None if shape.stock else "it needs a stock model class, and none has these layers"

    def notes(self, shape: Shape) -> Iterator[str]:
        layer = shape.layers[0]
        if layer.kv_rank and (layer.kv_rank, layer.rope_dim) != _LATENT_KERNEL:
            yield (
                "Its fast kernels for latent attention are written for DeepSeek's sizes, a rank of "
                f"{_LATENT_KERNEL[0]} and a rope_dim of {_LATENT_KERNEL[1]}. Check that yours takes these."
            )

    def bytes_per_weight(self, shape: Shape) -> tuple[float, float]:
        size = DTYPE_BYTES[self.serving.dtype]
        return self.quant_bytes.get(self.serving.quant or "", size), size

    def weight_bytes(self, shape: Shape) -> int:
        params, (narrow, wide) = shape.params, self.bytes_per_weight(shape)
        return round(
            (params.attention + params.feed_forward) * narrow + (params.embedding + params.norms) * wide
        )


class PredictedRuntime(StockRuntime):
    def version(self) -> NoReturn:
        raise BadInput("its timings are only predicted; set serving.hardware (--hardware)")

    def prepare(self, shape: Shape) -> NoReturn:
        self.version()

    def step(self, model: Any, phase: Phase) -> NoReturn:
        self.version()


class SGLang(PredictedRuntime):
    """Serves stock shapes on GPUs. Its timings are only predicted."""

    platforms = ("cuda", "rocm")


class TensorRTLLM(PredictedRuntime):
    """Serves stock shapes on NVIDIA's GPUs. Its timings are only predicted."""

    platforms = ("cuda",)


class RKLLM(PredictedRuntime):
    """Serves stock shapes on Rockchip's NPUs. Its timings are only predicted."""

    quant_bytes: ClassVar[Mapping[str, float]] = {"w8a8": 1, "w4a16": 0.5}
    quants = tuple(quant_bytes)
    kv_dtypes = ("float16",)
    platforms = ("rknn",)

    @classmethod
    def defaults(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"quant": "w8a8", "dtype": "float16", "kv_dtype": "float16"}

    def bytes_per_weight(self, shape: Shape) -> tuple[float, float]:
        return super().bytes_per_weight(shape)[0], 1

    def weight_bytes(self, shape: Shape) -> int:
        """The NPU has an 8-bit unembedding, beside a 16-bit embedding that it never shares."""
        layers = shape.params.non_embedding * self.bytes_per_weight(shape)[0]
        return round(layers + 3 * shape.vocab * shape.d_model)
