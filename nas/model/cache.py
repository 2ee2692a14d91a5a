"""The KV cache: allocated once, written in place."""

import torch
from torch import Tensor

from nas.errors import BadInput
from nas.shape import Shape


class LayerCache:
    """One layer's keys and values. A layer with a window overwrites its oldest token."""

    def __init__(self, keys_BHSD: Tensor) -> None:
        self.keys_BHSD = keys_BHSD
        self.values_BHSD = torch.zeros_like(keys_BHSD)

    def extend(self, k_BHTD: Tensor, v_BHTD: Tensor, start: int) -> tuple[Tensor, Tensor]:
        """Store the tokens from position `start` on, and return all that they may attend to."""
        return _extend(self.keys_BHSD, k_BHTD, start), _extend(self.values_BHSD, v_BHTD, start)


def _extend(stored_BHSD: Tensor, new_BHTD: Tensor, start: int) -> Tensor:
    slots, count = stored_BHSD.size(2), new_BHTD.size(2)
    if start + count <= slots or count == 1:
        # One query sees every slot, so it does not matter that a full ring is out of order.
        stored_BHSD.narrow(2, start % slots, count).copy_(new_BHTD)
        return stored_BHSD[:, :, : start + count].to(new_BHTD.dtype)
    past_BHSD = stored_BHSD[:, :, :start].to(new_BHTD.dtype).roll(-start, 2)
    seen_BHSD = torch.cat([past_BHSD, new_BHTD], 2)
    stored_BHSD.copy_(seen_BHSD[:, :, -slots:].roll(start + count, 2))
    return seen_BHSD


class KVCache:
    """Room for `batch` sequences of `context` tokens, of which `length` are filled."""

    def __init__(
        self,
        shape: Shape,
        batch: int,
        context: int,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
    ) -> None:
        self.context = context
        self.length = 0
        sizes = [(batch, each.kv_heads, each.cached_tokens(context), each.head_dim) for each in shape.layers]
        self.layers = [LayerCache(torch.zeros(size, dtype=dtype, device=device)) for size in sizes]

    def advance(self, count: int) -> int:
        """Make room for `count` more tokens, and return the position of the first."""
        if self.length + count > self.context:
            raise BadInput(f"the cache holds {self.context} tokens, and {self.length + count} do not fit")
        self.length += count
        return self.length - count

    def tensors(self) -> list[Tensor]:
        return [tensor for layer in self.layers for tensor in (layer.keys_BHSD, layer.values_BHSD)]

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return sum(tensor.untyped_storage().nbytes() for tensor in self.tensors())
