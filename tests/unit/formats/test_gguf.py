"""GGUF files, as llama.cpp runs and quantises them."""

import ctypes
import random
from dataclasses import replace

import gguf
import llama_cpp
import numpy as np
import pytest
import torch
from configs import SEARCHABLE, random_config
from served import gguf_logits, perturbed, relative_error
from shapes import uniform, varying

import nas
from nas.data.tokenizer import byte_tokenizer_json
from nas.export import write_model
from nas.formats import gguf_architectures, gguf_layout
from nas.formats.gguf_file import write_gguf
from nas.shape import Layer, Shape, from_hf_config, patterned


def stack(*layers, **fields):
    return Shape(vocab=256, d_model=layers[0].width, layers=layers, **fields)


DENSE = Layer(32, 48, 4, 2)
ROUTED = replace(DENSE, experts=4, active_experts=2)
OTHER = Layer(32, 80, 2, 1, 8)
SHARED = replace(ROUTED, shared_d_ff=96)
LATENT = {"kv_heads": 4, "kv_rank": 12, "rope_dim": 6, "v_dim": 10}
ARCHITECTURES = [
    ("granite_swa", stack(*patterned([DENSE] * 4, window=5, global_share=0.5), qkv_bias=True)),
    ("granite_swa", stack(*[replace(ROUTED, window=7)] * 2, tied=True)),
    ("glm4moe", stack(*patterned([SHARED] * 3, dense_layers=1), qk_norm=True)),
    ("glm4moe", stack(*[SHARED] * 2, qkv_bias=True)),
    ("deepseek2", stack(*[replace(DENSE, **LATENT)] * 2, rope_base=500.0)),
    ("deepseek2", stack(*patterned([replace(SHARED, **LATENT, q_rank=9)] * 3, dense_layers=1), tied=True)),
    ("llama", stack(DENSE, DENSE, rope_base=500.0)),
    ("llama", stack(*[Layer(32, 48, 6, 2, 6, window=24)] * 2, tied=True, qkv_bias=True)),
    ("llama", stack(ROUTED, ROUTED, qkv_bias=True)),
    ("qwen2", stack(DENSE, DENSE, qkv_bias=True)),
    ("qwen3", stack(DENSE, DENSE, qk_norm=True, tied=True)),
    ("qwen3", stack(OTHER, OTHER, qk_norm=True, qkv_bias=True)),
    ("qwen3moe", stack(ROUTED, ROUTED, qk_norm=True)),
    ("deci", stack(DENSE, OTHER, DENSE, qkv_bias=True)),
    ("openelm", stack(DENSE, OTHER, qk_norm=True, tied=True)),
    ("gpt2", uniform(family="gpt2", tied=True, positions=64)),
    ("gpt2", stack(DENSE, DENSE, family="gpt2", positions=64)),
]
TOKENS = random.Random(0).choices(range(256), k=20)


def export(shape, path, **options):
    return write_model(
        shape, path, context=24, tokenizer_json=byte_tokenizer_json(), format="gguf", **options
    )


def types_in(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize(("name", "shape"), ARCHITECTURES)
def test_logits_equal_the_models(name, shape, tmp_path):
    model = perturbed(shape)
    done = export(shape, tmp_path / "model.gguf", weights=model.state_dict())
    assert (done.model_type, done.file, list(tmp_path.iterdir())) == (
        name,
        tmp_path / "model.gguf",
        [done.file],
    )
    found, wanted = gguf_logits(done.file, TOKENS, prompt=12), model(torch.tensor([TOKENS]))[0].numpy()
    # llama.cpp looks GELU up in a table of 16-bit numbers.
    assert relative_error(found, wanted) < (1e-3 if name == "gpt2" else 1e-5)


@pytest.mark.parametrize(
    ("quant", "least", "most"),
    [
        ("f16", 1e-5, 0.002),
        ("bf16", 1e-4, 0.02),
        ("q8_0", 0.002, 0.03),
        ("q4_k_m", 0.03, 0.2),
        ("q4_0", 0.03, 0.25),
    ],
)
def test_quantised_weights_are_near_the_models(quant, least, most, tmp_path):
    shape = stack(*[Layer(256, 288, 4, 2)] * 2)
    torch.manual_seed(0)
    model = nas.model.Decoder(shape).requires_grad_(False)
    path = export(shape, tmp_path, weights=model.state_dict(), quant=quant.upper()).file
    assert least < relative_error(gguf_logits(path, TOKENS, 12), model(torch.tensor([TOKENS]))[0]) < most


def mixed_shape(seed):
    """Shapes that meet each of llama-quantize's rules, with rows that do and do not hold whole blocks."""
    rng = random.Random(seed)
    depth, width = (80, 256) if seed % 8 == 0 else (rng.randint(1, 9), rng.choice([80, 96, 256, 256]))
    experts = 1 if depth == 80 else rng.choice([1, 1, 3, 8])
    gpt2, tapers = seed % 8 == 1, experts == 1 and rng.random() < 0.4
    if gpt2:
        return uniform(depth, width, 256, 4, vocab=300, family="gpt2", positions=32, tied=rng.random() < 0.5)
    heads, d_ff = (2, 32) if depth == 80 else (rng.choice([2, 8]), rng.choice([40, 96, 256]))
    sizes = (d_ff + 32 * index * tapers * (index < 3) for index in range(depth))
    layers = tuple(Layer(width, size, heads, 1, 32, experts, min(experts, 2)) for size in sizes)
    tied = rng.random() < 0.5
    return Shape(
        vocab=rng.randint(256, 900), d_model=width, layers=layers, tied=tied, qk_norm=tied and seed % 2 == 1
    )


@pytest.mark.parametrize("seed", range(16))
def test_types_are_those_of_llama_quantize_and_the_size_is_the_files(seed, tmp_path):
    shape = mixed_shape(seed)
    source = export(shape, tmp_path / "f32.gguf").file
    for quant in ("q4_k_m", random.Random(seed).choice(["f16", "q8_0", "q6_k", "q5_k_m", "q4_0"])):
        params, real = llama_cpp.llama_model_quantize_default_params(), tmp_path / f"{quant}.gguf"
        params.ftype, params.nthread = gguf.LlamaFileType[f"MOSTLY_{quant.upper()}"], 1
        assert llama_cpp.llama_model_quantize(bytes(source), bytes(real), ctypes.byref(params)) == 0
        assert {tensor.name: kind for tensor, kind in gguf_layout.tensors(shape, quant)} == types_in(real)
        assert gguf_layout.file_bytes(shape, quant) == pytest.approx(real.stat().st_size, rel=0.01)


def family_shape(kind, seed):
    """With the tying that llama.cpp's architecture needs, and a d_ff of whole blocks in some."""
    config = random_config(kind, seed) | {"tie_word_embeddings": kind == "gemma2", "attention_bias": None}
    return from_hf_config(config | {"sliding_window": None} if kind == "smollm3" else config)


@pytest.mark.parametrize("kind", SEARCHABLE)
@pytest.mark.parametrize("seed", [0, 2])
def test_llama_cpp_runs_and_quantises_each_family(kind, seed, tmp_path):
    shape = family_shape(kind, seed)
    if seed:  # rows of whole blocks
        sizes = {"width": 256, "d_ff": 256, "heads": 8, "kv_heads": 8, "head_dim": 32}
        layers = (
            replace(layer, **sizes, shared_d_ff=256 if layer.shared_d_ff else 0) for layer in shape.layers
        )
        shape = replace(shape, d_model=256, layers=tuple(layers))
    source = export(shape, tmp_path / "f32.gguf").file
    assert np.isfinite(gguf_logits(source, TOKENS, prompt=12)).all()
    zeros = sum(layer.experts for layer in shape.layers if layer.experts > 1) if kind == "glm4_moe" else 0
    assert sum(tensor.n_elements for tensor in gguf.GGUFReader(source).tensors) == shape.params.total + zeros
    params, real = llama_cpp.llama_model_quantize_default_params(), tmp_path / "real.gguf"
    params.ftype, params.nthread = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M, 1
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(real), ctypes.byref(params)) == 0
    assert {tensor.name: stored for tensor, stored in gguf_layout.tensors(shape, "q4_k_m")} == types_in(real)


@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        (replace(family_shape("gemma2", 0), tied=False), "tied"),
        (stack(*[replace(DENSE, **LATENT, q_rank=8)] * 27), "V2-Lite"),
        (stack(replace(ROUTED, **LATENT)), "shared experts"),
        (stack(SHARED, DENSE, SHARED), "dense ones before"),
        (stack(SHARED, DENSE), "dense ones before"),
        (stack(DENSE, replace(DENSE, **LATENT)), "same head size"),
        (stack(replace(DENSE, window=3), replace(DENSE, window=4)), "same sliding window"),
        (nas.load_shape("lfm2.5-350m"), "hybrid"),
    ],
)
def test_what_no_architecture_holds_is_named(shape, reason):
    assert reason in gguf_architectures.objection(shape, 24)


def test_an_export_holds_the_bytes_that_llama_quantize_writes(tmp_path):
    shape = stack(*[Layer(256, 96, 4, 2)] * 2, tied=True)
    source, ours = (
        export(shape, tmp_path / f"{quant}.gguf", quant=quant).file for quant in ("f32", "q4_k_m")
    )
    params, theirs = llama_cpp.llama_model_quantize_default_params(), tmp_path / "theirs.gguf"
    params.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M
    llama_cpp.llama_model_quantize(bytes(source), bytes(theirs), ctypes.byref(params))
    first, second = (
        {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(path).tensors}
        for path in (ours, theirs)
    )
    assert first == second and {"Q4_K", "Q6_K", "Q5_0", "Q8_0"} <= set(types_in(ours).values())


def test_random_weights_have_the_layouts_types_and_rows_that_differ(tmp_path):
    shape = stack(*[Layer(256, 96, 4, 2, experts=8, active_experts=2)] * 2)
    write_gguf(tmp_path / "random.gguf", shape, "q4_k_m", 24)
    for tensor in gguf.GGUFReader(tmp_path / "random.gguf").tensors:
        if tensor.data.ndim == 2:
            values = gguf.dequantize(tensor.data, tensor.tensor_type)
            assert len(np.unique(values, axis=0)) == len(values) and 0.015 < values.std() < 0.025


def test_the_block_sizes_are_ggmls():
    assert {
        kind: gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]] for kind in gguf_layout.BLOCKS
    } == gguf_layout.BLOCKS


@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        (varying(), "varying widths"),
        (stack(replace(DENSE, window=23), qk_norm=True), "no sliding window"),
        (stack(DENSE, ROUTED), "need shared experts"),
        (stack(DENSE, Layer(32, 48, 2)), "same head size"),
        (stack(ROUTED, replace(ROUTED, d_ff=64)), "same d_ff"),
        (stack(DENSE, OTHER, qk_norm=True), "need tied embeddings"),
        (stack(DENSE, replace(DENSE, d_ff=64), family="gpt2"), "equal layers"),
        (uniform(depth=513), "at most 512 layers"),
    ],
)
def test_a_shape_with_no_architecture_is_refused_and_nothing_is_written(shape, reason, tmp_path):
    with pytest.raises(nas.BadInput, match=f"{reason}.* try --as onnx"):
        export(shape, tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_a_file_that_exists_is_kept(tmp_path):
    (tmp_path / "model.gguf").write_text("mine")
    with pytest.raises(nas.BadInput, match="already exists"):
        export(uniform(), tmp_path / "model.gguf")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_an_export_says_when_it_is_not_what_its_name_suggests(tmp_path):
    fallen = export(uniform(width=48, d_ff=48), tmp_path / "a.gguf", quant="q4_k_m")
    assert any("fall back to wider types (F16)" in note for note in fallen.notes)
    assert "--as gguf" in write_model(uniform(), tmp_path / "b.gguf").notes[0]
