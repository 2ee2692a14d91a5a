from statistics import fmean
from typing import Any

import numpy as np

import nas

from ._rank import effective_rank

_TENTHS = np.linspace(0.1, 1, 10)


@nas.objective(goal="max", needs="trained", noisy=True, serving=False, options={}, metrics={"rank": ""})
def ff_rank(candidate: nas.Candidate) -> nas.Measurement:
    """The share of their full rank that the trained proxy's feed-forward matrices use."""
    model = candidate.trained
    layers = [_layer(block.ff) for block in model.blocks]
    return nas.Measurement(
        fmean(layer["used"] for layer in layers),
        metrics={"rank": fmean(layer["rank"] for layer in layers)},
        details={"layers": layers},
    )


def _layer(network: Any) -> dict[str, Any]:
    """Means over a layer's gate, input and output matrices, of every expert."""
    import torch

    spectra: list[Any] = []
    for name, role in network.roles.items():
        if role.kind in ("input", "output"):
            weight = network.get_parameter(name).detach().float()
            for matrices in weight.split(role.rows or weight.size(-2), -2):
                spectra.extend(np.atleast_2d(torch.linalg.svdvals(matrices).cpu().numpy()))
    ranks = [effective_rank(values) for values in spectra]
    cumulative = [
        np.interp(_TENTHS, np.linspace(0, 1, len(values) + 1), [0, *values.cumsum()]) / (values.sum() or 1)
        for values in spectra
    ]
    return {
        "rank": fmean(ranks),
        "used": fmean(rank / len(values) for rank, values in zip(ranks, spectra, strict=True)),
        "cumulative": np.mean(cumulative, axis=0).round(4).tolist(),
    }
