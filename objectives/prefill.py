import nas

from ._timing import OPTIONS, timed


@nas.objective(unit="ms", needs="model", noisy=True, stand_in=True, options=OPTIONS)
def prefill(candidate: nas.Candidate) -> nas.Measurement:
    """The time to the first token, for a batch of prompts that fill the context."""
    return timed(candidate, "prefill")
