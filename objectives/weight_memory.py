import nas
from nas.units import DTYPE_BYTES


@nas.objective(unit="bytes", options={})
def weight_memory(candidate: nas.Candidate) -> float:
    """The size of the target's weights in the serving dtype."""
    return candidate.shape.params.total * DTYPE_BYTES[candidate.serving.dtype]
