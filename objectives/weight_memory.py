import nas


@nas.objective(unit="bytes", runtime_method="weight_bytes", options={})
def weight_memory(candidate: nas.Candidate) -> float:
    """The size of the target's weights in the serving runtime: that of its file, if it has one."""
    return candidate.runtime.weight_bytes(candidate.shape)
