import nas

from ._timing import TIMED, timed


@nas.objective(unit="ms", prediction="prefill", **TIMED)
def prefill(candidate: nas.Candidate) -> nas.Measurement:
    """The time to the first token, for a batch of prompts that fill the context."""
    return timed(candidate, "prefill")
