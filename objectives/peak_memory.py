import nas


@nas.objective(
    unit="bytes",
    needs="model",
    runtime_method="peak_memory",
    prediction="memory",
    options={},
    metrics={"activations": "bytes"},
)
def peak_memory(candidate: nas.Candidate) -> nas.Measurement:
    """The most memory that tensors hold while the target reads a full prompt into its KV cache."""
    runtime, shape = candidate.runtime, candidate.shape
    peak = runtime.peak_memory(candidate.model)
    activations = peak - runtime.weight_bytes(shape) - runtime.cache_bytes(shape)
    return nas.Measurement(peak, metrics={"activations": activations})
