import nas


@nas.objective(unit="per 1M tokens", prediction="cost", options={})
def token_cost(candidate: nas.Candidate) -> nas.Figure:
    """The predicted cost of a million decoded tokens on `serving.hardware`, at `serving.price`."""
    return candidate.cost_model.cost(candidate.shape)
