"""The PyTorch model for a shape, its KV cache, and its timer."""

from nas.model.cache import KVCache
from nas.model.decoder import Decoder

__all__ = ["Decoder", "KVCache"]
