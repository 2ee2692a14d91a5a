"""The PyTorch model for a shape, its KV cache, and its timer."""

from nas.model.attention import KVCache
from nas.model.decoder import Decoder
from nas.model.serving import served_model, serving_step, time_against
from nas.timer import Timing

__all__ = ["Decoder", "KVCache", "Timing", "served_model", "serving_step", "time_against"]
