"""ONNX models, as ONNX Runtime runs them."""

import re

import numpy as np
import onnx
import pytest
import torch
from configs import SEARCHABLE, random_config
from served import onnx_logits, perturbed, relative_error
from shapes import random_shape, uniform, varying

import nas
from nas.export import folder, write_model
from nas.formats.onnx_file import write_onnx
from nas.formats.onnx_graph import QUANTS, Graph
from nas.shape import Layer, Shape, from_hf_config

ROUTED = Shape(vocab=50, d_model=40, layers=(Layer(40, 70, 2, experts=3, active_experts=3),) * 2, tied=True)


def errors(shape, path, model, **options):
    done = write_model(shape, path, context=24, weights=model.state_dict(), format="onnx", **options)
    tokens = torch.randint(shape.vocab, (2, 14), generator=torch.Generator().manual_seed(0))
    return relative_error(
        onnx_logits(done.file, tokens.numpy(), 9, options.get("dtype", "float32")), model(tokens)
    )


@pytest.mark.parametrize("seed", range(30))
def test_logits_equal_the_models_for_any_shape(seed, tmp_path):
    shape = random_shape(seed)
    assert errors(shape, tmp_path, perturbed(shape)) < 1e-5


@pytest.mark.parametrize("kind", [kind for kind in SEARCHABLE if not kind.startswith("deepseek")])
def test_each_familys_layers_compute_what_the_decoders_do(kind, tmp_path):
    shape, path = from_hf_config(random_config(kind, 0)), tmp_path / "model.onnx"
    model, tokens = perturbed(shape), torch.arange(28).view(2, 14)
    for quant, most in (("float", 1e-5), ("int8", 0.1)):
        write_onnx(path, Graph(shape, quant, "float32", 24), lambda name: model.get_parameter(name).numpy())
        assert relative_error(onnx_logits(path, tokens.numpy(), 9), model(tokens)) < most


def test_latent_attention_is_refused(tmp_path):
    shape = from_hf_config(random_config("deepseek_v3", 0))
    assert "latent" in nas.load_runtime("onnxruntime").objection(shape)
    with pytest.raises(nas.BadInput, match="latent"):
        write_model(shape, tmp_path, format="onnx")


@pytest.mark.parametrize("shape", [varying(), ROUTED, varying(family="gpt2", positions=24, tied=True)])
@pytest.mark.parametrize(
    ("options", "least", "most"),
    [({"dtype": "float16"}, 1e-5, 0.003), ({"quant": "int8"}, 0.002, 0.02), ({"quant": "int4"}, 0.03, 0.2)],
)
def test_narrower_numbers_are_near_the_models(shape, options, least, most, tmp_path):
    torch.manual_seed(0)
    assert least < errors(shape, tmp_path, nas.model.Decoder(shape).requires_grad_(False), **options) < most


@pytest.mark.parametrize("seed", range(12))
def test_the_size_is_that_of_the_files_even_for_a_tiny_shape(seed, tmp_path):
    shape, quant = random_shape(seed), list(QUANTS)[seed % 3]
    write_model(shape, tmp_path, format="onnx", quant=quant)
    size = sum(path.stat().st_size for path in tmp_path.glob("model.onnx*"))
    assert nas.load_runtime("onnxruntime", quant=quant).weight_bytes(shape) == pytest.approx(size, rel=0.02)


def test_the_model_is_valid_and_the_cards_example_runs(here):
    write_model(varying(), here, format="onnx", quant="int4")
    onnx.checker.check_model("model.onnx")
    names = {}
    exec(re.search("```python(.*?)```", (here / "README.md").read_text(), re.DOTALL)[1], names)
    assert len(names["tokens"]) == 11


def test_a_model_too_large_for_fresh_weights_gets_random_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "MAX_FRESH_PARAMS", 1000)
    done = write_model(uniform(), tmp_path, format="onnx", quant="int8")
    logits = onnx_logits(done.file, np.array([[1, 2, 3]]), 2)
    assert "random blocks" in done.notes[0] and 0.01 < logits.std() < 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "onnx", "quant": "q4_0"}, "unknown quantisation 'q4_0'; choose from float, int8, int4"),
        ({"format": "gguf", "quant": "int4"}, "choose from f32, f16, bf16, q8_0"),
        ({"format": "onnx", "config_only": True}, "always holds weights"),
        ({"quant": "int4"}, "add --as gguf or --as onnx"),
        ({"format": "ggml"}, "unknown format 'ggml'"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message, tmp_path):
    with pytest.raises(nas.BadInput, match=message):
        write_model(uniform(), tmp_path / "model", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("quant", QUANTS)
def test_no_two_random_matrices_are_equal(quant, tmp_path):
    """ONNX Runtime would share them, and equal layers would be timed as if they fitted in a cache."""
    write_onnx(tmp_path / "model.onnx", Graph(uniform(depth=12), quant, "float32", 16))
    tensors = onnx.load(tmp_path / "model.onnx").graph.initializer
    matrices = [tensor.raw_data for tensor in tensors if len(tensor.dims) > 1]
    assert len(set(matrices)) == len(matrices) >= 50
