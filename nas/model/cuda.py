"""What the model and the trainer ask of a GPU: which kernels it has, and CUDA graphs."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache

import torch

from nas.timer import Step

# Tensor cores and the fused kernels read rows of 16 bytes.
KERNEL_MULTIPLE = 8
# The A100's generation is the first with bfloat16 and flash attention.
AMPERE = 8

_for_graph = ContextVar("for_graph", default=False)


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def generation(device: torch.device) -> int:
    """The major compute capability of an NVIDIA GPU, such as 9 for the H100. Any other device has 0."""
    return torch.cuda.get_device_properties(device).major if is_gpu(device) and torch.version.cuda else 0


def usable_memory(index: int | None = None) -> int:
    """The bytes that this process may allocate on a GPU, by default the current one."""
    total = torch.cuda.get_device_properties(index).total_memory
    return int(total * torch.cuda.get_per_process_memory_fraction(index))


def release_memory() -> None:
    """Give back what no tensor uses any more. This raises a CUDA error that is still pending."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def for_graph() -> bool:
    """Whether the running code is being captured, or warms up for that, and so must not read any value."""
    started = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return _for_graph.get() or (started and torch.cuda.is_current_stream_capturing())


@cache
def _stream() -> torch.cuda.Stream:
    """One for the process, as cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream()  # type: ignore[no-untyped-call]


@contextmanager
def warming_up() -> Iterator[None]:
    """Run as a capture will, so that compiling, tuning and lazy set-up are over before it."""
    usual, token = torch.cuda.current_stream(), _for_graph.set(True)
    try:
        _stream().wait_stream(usual)
        with torch.cuda.stream(_stream()):
            yield
    finally:
        _for_graph.reset(token)
        with suppress(RuntimeError):  # after a CUDA error, whose own message must not be replaced
            usual.wait_stream(_stream())


def capture(*steps: Step) -> list[Step]:
    """For each step, a function that launches its kernels again, on the same tensors. None is run yet.

    The graphs share their memory, so what one returns is valid only until another is replayed.
    """
    pool = torch.cuda.graph_pool_handle()
    # Destroying any graph frees its stream's cuBLAS workspace, so these must have one in their own memory.
    _forget_workspaces()
    try:
        return [_captured(step, pool) for step in steps]
    finally:
        _forget_workspaces()


def _forget_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def _captured(step: Step, pool: "torch.cuda._POOL_HANDLE") -> Step:
    graph, failure = torch.cuda.CUDAGraph(), None
    try:
        with warming_up(), torch.cuda.graph(graph, pool, _stream()):
            try:
                result = step()
            except RuntimeError as error:
                failure = error
    except RuntimeError as error:  # ending a failed capture says only that something failed before
        failure = failure or error
    if failure is not None:
        try:
            raise failure
        finally:
            del failure  # or its traceback would keep this frame, and so the graph's memory, in a cycle

    def replay(keep_alive: Step = step) -> object:  # the graph points into the step's tensors
        graph.replay()
        return result

    return replay
