"""The PyTorch model as it is served: building it, one step of it, and that step's time and memory."""

import gc
import time
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nas.arguments import checked
from nas.errors import BadInput
from nas.model import cuda
from nas.model.attention import KVCache
from nas.model.decoder import Decoder
from nas.model.feed_forward import experts_in
from nas.settings import GRAPH_NEEDS_A_GPU, PYTORCH_RUNTIMES, Serving
from nas.shape import Shape
from nas.timer import SECONDS, WARM_UP_STEPS, Clock, Phase, Step, Timing, cpu_clock, time_in_turns

DTYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float8": torch.float8_e4m3fn,
}
_DRAWN_VALUES = 2**17
_NO_KERNEL = "Their kernel needs bfloat16, sizes that divide by 8, and a GPU such as the H100 or B200."


@checked
def served_model(shape: Shape, serving: Serving) -> Decoder:
    """The shape with random weights, built on the serving device and in its dtype."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(DTYPES[serving.dtype])
    try:
        with torch.device(serving.device), _TiledInit():
            return Decoder(shape).eval().requires_grad_(False)
    finally:
        torch.set_default_dtype(before)


class _TiledInit(TorchFunctionMode):
    """Draws only the first rows of a large matrix, and repeats them: copying is far faster than drawing."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensor = (kwargs or {}).get("tensor")
        if getattr(func, "__module__", None) != "torch.nn.init" or tensor is None or tensor.ndim < 2:
            return func(*args, **(kwargs or {}))
        first, *rest = tensor.detach().flatten(0, -2).split(max(1, _DRAWN_VALUES // tensor.size(-1)))
        func(**kwargs | {"tensor": first})
        for rows in rest:
            rows.copy_(first[: len(rows)])
        return tensor


def served_cache(shape: Shape, serving: Serving) -> KVCache:
    if serving.kv_dtype not in DTYPES:
        raise BadInput(f"a PyTorch model has no {serving.kv_dtype} cache; choose from {', '.join(DTYPES)}")
    return KVCache(shape, serving.batch, serving.context, DTYPES[serving.kv_dtype], serving.device)


@checked
def time_against(
    model: Decoder, reference: Decoder, serving: Serving, phase: Phase = "decode", seconds: float = SECONDS
) -> Timing:
    """Time one decoded token at the end of the context, or the prefill of a whole context."""
    threads = torch.get_num_threads()
    torch.set_num_threads(serving.threads)
    try:
        with torch.no_grad():
            timing = time_in_turns(
                serving_step(model, serving, phase),
                serving_step(reference, serving, phase),
                _clock(serving),
                seconds,
            )
    finally:
        torch.set_num_threads(threads)
        if serving.runtime == "compiled":
            # Every shape is a recompilation, of which PyTorch allows only a few, and compiled code keeps
            # its KV cache in reference cycles.
            torch.compiler.reset()
            gc.collect()
    return replace(timing, warnings=_warnings(model, serving, phase) or _warnings(reference, serving, phase))


@checked
def serving_step(model: Decoder, serving: Serving, phase: Phase) -> Step:
    """All that a server does in one step, from token ids to the next ones, to be run again and again."""
    if serving.runtime not in PYTORCH_RUNTIMES:
        raise BadInput(f"a PyTorch model is served by {', '.join(PYTORCH_RUNTIMES)}, not {serving.runtime!r}")
    on_gpu = cuda.is_gpu(model.unembedding.device)
    if serving.runtime == "graph" and not on_gpu:
        raise BadInput(GRAPH_NEEDS_A_GPU)
    cache = served_cache(model.shape, serving)
    count = _new_tokens(serving, phase)
    for tensor in cache.tensors():
        tensor.copy_(torch.randn(tensor.shape[-2:], device=tensor.device))
    tokens_BT = torch.randint(model.shape.vocab, (serving.batch, count), device=serving.device)

    def step() -> Tensor:
        cache.length = serving.context - count
        return F.linear(model.hidden(tokens_BT, cache)[:, -1], model.unembedding).argmax(-1)

    run = torch.compile(step, dynamic=False, fullgraph=True) if serving.runtime == "compiled" else step
    if serving.runtime == "eager" or not (on_gpu and _capturable(model, serving, phase)):
        return run
    with cuda.warming_up():
        for _ in range(WARM_UP_STEPS):
            run()
    return cuda.capture(run)[0]


def _new_tokens(serving: Serving, phase: Phase) -> int:
    return 1 if phase == "decode" else serving.context


def _capturable(model: Decoder, serving: Serving, phase: Phase) -> bool:
    return all(layer.capturable(serving.batch * _new_tokens(serving, phase)) for layer in experts_in(model))


def _warnings(model: Decoder, serving: Serving, phase: Phase) -> list[str]:
    device = model.unembedding.device
    if serving.dtype == "bfloat16" and 0 < cuda.generation(device) < cuda.AMPERE:
        return ['This GPU only emulates bfloat16, and has no fused attention for it; set dtype = "float16".']
    if serving.runtime == "eager" or not cuda.is_gpu(device):
        return []
    if not _capturable(model, serving, phase):
        return [f"Experts were timed without a CUDA graph, so the time includes their launches. {_NO_KERNEL}"]
    if serving.runtime == "graph" and not all(layer.fused for layer in experts_in(model)):
        return [f"Experts were timed with copies of their weights, which a server avoids. {_NO_KERNEL}"]
    return []


def _clock(serving: Serving) -> Clock:
    def synchronized() -> float:
        torch.cuda.synchronize()
        return time.perf_counter()

    return synchronized if serving.device == "cuda" else partial(cpu_clock, serving.threads)


@torch.no_grad()
def peak_bytes(model: Decoder, serving: Serving) -> int:
    """The most memory that the weights, the KV cache and the activations hold during a prefill."""
    weights, device = sum(weight.nbytes for weight in model.parameters()), model.unembedding.device
    if cuda.is_gpu(device):
        # At their first use, libraries such as cuBLAS take workspaces through the allocator, and keep them.
        serving_step(model, serving, "prefill")()
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        serving_step(model, serving, "prefill")()
        return weights + torch.cuda.max_memory_allocated(device) - before
    # The CPU allocator keeps no peak, but it reports every block to the profiler, kernels' scratch included.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        serving_step(model, serving, "prefill")()
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return weights + int(max(accumulate(event.nbytes() for event in changes)))
