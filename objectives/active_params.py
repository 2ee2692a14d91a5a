import nas


@nas.objective(serving=False, options={})
def active_params(candidate: nas.Candidate) -> float:
    """The target's parameters, less those of the experts that a token does not go through."""
    return candidate.shape.params.active
