import nas


@nas.objective(unit="bytes", role="size", runtime_method="cache_bytes", options={})
def kv_cache(candidate: nas.Candidate) -> float:
    """The size of a full KV cache at the serving batch, context and KV dtype."""
    return candidate.runtime.cache_bytes(candidate.shape)
