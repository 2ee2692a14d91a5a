"""The families beyond Llama's own, against transformers at random sizes."""

import csv
import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from configs import HYBRIDS, SEARCHABLE, assert_same_counts, build, random_config
from torch.utils.flop_counter import FlopCounterMode

from nas import Budget
from nas.errors import BadInput
from nas.model import Decoder, KVCache
from nas.shape import PRESETS, Layer, Shape, explain, from_hf_config, hf_config, import_shape

transformers = pytest.importorskip("transformers")
EVERY = pytest.mark.parametrize("kind", [*SEARCHABLE, *HYBRIDS])
SEEDS = pytest.mark.parametrize("seed", range(4))
CONTEXT = 12


@pytest.mark.parametrize(
    "kind", [*SEARCHABLE, *HYBRIDS, "llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"]
)
def test_left_out_keys_have_transformers_defaults(kind, tmp_path):
    config = {"model_type": kind} | ({"num_experts_per_tok": 6} if kind == "deepseek_v2" else {})
    shape, model = from_hf_config(config), build(config, tmp_path)
    assert_same_counts(shape, model)
    assert from_hf_config(model.config.to_dict()) == shape  # with every key as transformers saves it
    longest = model.config.max_position_embeddings
    for context in (longest, longest + 1):
        assert hf_config(shape, context, config).get("max_position_embeddings") == (
            context if context > longest else None
        )


@EVERY
@SEEDS
def test_parameters_and_cache_are_those_of_transformers(kind, seed, tmp_path):
    config = random_config(kind, seed)
    shape, model = from_hf_config(config), build(config, tmp_path, "cpu")
    assert_same_counts(shape, model)
    routed = sum(weight.numel() for name, weight in model.named_parameters() if ".experts." in name)
    layer = max(shape.layers, key=lambda layer: layer.experts)
    assert shape.params.idle * layer.experts == routed * (layer.experts - layer.active_experts)

    cache = transformers.StaticCache(model.config, max_cache_len=CONTEXT)
    with torch.no_grad():
        model(torch.zeros(2, CONTEXT, dtype=torch.long), cache=cache)

    def held(*names):
        found = [getattr(layer, name, None) for layer in cache.layers for name in names]
        tensors = [tensor for own in found for tensor in (own.values() if isinstance(own, dict) else [own])]
        return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, torch.Tensor))

    assert shape.kv_bytes(CONTEXT, 2, "float32") == held("keys", "values")
    assert shape.state_bytes(2, "float32") == held("conv_states", "recurrent_states")
    assert (shape.state_bytes() > 0) == shape.hybrid == (kind in HYBRIDS)


@pytest.mark.parametrize("kind", SEARCHABLE)
@SEEDS
def test_flops_are_those_of_transformers(kind, seed, tmp_path):
    config = random_config(kind, seed) | {"attn_implementation": "eager", "experts_implementation": "eager"}
    shape, model = from_hf_config(config), build(config, tmp_path, "cpu")
    length = min(layer.cached_tokens(CONTEXT) for layer in shape.layers)  # it computes masked scores too
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(torch.arange(length)[None])
    by_module = counter.get_flop_counts().items()
    rotary = sum(sum(counts.values()) for name, counts in by_module if "rotary_emb" in name)
    assert counter.get_total_flops() - rotary == length * shape.flops_per_token(length)


@EVERY
@SEEDS
def test_a_written_config_is_the_same_model(kind, seed, tmp_path):
    config = random_config(kind, seed)
    shape = from_hf_config(config)
    assert shape.stock_type == kind and Shape.from_dict(json.loads(json.dumps(shape.to_dict()))) == shape
    assert import_shape(shape.to_dict()).shape == shape
    for written in (hf_config(shape), hf_config(shape, like=config)):
        assert from_hf_config(written) == shape
        assert_same_counts(shape, build(written, tmp_path))


@pytest.mark.parametrize("kind", SEARCHABLE)
@SEEDS
def test_the_decoder_has_the_familys_weights_and_decodes_from_its_cache(kind, seed):
    shape = from_hf_config(random_config(kind, seed))
    torch.manual_seed(seed)
    model, cache = Decoder(shape).eval().requires_grad_(False), KVCache(shape, 2, CONTEXT)
    for weight in model.parameters():
        weight.add_(0.1 * torch.randn_like(weight))
    tokens = torch.randint(shape.vocab, (2, CONTEXT))
    stepped = torch.cat([model(piece, cache) for piece in tokens.split([4, 1, 5, 1, 1], 1)], 1)
    torch.testing.assert_close(stepped, model(tokens), atol=1e-4, rtol=1e-4)
    assert sum(weight.numel() for weight in model.parameters()) == shape.params.total
    assert cache.nbytes == shape.kv_bytes(CONTEXT, 2, "float32")


def test_a_typed_shape_that_lacks_a_key_is_not_taken_for_a_config():
    data = PRESETS["gemma-3-1b"].to_dict()
    del data["d_model"]
    with pytest.raises(BadInput, match="a shape needs d_model"):
        import_shape(data)


@pytest.mark.parametrize("kind", HYBRIDS)
def test_a_hybrid_is_explained_but_not_built(kind):
    shape = from_hf_config(random_config(kind, 0))
    short, long = (explain(shape, context=context, batch=3).to_dict() for context in (10, 1000))
    assert short["state_bytes"] == long["state_bytes"] == 3 * shape.state_bytes()
    assert long["kv_bytes"] == 100 * short["kv_bytes"]
    assert "not searched" in short["notes"][0]["text"]
    with pytest.raises(BadInput, match="hybrid"):
        Decoder(shape)


def test_a_recurrent_layers_flops_are_its_matrices_its_convolution_and_its_state():
    layer = Layer(8, 0, 4, 2, 3, mixer="mamba", state_dim=5, conv_kernel=4)
    channels = 4 * 3 + 2 * 2 * 5
    matrices = 8 * (channels + 12 + 4) + 12 * 8
    flops = Shape(vocab=1, d_model=8, layers=(layer,)).flops_per_token(1000)
    assert flops == 2 * 8 + 2 * matrices + 2 * channels * 4 + 4 * (4 * 3 * 5)


@pytest.mark.parametrize(
    ("outer", "kind", "named"),
    [("gemma3", "gemma3_text", False), ("qwen3_5", "qwen3_5_text", False), ("llava", "granite", True)],
)
def test_of_a_multimodal_config_the_text_model_is_taken(outer, kind, named):
    text = random_config(kind, 0) | {"tie_word_embeddings": True}
    inner = {key: value for key, value in text.items() if named or key != "model_type"}
    config = {"model_type": outer, "architectures": ["Other"], "text_config": inner, "vision_config": {}}
    source = import_shape(config | {"eos_token_id": [1, 106], "tie_word_embeddings": False})
    assert source.shape == replace(from_hf_config(text), tied=False)
    assert source.notes == (f"The config is multimodal ({outer}), and only its text model is counted.",)
    assert source.config["eos_token_id"] == [1, 106] and "vision_config" not in source.config


@pytest.mark.parametrize(
    ("name", "total"),
    {
        "llama-3.2-3b": 3_212_749_824,
        "qwen3-8b": 8_190_735_360,
        "gemma-2-9b": 9_241_705_984,
        "gemma-3-270m": 268_098_176,
        "pythia-160m": 162_322_944,
        "gpt-oss-120b": 116_829_156_672,
        "deepseek-v3": 671_026_404_352,
    }.items(),
)
def test_presets_have_their_published_sizes(name, total):
    assert PRESETS[name].params.total == total


@pytest.mark.parametrize("name", PRESETS)
def test_transformers_takes_each_presets_settings(name, tmp_path):
    source = import_shape(name)
    assert_same_counts(source.shape, build(hf_config(source.shape, like=source.config), tmp_path))


@pytest.mark.skipif("NAS_TEST_DATA" not in os.environ, reason="needs published configs in NAS_TEST_DATA")
def test_published_configs():
    """The folder has an index.csv with each `file` and its `transformers_parameters`."""
    folder = Path(os.environ["NAS_TEST_DATA"], "configs")
    for row in csv.DictReader((folder / "index.csv").read_text().splitlines()):
        source = import_shape(folder / row["file"])
        if not any("multimodal" in note for note in source.notes):
            assert source.shape.params.total == int(row["transformers_parameters"]), row["file"]


def test_a_hybrid_without_its_type_cannot_be_listed():
    assert "needs a model_type" in Budget(10**9, tolerance=1.0).objection(PRESETS["lfm2.5-350m"].untyped())
