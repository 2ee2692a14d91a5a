"""Threads, precision and out-of-memory errors on the training device."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nas.errors import Infeasible, is_out_of_memory
from nas.model import cuda
from nas.shape import Shape


def product_dtype(device: torch.device) -> torch.dtype:
    """The type of matrix products. Weights and optimiser state are always float32."""
    fast = cuda.is_gpu(device) and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if fast else torch.float32


def autocast(device: torch.device) -> torch.autocast:
    """A CUDA graph must hold the casts of the weights, so they are not cached."""
    enabled = product_dtype(device) == torch.bfloat16
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """The order of a sum depends on the thread count, so a loss is only repeatable at a fixed one."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def fitting_in_memory(shape: Shape) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise Infeasible(
            f"out of memory training {shape.params.total:,} parameters, even one sequence at a time; "
            "try a smaller proxy.params or proxy.context"
        ) from None
