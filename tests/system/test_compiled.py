"""The compiled runtime, through a real compiler."""

import shutil

import pytest
import torch

from nas import Layer, Serving, Shape
from nas.model.serving import served_model, serving_step

gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
EXPERTS = Shape(vocab=64, d_model=16, layers=(Layer(16, 8, 2, experts=4, active_experts=2),))


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.parametrize("batch", [2, 5], ids=["gathered", "grouped"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
def test_a_compiled_step_decodes_the_same_tokens(device, batch):
    model, tokens = served_model(EXPERTS, Serving(device=device)), []
    with torch.no_grad():
        for runtime in ("eager", "compiled"):
            torch.manual_seed(0)
            step = serving_step(
                model, Serving(device=device, batch=batch, context=8, runtime=runtime), "decode"
            )
            tokens.append([step().tolist(), step().tolist()])
    assert tokens[0] == tokens[1]
