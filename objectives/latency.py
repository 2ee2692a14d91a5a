import nas

from ._timing import TIMED, timed


@nas.objective(unit="ms", role="timing", prediction="latency", **TIMED)
def latency(candidate: nas.Candidate) -> nas.Measurement:
    """The time to decode one token for the whole batch, with the KV cache full."""
    return timed(candidate, "decode")
