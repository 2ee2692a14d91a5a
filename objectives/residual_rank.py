from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

import nas

from ._options import Count, Options, count_field
from ._rank import effective_rank
from ._tasks import held_out_text

if TYPE_CHECKING:
    from torch import Tensor

_TOKENS_AT_ONCE = 4096


class _Moments:
    """A forward hook that sums a block's outputs and their products, so that none need be kept."""

    def __init__(self, width: int) -> None:
        self.count, self.sums, self.products = 0, np.zeros(width), np.zeros((width, width))

    def __call__(self, _block: object, _inputs: object, stream_BTW: "Tensor") -> None:
        stream_NW = stream_BTW.flatten(0, 1).double()
        live = stream_NW.size(1)
        self.count += len(stream_NW)
        self.sums[:live] += stream_NW.sum(0).cpu().numpy()
        self.products[:live, :live] += (stream_NW.T @ stream_NW).cpu().numpy()

    def rank(self, width: int | None = None) -> float:
        """The effective rank of the centred outputs, or of their first `width` coordinates."""
        scatter = self.products - np.outer(self.sums, self.sums) / self.count
        return effective_rank(np.sqrt(np.linalg.eigvalsh(scatter[:width, :width]).clip(0)))


class _Options(Options):
    tokens: Count = count_field(256, 2**24)


@nas.objective(
    goal="max",
    needs="trained",
    noisy=True,
    serving=False,
    options={"tokens": 16384},
    metrics={"least": "", "last": ""},
    check=_Options.check,
)
def residual_rank(candidate: nas.Candidate) -> nas.Measurement:
    """The effective rank of the trained proxy's residual stream on held-out text, averaged over layers."""
    import torch

    model, context = candidate.trained, candidate.proxy.context
    text = held_out_text(candidate.corpus.validation, context, _Options.read(candidate.options).tokens)
    moments = [_Moments(max(model.shape.d_model, *model.shape.widths)) for _ in model.blocks]
    for block, hook in zip(model.blocks, moments, strict=True):
        block.register_forward_hook(hook)
    with torch.no_grad():
        for tokens_BT in torch.split(torch.from_numpy(text.inputs), max(1, _TOKENS_AT_ONCE // context)):
            model.hidden(tokens_BT.to(model.unembedding.device))
    layers = [
        {"width": width, "rank": hook.rank(), "own_rank": hook.rank(width)}
        for width, hook in zip(model.shape.widths, moments, strict=True)
    ]
    ranks = [layer["rank"] for layer in layers]
    return nas.Measurement(
        fmean(ranks), metrics={"least": min(ranks), "last": ranks[-1]}, details={"layers": layers}
    )
