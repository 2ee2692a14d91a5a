from nas.shape.families.qwen2 import Qwen2


class Qwen3(Qwen2):
    model_type, class_name = "qwen3", "Qwen3ForCausalLM"
    defaults = Qwen2.defaults | {"head_dim": 128}
    uncountable = ("attention_bias",)
    qkv_bias, qk_norm = False, True
