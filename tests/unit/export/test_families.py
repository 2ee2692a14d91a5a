"""Exports keep their baseline's class and settings."""

import json
from dataclasses import replace

import pytest
import torch
from configs import SEARCHABLE, build, random_config
from served import perturbed
from shapes import with_random_parts

from nas.data.tokenizer import byte_tokenizer_json
from nas.errors import BadInput
from nas.export import tensors, write_model
from nas.shape import Layer, Shape, from_hf_config, hf_config, import_shape, patterned
from nas.shape.families import FAMILIES

transformers = pytest.importorskip("transformers")
TOKENS = torch.randint(11, (2, 14), generator=torch.Generator().manual_seed(0))
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}
SETTINGS = {
    "gemma2": {"attn_logit_softcapping": 11.0, "final_logit_softcapping": 7.0, "query_pre_attn_scalar": 99},
    "gemma3_text": {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 77},
    "granite": {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 16.0},
    "gpt_neox": {"rotary_pct": 0.5, "hidden_act": "gelu_fast"},
    "gpt_oss": {"swiglu_limit": 5.0, "rope_scaling": YARN},
    "deepseek_v3": {"routed_scaling_factor": 2.5, "rope_scaling": YARN, "norm_topk_prob": False},
}


def loaded(folder, **options):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(info.values()), info
    return model


@pytest.mark.parametrize("kind", SEARCHABLE)
@pytest.mark.parametrize("seed", range(2))
def test_new_sizes_load_in_the_baselines_class_with_its_settings(kind, seed, tmp_path):
    settings = SETTINGS.get(kind, {}) | {"eos_token_id": [4, 9], "rms_norm_eps": 3e-6}
    stale = {"quantization_config": {"quant_method": "fp8"}, "_name_or_path": "someone/else"}
    like = random_config(kind, seed + 10) | settings | stale
    old = from_hf_config(like)
    shape = replace(from_hf_config(random_config(kind, seed)), vocab=old.vocab, rope_base=old.rope_base)
    done = write_model(shape, tmp_path, context=32, like=like, tokenizer_json=byte_tokenizer_json())
    written, model = json.loads((tmp_path / "config.json").read_text()), loaded(tmp_path)
    assert done.model_type == model.config.model_type == kind
    assert settings.items() <= written.items() and not stale.keys() & written.keys()
    assert model.num_parameters() == shape.params.total and from_hf_config(written) == shape
    assert "all its settings that are not sizes." in done.notes[1]
    rescaled = kind == "gemma2" and old.layers[0].head_dim != shape.layers[0].head_dim
    assert ("query_pre_attn_scalar" in " ".join(done.notes)) == rescaled
    out = model(TOKENS, labels=TOKENS)
    assert out.loss.item() == pytest.approx(torch.tensor(shape.vocab).log().item(), rel=0.1)


@pytest.mark.parametrize("kind", ["phi3", "olmo2", "granite", "gemma2", "gemma3_text"])
def test_where_settings_allow_the_class_computes_what_the_decoder_does(kind, tmp_path):
    """So each tensor has the right name, and each norm the right place."""
    shape = replace(from_hf_config(random_config(kind, 1)), tied=False)
    ours, config = perturbed(shape), hf_config(shape)
    plain = {"hidden_activation": "silu", "attn_logit_softcapping": None, "final_logit_softcapping": None}
    theirs = build(config | plain | {"rope_local_base_freq": shape.rope_base}, tmp_path, "cpu")
    theirs.load_state_dict(dict(tensors.renamed(shape, ours.state_dict().items(), FAMILIES[kind])))
    if kind.startswith("gemma"):
        ours.embedding.weight.mul_(shape.d_model**0.5)
    torch.testing.assert_close(theirs(TOKENS).logits, ours(TOKENS), atol=1e-4, rtol=1e-4)


DENSE_LATENT = [
    Shape(vocab=20, d_model=24, layers=(Layer(24, 30, 4, kv_rank=9, q_rank=rank, v_dim=5),) * 2)
    for rank in (None, 7)
]


@pytest.mark.parametrize("shape", [*DENSE_LATENT, *map(with_random_parts, range(6))])
def test_trained_latent_and_shared_layers_give_the_same_logits(shape, tmp_path):
    ours = perturbed(shape)
    done = write_model(shape, tmp_path, weights=ours.state_dict())
    assert (done.model_type == "deepseek_v3") >= (shape in DENSE_LATENT)
    theirs = loaded(tmp_path, trust_remote_code=not shape.stock)
    with torch.no_grad():
        first = theirs(TOKENS[:, :-1], use_cache=True)
        last = theirs(TOKENS[:, -1:], cache=first.cache)
    torch.testing.assert_close(torch.cat([first.logits, last.logits], 1), ours(TOKENS), atol=2e-4, rtol=2e-4)


def test_a_family_that_computes_otherwise_takes_no_trained_weights(tmp_path):
    shape = from_hf_config(random_config("gemma2", 0))
    with pytest.raises(BadInput, match=r"untyped\(\)"):
        write_model(shape, tmp_path, weights=perturbed(shape).state_dict())


def test_a_llama_keeps_its_rope_scaling_and_a_mistral_its_class():
    llama, mistral = import_shape("llama-3.2-1b"), import_shape("mistral-small-3.1")
    shape = replace(llama.shape, layers=llama.shape.layers[:3])
    config = hf_config(shape, like=llama.config)
    assert config["rope_scaling"]["factor"] == 32 and config["max_position_embeddings"] == 131072
    assert "rope_scaling" not in hf_config(shape)
    config = hf_config(replace(shape, rope_base=123.0), like=mistral.config)
    assert (config["model_type"], config["sliding_window"], config["rope_theta"]) == ("mistral", None, 123)
    assert config["eos_token_id"] is None  # the vocabulary is another


def test_a_shape_that_the_class_cannot_hold_keeps_only_the_special_tokens(tmp_path):
    like = random_config("gemma2", 0) | SETTINGS["gemma2"]
    shape = Shape(vocab=like["vocab_size"], d_model=16, layers=(Layer(32, 8, 2), Layer(16, 8, 2))).as_type(
        "gemma2"
    )
    done, written = (
        write_model(shape, tmp_path, like=like),
        json.loads((tmp_path / "config.json").read_text()),
    )
    assert (written["model_type"], written["eos_token_id"]) == ("aspect", 4)
    assert "final_logit_softcapping" not in written and "gemma2, cannot hold" in done.notes[1]


def test_settings_that_depend_on_sizes_are_refitted_and_named(tmp_path):
    factors = {"short_factor": [1.0, 2.0, 3.0, 4.0], "long_factor": [5.0, 6.0, 7.0, 8.0]}
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    like = random_config("phi3", 0) | sizes | {"rope_scaling": {"type": "longrope", **factors}}
    shape = replace(from_hf_config(like), layers=(Layer(16, 8, 4),))
    done = write_model(shape, tmp_path / "phi", context=16, like=like)
    assert loaded(done.folder).config.rope_parameters["long_factor"] == [5.0, 7.0]
    assert "but for rope_scaling" in done.notes[1]

    like = random_config("deepseek_v3", 0) | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2}
    old = from_hf_config(like)
    for experts, groups in ((16, 4), (6, 1)):
        layer = replace(old.layers[-1], experts=experts, shared_d_ff=0)
        done = write_model(replace(old, layers=(layer,)), tmp_path / str(experts), context=16, like=like)
        assert loaded(done.folder).config.n_group == groups

    like = random_config("smollm3", 0) | {
        "num_hidden_layers": 2,
        "no_rope_layers": [1, 0],
        "sliding_window": None,
    }
    deeper = replace(old := from_hf_config(like), layers=old.layers[:1] * 5)
    assert hf_config(deeper, like=like)["no_rope_layers"] == [1, 0, 1, 0, 1]


@pytest.mark.parametrize(
    ("kind", "layers"),
    [
        ("qwen3", patterned([Layer(16, 8, 2)] * 4, window=3, global_share=0.5)),
        ("qwen3_moe", patterned([Layer(16, 8, 2, experts=4, active_experts=2)] * 3, dense_layers=1)),
    ],
)
def test_qwens_classes_hold_patterns_when_named(kind, layers, tmp_path):
    plain = Shape(vocab=20, d_model=16, layers=layers, qk_norm=True)
    named, uniform = plain.as_type(kind), replace(plain, layers=layers[-1:])
    assert (plain.stock_type, named.stock_type, uniform.as_type(kind)) == (None, kind, uniform)
    write_model(named, tmp_path)
    model = loaded(tmp_path)
    assert model.num_parameters() == named.params.total
    assert from_hf_config(model.config.to_dict()).layers == layers
