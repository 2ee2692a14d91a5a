"""The PyTorch model for a shape, its KV cache, and its timer."""

from nas.model.attention import KVCache
from nas.model.decoder import Decoder
from nas.model.timer import Timing, served_model, serving_step, time_against

__all__ = ["Decoder", "KVCache", "Timing", "served_model", "serving_step", "time_against"]
