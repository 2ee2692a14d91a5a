import nas

from ._timing import OPTIONS, timed


@nas.objective(unit="ms", role="timing", needs="model", noisy=True, stand_in=True, options=OPTIONS)
def latency(candidate: nas.Candidate) -> nas.Measurement:
    """The time to decode one token for the whole batch, with the KV cache full."""
    return timed(candidate, "decode")
