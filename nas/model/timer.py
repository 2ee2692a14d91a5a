"""Timing a model as it is served, in alternation with a reference model.

A machine's speed drifts by a tenth or more within seconds, but the ratio of two models that take
turns hardly moves. So each round times both, and the result is the median of the rounds' ratios.
"""

import gc
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median, quantiles
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nas.model.attention import KVCache
from nas.model.decoder import Decoder
from nas.settings import Serving
from nas.shape import Shape

Phase = Literal["decode", "prefill"]
Step = Callable[[], object]

DTYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float8": torch.float8_e4m3fn,
}
SECONDS = 0.3
# Rounds are grouped, since neighbours are alike and would make the interval too narrow.
GROUPS = 5
# A turn is short, so that both models meet the same machine. Its first step finds the caches cold.
_TURN_STEPS = 3
# A step this long has too many weights for any cache, and takes a turn by itself.
_LONG_STEP_SECONDS = 0.02
# On a restless machine, timing goes on for up to this many times as long, until the ratio is this sure.
_PATIENCE, _STANDARD_ERROR = 4, 0.005
# A large model's few rounds may take this many times the least time already, and then no more are added.
_LONG_TIMING = 20
_WARM_UP_STEPS = 3
_DRAWN_VALUES = 2**17


@dataclass(frozen=True)
class Timing:
    """Milliseconds a step. `samples` are those of successive groups of rounds, at the same `reference`."""

    ms: float
    samples: list[float]
    reference: float
    rounds: int

    @property
    def ratio(self) -> float:
        """The time over the reference's."""
        return self.ms / self.reference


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
    return KVCache(shape, serving.batch, serving.context, DTYPES[serving.kv_dtype], serving.device)


def time_against(
    model: Decoder, reference: Decoder, serving: Serving, phase: Phase = "decode", seconds: float = SECONDS
) -> Timing:
    """Time one decoded token at the end of the context, or the prefill of a whole context."""
    with _undisturbed(serving), torch.no_grad():
        if serving.runtime == "compiled":
            torch.compiler.reset()  # every shape is a recompilation, and PyTorch allows only a few
        steps = [serving_step(each, serving, phase) for each in (model, reference)]
        clock = _clock(serving)
        slowest = max(min(clock(step) for _ in range(_WARM_UP_STEPS)) for step in steps)
        rounds = _rounds(steps, clock, _TURN_STEPS if slowest < _LONG_STEP_SECONDS else 1, seconds)

    ratios = [ours / theirs for ours, theirs in rounds]
    reference_ms = 1000 * median(theirs for _, theirs in rounds)
    edges = [len(ratios) * group // GROUPS for group in range(GROUPS + 1)]
    samples = [reference_ms * median(ratios[edges[group] : edges[group + 1]]) for group in range(GROUPS)]
    return Timing(reference_ms * median(ratios), samples, reference_ms, len(rounds))


def _rounds(
    steps: list[Step], clock: Callable[[Step], float], count: int, seconds: float
) -> list[list[float]]:
    """Each model's time in each round: that of its fastest step, since an interruption can only add time."""
    order = random.Random(0)  # in a fixed order, the turns can fall into step with the system's time slices
    rounds: list[list[float]] = []
    spent = 0.0
    for stretch in range(1, _PATIENCE + 1):
        while len(rounds) < GROUPS * stretch or spent < seconds * stretch:
            turns = {index: [clock(steps[index]) for _ in range(count)] for index in order.sample([0, 1], 2)}
            rounds.append([min(turns[0]), min(turns[1])])
            spent += sum(turns[0]) + sum(turns[1])
        low, middle, high = quantiles([ours / theirs for ours, theirs in rounds], n=4)
        # The standard error of a median is about its sample's interquartile range over the root of its size.
        sure = (high - low) / middle / len(rounds) ** 0.5 < _STANDARD_ERROR
        if sure or not seconds or spent > _LONG_TIMING * seconds:
            break
    return rounds


def serving_step(model: Decoder, serving: Serving, phase: Phase) -> Step:
    """All that a server does in one step, from token ids to the next ones, to be run again and again."""
    cache = served_cache(model.shape, serving)
    count = 1 if phase == "decode" else serving.context
    for tensor in cache.tensors():
        tensor.copy_(torch.randn(tensor.shape[-2:], device=tensor.device))
    tokens_BT = torch.randint(model.shape.vocab, (serving.batch, count), device=serving.device)

    def step() -> Tensor:
        cache.length = serving.context - count
        return F.linear(model.hidden(tokens_BT, cache)[:, -1], model.unembedding).argmax(-1)

    if serving.runtime == "eager":
        return step
    compiled = torch.compile(step, dynamic=False, fullgraph=True)
    return _captured(compiled) if serving.device == "cuda" else compiled


def _captured(step: Step) -> Step:
    """The step as a CUDA graph, which launches all its kernels at once."""
    stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_WARM_UP_STEPS):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()

    def replay(keep_alive: Step = step) -> object:  # the graph points into the step's cache and tokens
        graph.replay()
        return result

    return replay


def _clock(serving: Serving) -> Callable[[Step], float]:
    gpu = serving.device == "cuda"
    # One thread's own clock leaves out the time for which other programs had its core.
    now = time.thread_time if not gpu and serving.threads == 1 else time.perf_counter

    def clock(step: Step) -> float:
        if gpu:
            torch.cuda.synchronize()
        start = now()
        step()
        if gpu:
            torch.cuda.synchronize()
        return now() - start

    return clock


@contextmanager
def _undisturbed(serving: Serving) -> Iterator[None]:
    threads, collecting = torch.get_num_threads(), gc.isenabled()
    torch.set_num_threads(serving.threads)
    gc.disable()
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        if collecting:
            gc.enable()
