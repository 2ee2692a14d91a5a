import nas

from ._timing import TIMED, timed


@nas.objective(unit="tokens/s", goal="max", prediction="throughput", **TIMED)
def throughput(candidate: nas.Candidate) -> nas.Measurement:
    """Tokens decoded a second over the whole batch, with the KV cache full."""
    step = timed(candidate, "decode")
    tokens = 1000 * candidate.serving.batch
    return nas.Measurement(
        tokens / step.value,
        [tokens / ms for ms in step.samples],
        source=step.source,
        warnings=step.warnings,
        details=step.details,
        reference=step.reference and tokens / step.reference,
    )
