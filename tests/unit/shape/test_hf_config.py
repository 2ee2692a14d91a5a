"""Hugging Face configs, in and out. transformers is the judge of every count."""

import json
from dataclasses import replace

import pytest
from configs import HYBRIDS, SEARCHABLE, assert_same_counts, build, random_config
from hypothesis import given, settings
from hypothesis import strategies as st
from shapes import random_shape, with_random_parts

from nas.errors import BadInput
from nas.shape import PRESETS, from_hf_config, hf_config

KINDS = ["gpt2", "llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"]
SMALL = {
    "vocab_size": 100,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
}
GROUPED = SMALL | {"num_key_value_heads": 4}
SLIDING = GROUPED | {"use_sliding_window": True, "sliding_window": 16}
ALTERNATING = ["sliding_attention", "full_attention"] * 2
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 1024,
}
QUIRKS = [
    *((kind, SMALL) for kind in KINDS),
    *((kind, GROUPED | {"head_dim": 6, "tie_word_embeddings": True}) for kind in KINDS[1:]),
    ("gpt2", {"n_ctx": 512, "n_layer": 2, "n_inner": None, "n_special": 0, "pruned_heads": {}}),
    ("gpt2", {"n_layer": 2, "n_inner": 100, "n_positions": 64, "tie_word_embeddings": False}),
    ("llama", SMALL | {"architectures": ["LLaMAForCausalLM"], "max_sequence_length": 2048}),
    ("llama", SMALL | {"num_key_value_heads": None, "head_dim": None, "rope_scaling": None}),
    ("llama", GROUPED | {"rope_theta": 500000, "rope_scaling": {"type": "linear", "factor": 2.0}}),
    ("llama", GROUPED | {"rope_parameters": {"rope_type": "default", "rope_theta": 2e5}}),
    ("llama", GROUPED | {"rope_theta": 5e5, "rope_scaling": LLAMA3_ROPE, "torch_dtype": "bfloat16"}),
    ("qwen3", GROUPED | {"sliding_window": None, "rope_scaling": None, "attention_bias": False}),
    ("mistral", GROUPED | {"sliding_window": None, "attention_bias": True, "mlp_bias": True}),
    ("mistral", GROUPED | {"sliding_window": 16, "head_dim": 4, "layer_types": ALTERNATING}),
    ("mixtral", GROUPED | {"head_dim": None, "num_local_experts": 3, "num_experts_per_tok": 1}),
    ("qwen2", SMALL | {"num_key_value_heads": None}),
    ("qwen2", GROUPED | {"sliding_window": 32768, "use_sliding_window": False, "max_window_layers": 2}),
    ("qwen2", SLIDING | {"max_window_layers": 3}),
    ("qwen3", SLIDING | {"layer_types": ALTERNATING}),
    ("qwen3_moe", SLIDING | {"num_experts": 16, "mlp_only_layers": [1], "decoder_sparse_step": 2}),
    ("qwen3_moe", GROUPED | {"num_local_experts": 12, "mlp_only_layers": None}),
    *((kind, GROUPED | {"num_experts": 9, "num_local_experts": 12}) for kind in ("mixtral", "qwen3_moe")),
    *((kind, GROUPED | {"num_local_experts": 9, "num_experts": 12}) for kind in ("mixtral", "qwen3_moe")),
]


@pytest.mark.parametrize(("kind", "keys"), [*QUIRKS, *((kind, {}) for kind in KINDS)])
def test_a_config_is_read_as_transformers_reads_it(kind, keys, tmp_path):
    config = {"model_type": kind, **keys}
    shape, model = from_hf_config(config), build(config, tmp_path)
    assert_same_counts(shape, model)
    if kind != "gpt2":
        attentions = [layer.self_attn for layer in model.model.layers]
        shared = getattr(model.config, "sliding_window", None)
        assert [layer.window for layer in shape.layers] == [
            getattr(each, "sliding_window", shared) for each in attentions
        ]
        assert shape.kv_values_per_token == sum(2 * each.k_proj.out_features for each in attentions)
        assert shape.rope_base == model.config.rope_parameters["rope_theta"]
        assert max(layer.active_experts for layer in shape.layers) == getattr(
            model.config, "num_experts_per_tok", 1
        )


TINY = SMALL | {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
FEW_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 4}
CACHE_KEYS = {
    "window": {"sliding_window": 5},
    "window, switched on": {"sliding_window": 5, "use_sliding_window": True, "max_window_layers": 1},
    "chunks": {"sliding_window": None, "attention_chunk_size": 7},
    "window and chunks": {"sliding_window": 5, "attention_chunk_size": 7},
    "alternating": {"sliding_window": 5, "use_sliding_window": True, "layer_types": ALTERNATING},
    "all full": {"sliding_window": 5, "use_sliding_window": True, "layer_types": ["full_attention"] * 4},
    "older name": {"sliding_window": 5, "layer_types": ["attention"] * 4},
    "listed chunks": {"attention_chunk_size": 7, "layer_types": ["chunked_attention", "full_attention"] * 2},
    "null types": {"sliding_window": 5, "layer_types": None},
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", CACHE_KEYS)
def test_the_cache_is_as_large_as_transformers_makes_it(kind, case, tmp_path):
    transformers = pytest.importorskip("transformers")
    import torch

    config = {"model_type": kind} | TINY | FEW_EXPERTS | CACHE_KEYS[case]
    (tmp_path / "config.json").write_text(json.dumps(config))
    cache = transformers.StaticCache(transformers.AutoConfig.from_pretrained(tmp_path), max_cache_len=20)
    cache.early_initialization(1, 2, 8, torch.float32, torch.device("cpu"))
    allocated = [layer.keys.nbytes + layer.values.nbytes for layer in cache.layers]
    shape = from_hf_config(config)
    assert [2 * 16 * 4 * layer.cached_tokens(20) for layer in shape.layers] == allocated
    assert shape.kv_bytes(20, dtype="float32") == sum(allocated)


@pytest.mark.parametrize("name", PRESETS)
def test_transformers_builds_each_preset_at_its_size(name, tmp_path):
    assert_same_counts(PRESETS[name], build(hf_config(PRESETS[name]), tmp_path))


@pytest.mark.parametrize(
    "shape", [*PRESETS.values(), *map(random_shape, range(100)), *map(with_random_parts, range(20))]
)
def test_a_config_gives_back_its_shape(shape):
    # Where no width changes there is nothing to carry or pad, and a stock config does not say which.
    expected = replace(shape, resize="carry") if shape.stock else shape
    assert from_hf_config(json.loads(json.dumps(hf_config(shape)))) == expected


def test_the_class_name_stands_in_for_a_missing_model_type():
    assert from_hf_config({"architectures": ["GPT2LMHeadModel"]}) == PRESETS["gpt2"]


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "gemma3n_text"}, "'gemma3n_text' architecture"),
        ({"model_type": "llava", "text_config": {"model_type": "opt"}}, "'opt' architecture"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma2", "hidden_activation": "xielu"}, "hidden_activation"),
        ({"model_type": "granite", "sliding_window": 8}, "sliding_window"),
        ({"model_type": "gpt_neox", "attention_bias": False}, "attention_bias = False"),
        ({"model_type": "deepseek_v3", "moe_layer_freq": 2}, "moe_layer_freq"),
        ({"model_type": "deepseek_v3", "auto_map": {"AutoModelForCausalLM": "own.KimiModel"}}, "auto_map"),
        ({"model_type": "nemotron_h", "moe_latent_size": 64}, "moe_latent_size"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M?"}, "'[?]' in hybrid_override_pattern"),
        ({"model_type": "deepseek_v3", "n_group": "8"}, "n_group must be"),
        ({"model_type": "phi3", "rope_scaling": {"long_factor": [1.0]}}, "short_factor"),
        ({"model_type": "lfm2", "conv_bias": True}, "conv_bias"),
        ({"architectures": ["FalconForCausalLM"]}, "FalconForCausalLM"),
        ({"hidden_size": 64}, "no model_type"),
        ({"model_type": "llama", "architectures": ["LlamaForSequenceClassification"]}, "SequenceClass"),
        ({"model_type": "llama", "attention_bias": True}, "attention_bias"),
        ({"model_type": "llama", "mlp_bias": True}, "mlp_bias"),
        ({"model_type": "llama", "hidden_act": "prelu"}, "prelu"),
        ({"model_type": "llama", "per_layer_config": {"0": {"intermediate_size": 8}}}, "per_layer_config"),
        ({"model_type": "llama", "auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "add_cross_attention"),
        ({"model_type": "mixtral", "num_local_experts": 1}, "num_local_experts"),
        ({"model_type": "llama", "num_attention_heads": 30}, "30 heads do not divide"),
        ({"model_type": "llama", "hidden_size": "4096"}, "hidden_size must be a whole number"),
        ({"model_type": "llama", "num_hidden_layers": 2000}, "at most 1,024 layers"),
        ({"model_type": "llama", "tie_word_embeddings": "false"}, "true or false"),
        ({"model_type": "gpt2", "n_inner": 0}, "n_inner"),
        ({"model_type": "mistral", "layer_types": ["full_attention"]}, "each of the 32 layers"),
        ({"model_type": "llama", "layer_types": ["linear_attention"] * 32}, "'linear_attention' in layer_"),
        ({"model_type": "llama", "layer_types": ALTERNATING * 8}, "sliding_window is not set"),
        ({"model_type": "qwen2", "layer_types": ALTERNATING * 8}, "switched off"),
        ({"model_type": "gpt2", "attention_chunk_size": 0}, "attention_chunk_size must be"),
        ({"model_type": "llama", "kv_sharing_modes": ["store", "reuse"] * 16}, "kv_sharing_modes"),
        ({"model_type": "llama", "num_kv_shared_layers": 8}, "num_kv_shared_layers"),
        ({"model_type": "llama", "text_config": {"num_hidden_layers": 2}}, "text_config"),
        ({"model_type": "mixtral", "num_experts": 1}, "^num_experts must"),
        ({"model_type": "qwen3_moe", "num_local_experts": 1}, "^num_local_experts must"),
    ],
)
def test_what_cannot_be_counted_is_refused_by_name(config, reason):
    with pytest.raises(BadInput, match=reason):
        from_hf_config(config)


CONFIGS = [{"model_type": kind, **keys} for kind, keys in QUIRKS] + [hf_config(random_shape(0))]
CONFIGS += [random_config(kind, seed) for kind in (*SEARCHABLE, *HYBRIDS) for seed in (0, 1)]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 70) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.just("rope_theta"), inner),
    max_leaves=4,
)


@settings(derandomize=True, max_examples=1000, deadline=None, database=None)
@given(st.sampled_from(CONFIGS), st.data(), VALUES)
def test_a_damaged_config_is_counted_or_refused(config, data, value):
    key = data.draw(st.sampled_from(sorted(config)))
    try:
        shape = from_hf_config(damaged := config | {key: value})
        assert from_hf_config(hf_config(shape, like=damaged)).params == shape.params
    except BadInput as error:
        assert str(error)
