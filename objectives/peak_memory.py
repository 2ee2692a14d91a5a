from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING

import nas

if TYPE_CHECKING:
    import torch


@nas.objective(unit="bytes", needs="model", options={}, metrics={"activations": "bytes"})
def peak_memory(candidate: nas.Candidate) -> nas.Measurement:
    """The most memory that tensors hold while the target reads a full prompt into its KV cache."""
    import torch

    from nas.model import serving_step

    model, serving = candidate.model, replace(candidate.serving, runtime="eager")
    weights = sum(weight.nbytes for weight in model.parameters())
    with torch.no_grad():
        rise = _peak_rise(lambda: serving_step(model, serving, "prefill")(), model.unembedding.device)
    cache = model.shape.kv_bytes(serving.context, serving.batch, serving.kv_dtype)
    return nas.Measurement(weights + rise, metrics={"activations": rise - cache})


def _peak_rise(work: Callable[[], object], device: "torch.device") -> int:
    """The most that PyTorch's allocator holds during `work`, beyond what it held before."""
    import torch

    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        before = torch.accelerator.memory_allocated(device)
        work()
        return torch.accelerator.max_memory_allocated(device) - before
    # The CPU allocator keeps no peak, but it tells the profiler of each block, a kernel's scratch included.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return int(max(accumulate(event.nbytes() for event in changes)))
