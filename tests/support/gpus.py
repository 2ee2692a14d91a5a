"""An H100 simulated on the CPU, with real numbers: bfloat16, its kernels' limits, and CUDA graphs.

A graph is a list of operators and their tensors, so a replay runs no Python of the product's, sees only what
was written to those tensors, and keeps every plain number as it was at the capture.
"""

from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nas.model import cuda

aten = torch.ops.aten
# These wait for the device, as their results or the sizes of those are needed on the host.
READS = {aten._local_scalar_dense, aten.nonzero, aten.bincount, aten.masked_select, aten.equal}
NO_KERNEL = {aten.detach, aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten._unsafe_view}


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def is_kernel(operator):
    return operator.namespace in ("aten", "nas") and not (
        operator.is_view or operator.overloadpacket in NO_KERNEL
    )


class Recording(TorchDispatchMode):
    """Notes the operators, and what they overwrite."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu, self.calls, self.overwritten = gpu, [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.overloadpacket in READS:
            self.gpu.read()
        if self.gpu.capturing:
            values = (
                dict(zip((part.name for part in operator._schema.arguments), args, strict=False)) | kwargs
            )
            written = [values.get(part.name) for part in operator._schema.arguments if part.is_write]
            self.overwritten += [(tensor, tensor.detach().clone()) for tensor in tensors_in(written)]
        result = operator(*args, **kwargs)
        if is_kernel(operator):
            self.calls.append((operator, args, kwargs, result))
        return result


class Graph:
    def __init__(self, gpu):
        self.gpu, self.calls = gpu, []

    def replay(self):
        self.gpu.counts["replays"] += 1
        with torch.no_grad(), torch._C._AutoDispatchBelowADInplaceOrView():
            for operator, args, kwargs, result in self.calls if self.gpu.computes else ():
                for kept, new in zip(tensors_in(result), tensors_in(operator(*args, **kwargs)), strict=True):
                    kept.copy_(new)


class SimulatedGpu:
    """Takes the place of the parts of `torch.cuda` that the product uses. `counts` has what it was asked."""

    def __init__(self, patch, generation=9, computes=True):
        self.generation, self.computes, self.capturing = generation, computes, False
        self.counts, self.captured, self.kernels = Counter(), [], Counter()
        self.workspace = "outside"  # where cuBLAS's lies: there, nowhere, or in a pool
        stream = SimpleNamespace(wait_stream=lambda _: None)
        properties = SimpleNamespace(
            name="NVIDIA H100 80GB HBM3", major=generation, minor=0, total_memory=85 * 10**9
        )
        functions = {
            "get_device_properties": lambda *_: properties,
            "get_device_name": lambda *_: properties.name,
            "get_per_process_memory_fraction": lambda index: {None: 1.0, 0: 1.0}[index],
            "is_bf16_supported": lambda *_, **__: generation >= 8,
            "current_stream": lambda *_: stream,
            "stream": lambda _: nullcontext(),
            "graph_pool_handle": object,
            "CUDAGraph": lambda: Graph(self),
            "graph": self.graph,
            "synchronize": self.read,
            "empty_cache": lambda: None,
        }
        for name, function in functions.items():
            patch.setattr(torch.cuda, name, function)
        patch.setattr(torch._C, "_cuda_clearCublasWorkspaces", self.forget_workspace, raising=False)
        patch.setattr(cuda, "_stream", lambda: stream)
        self._attention = F.scaled_dot_product_attention
        patch.setattr(F, "scaled_dot_product_attention", self.attention)

    def forget_workspace(self):
        self.workspace = None

    def read(self, *_):
        if self.capturing:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        self.counts["reads"] += 1

    @contextmanager
    def graph(self, graph, pool, stream):
        """What runs during a capture has no effect."""
        self.workspace = self.workspace or pool
        assert self.workspace is pool, "another graph's end would free the workspace that this one uses"
        self.capturing, recording = True, Recording(self)
        try:
            with recording:
                yield
        finally:
            self.capturing = False
            with torch.no_grad():
                for tensor, before in reversed(recording.overwritten):
                    tensor.copy_(before)
        graph.calls = recording.calls
        self.captured.append(len(graph.calls))

    def kernel(self, q, k, v, mask):
        """The choice of PyTorch's sdp_utils.cpp, without cuDNN's kernel, which not every GPU gets."""
        sizes = {q.size(-1), k.size(-1), v.size(-1)}
        if self.generation >= 8 and q.element_size() == 2 and mask is None and sizes == {min(*sizes, 256)}:
            return "flash"
        fits = q.size(1) == k.size(1) and all(size * q.element_size() % 16 == 0 for size in sizes)
        return "efficient" if fits else "math"

    def attention(self, q, k, v, attn_mask=None, **options):
        self.kernels[self.kernel(q, k, v, attn_mask)] += 1
        return self._attention(q, k, v, attn_mask, **options)

    def flash(self, q, k, v, *, scale, window_size_left, window_size_right, **_):
        """As FlashAttention has it: query i sees the keys from i + S - T - left to i + S - T + right."""
        assert q.element_size() == 2 and q.size(-1) % 8 == 0 and q.size(-1) <= 256 and self.generation >= 8
        self.kernels["flash window"] += 1
        behind = torch.arange(q.size(1))[:, None] + k.size(1) - q.size(1) - torch.arange(k.size(1))
        seen = (behind <= window_size_left) & (behind >= -window_size_right)
        mixed = self._attention(
            *(part.transpose(1, 2) for part in (q, k, v)), seen, scale=scale, enable_gqa=True
        )
        return mixed.transpose(1, 2), *(torch.empty(0) for _ in range(4))


@contextmanager
def cpu_as_gpu(patch, generation=9):
    """The product takes the CPU for a GPU of this generation."""
    with patch.context() as patch:
        gpu = SimulatedGpu(patch, generation)
        patch.setattr(cuda, "is_gpu", lambda _: True)
        patch.setattr(cuda, "generation", lambda _: generation)
        patch.setattr(aten, "_flash_attention_forward", gpu.flash)
        tolist = torch.Tensor.tolist
        patch.setattr(torch.Tensor, "tolist", lambda tensor: gpu.read() or tolist(tensor))
        yield gpu
