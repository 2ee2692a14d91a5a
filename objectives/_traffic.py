"""What a decoding step reads from memory."""

from nas import Serving, Shape
from nas.units import DTYPE_BYTES


def weight_bytes_read(shape: Shape, serving: Serving, batch: int) -> float:
    """The blocks' and the unembedding's weights, once each. Experts count if a token is routed to them."""
    weights = float(shape.params.non_embedding + shape.d_model * shape.vocab)
    for layer, (_, writes) in zip(shape.layers, shape.spans, strict=True):
        unvisited = layer.experts * (1 - layer.active_experts / layer.experts) ** batch  # if routing is even
        weights -= unvisited * layer.d_ff * (2 * layer.width + writes)
    return weights * DTYPE_BYTES[serving.dtype]
