from nas.shape.families.llama import LlamaLike
from nas.shape.parts.base import Traits


class Olmo2(LlamaLike):
    model_type, class_name = "olmo2", "Olmo2ForCausalLM"
    defaults = {**LlamaLike.defaults, "vocab_size": 50304}
    uncountable = ("attention_bias",)
    qk_norm, traits = True, Traits(pre_norms=False, post_norms=True, wide_qk_norm=True)
    tensor_names = LlamaLike.tensor_names | {
        "attention_post_norm": ["post_attention_layernorm"],
        "ff_post_norm": ["post_feedforward_layernorm"],
    }
