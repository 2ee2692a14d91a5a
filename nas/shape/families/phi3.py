"""Phi-3 and Phi-4."""

from collections.abc import Mapping
from typing import Any

from nas.errors import BadInput
from nas.shape.families.base import Config, ShapeFields
from nas.shape.families.llama import LlamaLike
from nas.shape.families.mistral import Mistral


class Phi3(Mistral):
    model_type, class_name = "phi3", "Phi3ForCausalLM"
    defaults = {
        **LlamaLike.defaults,
        "vocab_size": 32064,
        "max_position_embeddings": 4096,
        "hidden_size": 3072,
        "intermediate_size": 8192,
    }
    tensor_names = LlamaLike.tensor_names | {
        "attention.qkv": ["self_attn.qkv_proj"],
        "ff.up": ["mlp.gate_up_proj"],
    }

    def refitted(self, config: Config, shape: ShapeFields) -> dict[str, Any]:
        """LongRoPE has a factor for each frequency of a head, so another head size needs other lists."""
        for key in ("rope_scaling", "rope_parameters"):
            if isinstance(rope := config.get(key), Mapping) and "long_factor" in rope:
                share = rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1
                lists = {name: rope.get(name) or () for name in ("short_factor", "long_factor")}
                if not (isinstance(share, int | float) and 0 < share <= 1):
                    raise BadInput(f"partial_rotary_factor must be above 0 and at most 1, not {share!r:.40}")
                if not all(isinstance(factors, list) for factors in lists.values()):
                    raise BadInput(f"{key} needs the lists short_factor and long_factor")
                count = int(shape.layers[0].head_dim * share) // 2
                resampled = {
                    name: [factors[index * len(factors) // count] for index in range(count)]
                    for name, factors in lists.items()
                }
                return {key: {**rope, **resampled}}
        return {}
