import nas

from ._timing import OPTIONS, timed


@nas.objective(unit="tokens/s", goal="max", needs="model", noisy=True, stand_in=True, options=OPTIONS)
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
