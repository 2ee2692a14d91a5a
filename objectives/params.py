import nas


@nas.objective(serving=False, options={}, metrics={"non_embedding": ""})
def params(candidate: nas.Candidate) -> nas.Measurement:
    """The target's parameters."""
    counts = candidate.shape.params
    return nas.Measurement(counts.total, metrics={"non_embedding": counts.non_embedding})
