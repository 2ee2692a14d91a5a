from typing import Any

from nas.shape.families.base import ShapeFields
from nas.shape.families.llama import LlamaLike


class Granite(LlamaLike):
    """A Llama with four constant multipliers."""

    model_type, class_name = "granite", "GraniteForCausalLM"
    uncountable = ("attention_bias", "mlp_bias")

    def settings(self, shape: ShapeFields, context: int) -> dict[str, Any]:
        return super().settings(shape, context) | {"attention_multiplier": shape.layers[0].head_dim ** -0.5}
