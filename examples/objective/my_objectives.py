"""Two objectives of your own: one that reads the shape, and one that looks at the trained proxy."""

import nas


@nas.objective(unit="MB", options={"bits": 16})
def weights(candidate: nas.Candidate) -> float:
    """The size of the weights once they are quantised."""
    return candidate.shape.params.total * candidate.options["bits"] / 8e6


@nas.objective(needs="trained", serving=False)
def outliers(candidate: nas.Candidate) -> float:
    """The worst matrix's largest weight over its typical one. Large outliers make quantising harder."""
    matrices = [weight.detach() for weight in candidate.trained.parameters() if weight.ndim > 1]
    return max(float(matrix.abs().max() / matrix.std()) for matrix in matrices)
