"""The compiled runtime, through a real compiler."""

import shutil
from dataclasses import replace

import pytest
import torch

from nas import Layer, Serving, Shape
from nas.model.serving import served_model, serving_step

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
