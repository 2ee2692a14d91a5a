"""Hugging Face configs at random small sizes, and the models that transformers builds from them."""

import json
import random

import pytest

SEARCHABLE = [
    *("gemma2", "gemma3_text", "phi3", "olmo2", "granite", "smollm3", "gpt_neox", "gpt_oss", "glm4_moe"),
    *("deepseek_v2", "deepseek_v3"),
]
HYBRIDS = ["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "lfm2", "nemotron_h"]


def random_config(kind, seed):
    rng = random.Random(f"{kind} {seed}")
    pick, flag = rng.randint, lambda: rng.random() < 0.5
    kv_heads, head_dim, depth, experts = pick(1, 2), rng.choice([8, 16]), pick(2, 7), 2 * pick(2, 4)
    heads = kv_heads * pick(1, 3)
    config = {
        "model_type": kind,
        "vocab_size": pick(256, 300),
        "hidden_size": heads * head_dim,
        "intermediate_size": pick(9, 70),
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "tie_word_embeddings": flag(),
        "max_position_embeddings": 64,
        "pad_token_id": 0,
        "bos_token_id": 3,
        "eos_token_id": 4,
    }
    heads_apart = {"head_dim": rng.choice([8, 24])}
    local = [rng.choice(["sliding_attention", "full_attention"]) for _ in range(depth)]
    window = {"sliding_window": pick(3, 9)} | ({"layer_types": local} if seed % 2 else {})
    routed = {"moe_intermediate_size": 4 * pick(1, 5), "num_experts_per_tok": pick(1, 3)}
    shared = routed | {
        "n_routed_experts": experts,
        "n_shared_experts": pick(1, 2),
        "n_group": 1,
        "topk_group": 1,
    }
    shared["first_k_dense_replace"] = pick(0, depth - 1)
    latent = {
        "kv_lora_rank": 2 * pick(2, 9),
        "q_lora_rank": rng.choice([None, 11]),
        "num_key_value_heads": heads,
    }
    latent |= {
        "qk_nope_head_dim": 2 * pick(2, 5),
        "qk_rope_head_dim": 2 * pick(1, 3),
        "v_head_dim": pick(3, 20),
    }
    delta = heads_apart | {"full_attention_interval": 2, "linear_conv_kernel_dim": pick(2, 4)}
    delta |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2 * pick(1, 3)}
    delta |= {"linear_key_head_dim": pick(3, 9), "linear_value_head_dim": pick(3, 9)}
    sparse = routed | {"num_experts": experts, "shared_expert_intermediate_size": pick(3, 30)}
    own = {
        "gemma2": heads_apart | window,
        "gemma3_text": heads_apart | window | {"sliding_window_pattern": pick(2, 4)},
        "phi3": {"sliding_window": rng.choice([None, 5])},
        "smollm3": window
        | {"use_sliding_window": flag() or "layer_types" in window, "no_rope_layer_interval": 2},
        "gpt_neox": {"num_key_value_heads": heads, "rotary_emb_base": 500, "use_parallel_residual": flag()},
        "gpt_oss": heads_apart
        | window
        | routed
        | {"num_local_experts": experts, "attention_bias": seed != 3},
        "glm4_moe": heads_apart | shared | {"attention_bias": flag(), "use_qk_norm": flag()},
        "deepseek_v2": shared | latent,
        "deepseek_v3": shared | latent,
        "qwen3_next": delta | sparse | {"mlp_only_layers": [0] if flag() else []},
        "qwen3_5_text": delta,
        "qwen3_5_moe_text": delta | sparse | {"decoder_sparse_step": 2},
        "lfm2": {
            "full_attn_idxs": [1, *rng.sample(range(2, depth), (depth - 2) // 2)],
            "conv_L_cache": pick(2, 4),
            "block_auto_adjust_ff_dim": flag(),
            "block_multiple_of": 8,
            "block_ffn_dim_multiplier": rng.choice([1, 1.3]),
        },
        "nemotron_h": {
            **heads_apart,
            **shared,
            "hybrid_override_pattern": "M*" + "".join(rng.choices("ME*-", k=depth - 2)),
            "moe_shared_expert_intermediate_size": pick(3, 30),
            "mamba_num_heads": 2 * pick(1, 3),
            "mamba_head_dim": pick(3, 9),
            "n_groups": 2,
            "ssm_state_size": pick(3, 9),
            "conv_kernel": pick(2, 4),
            "chunk_size": 4,
        },
    }
    config |= own.get(kind, {})
    if kind == "gpt_oss":
        config["intermediate_size"] = config.pop("moe_intermediate_size")
    return config


def build(config, folder, device="meta"):
    transformers = pytest.importorskip("transformers")
    import torch

    (folder / "config.json").write_text(json.dumps(config))
    with torch.device(device):
        loaded = transformers.AutoConfig.from_pretrained(folder)
        return transformers.AutoModelForCausalLM.from_config(loaded).eval()


def assert_same_counts(shape, model):
    outer = ("embed_tokens", "embeddings", "embed_in", "embed_out", "wte", "wpe", "lm_head")
    inner = sum(w.numel() for name, w in model.named_parameters() if not any(key in name for key in outer))
    assert (shape.params.total, shape.params.non_embedding) == (model.num_parameters(), inner)
