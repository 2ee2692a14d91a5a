"""The compiled runtime and compiled training, through a real compiler."""

import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
from corpora import counting

from nas import Layer, Proxy, Serving, Shape
from nas.model.serving import served_model, serving_step
from nas.training import batches, train

gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
EXPERTS = Shape(vocab=64, d_model=16, layers=(Layer(16, 8, 2, experts=4, active_experts=2),))
LATENT = replace(EXPERTS, layers=(replace(EXPERTS.layers[0], kv_rank=6, q_rank=5, shared_d_ff=8),))
SINKS = replace(EXPERTS, layers=(replace(EXPERTS.layers[0], window=4),), qkv_bias=True, model_type="gpt_oss")


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.parametrize(
    ("shape", "batch"),
    [(EXPERTS, 2), (EXPERTS, 5), (LATENT, 2), (SINKS, 5)],
    ids=["gathered", "grouped", "latent and shared", "sinks and biases"],
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
def test_a_compiled_step_decodes_the_same_tokens(device, shape, batch):
    model, tokens = served_model(shape, Serving(device=device)), []
    with torch.no_grad():
        for runtime in ("eager", "compiled"):
            torch.manual_seed(0)
            step = serving_step(
                model, Serving(device=device, batch=batch, context=8, runtime=runtime), "decode"
            )
            tokens.append([step().tolist(), step().tolist()])
    assert tokens[0] == tokens[1]


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_one_compilation_serves_equal_layers_and_the_whole_ramp(monkeypatch):
    monkeypatch.setattr(batches, "RAMP", ((3, 4), (3, 2)))
    shape = Shape(vocab=16, d_model=16, layers=(Layer(16, 8, 2, window=3, experts=4, active_experts=2),) * 3)
    proxy, counters = Proxy(context=8, batch_tokens=256), torch._dynamo.utils.counters
    torch.compiler.reset()
    counters.clear()
    compiled = train(shape, counting(), replace(proxy, mode="compiled"), 3000, 0)[1]
    assert compiled.mode == "compiled" and not counters["graph_break"]
    assert counters["stats"]["unique_graphs"] == 2  # a layer, and the loss
    assert compiled.loss == pytest.approx(train(shape, counting(), proxy, 3000, 0)[1].loss, abs=0.01)


def test_training_goes_on_without_a_compiler(monkeypatch, caplog):
    def missing(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=missing))
    shape, proxy = Shape(vocab=16, d_model=16, layers=(Layer(16, 8, 2),)), Proxy(context=8, batch_tokens=64)
    report = train(shape, counting(), replace(proxy, mode="compiled"), 300, 0)[1]
    assert report.mode == "eager" and "raised: RuntimeError: Failed to find C compiler" in caplog.text
    assert report.loss == pytest.approx(train(shape, counting(), proxy, 300, 0)[1].loss, abs=1e-4)
