import nas


@nas.objective(unit="FLOPs", role="size", options={})
def flops(candidate: nas.Candidate) -> float:
    """Forward FLOPs for one token at the serving context."""
    return candidate.shape.flops_per_token(candidate.serving.context)
