import nas


@nas.objective(unit="bytes", options={}, metrics={"with_weights": "bytes"})
def kv_io(candidate: nas.Candidate) -> nas.Measurement:
    """Bytes of KV cache read for each decoded token at the serving context."""
    shape, serving = candidate.shape, candidate.serving
    cache = shape.kv_bytes(serving.context, 1, serving.kv_dtype)
    weights = shape.weight_bytes_read(serving.batch, serving.dtype) / serving.batch
    return nas.Measurement(cache, metrics={"with_weights": cache + weights})
