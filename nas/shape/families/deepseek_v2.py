from nas.shape.families.deepseek_v3 import DeepseekV3


class DeepseekV2(DeepseekV3):
    model_type, class_name = "deepseek_v2", "DeepseekV2ForCausalLM"
    defaults = DeepseekV3.defaults | {
        "vocab_size": 102400,
        "max_position_embeddings": 2048,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "moe_intermediate_size": 1407,
        "n_routed_experts": 64,
        "num_experts_per_tok": None,
        "n_shared_experts": 2,
        "first_k_dense_replace": 0,
        "n_group": None,
        "topk_group": None,
    }
    aliases = {"num_experts": "n_routed_experts"}
    uncountable = ("attention_bias", "mlp_bias")
    heads_divide_width, balances_by_bias = True, False
