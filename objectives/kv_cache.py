import nas


@nas.objective(unit="bytes", role="size", options={})
def kv_cache(candidate: nas.Candidate) -> float:
    """The size of a full KV cache at the serving batch, context and KV dtype."""
    serving = candidate.serving
    return candidate.shape.kv_bytes(serving.context, serving.batch, serving.kv_dtype)
