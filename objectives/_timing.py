"""What the timed objectives share."""

from functools import partial
from typing import Any, Literal

import nas

TIMED: dict[str, Any] = {
    "needs": "model",
    "runtime_method": "time",
    "noisy": True,
    "stand_in": True,
    "options": {"seconds": 0.3},
}
_PREDICTED = (
    "The whole model is too large to time here, so its time is predicted from some of its layers. "
    "Allow 10% beyond the interval."
)


def timed(candidate: nas.Candidate, phase: Literal["decode", "prefill"]) -> nas.Measurement:
    runtime, model, reference = candidate.runtime, candidate.model, candidate.reference
    timing = runtime.time(model, reference, phase, candidate.options["seconds"])
    # A stand-in's time is scaled up to the whole model's by their FLOPs.
    flops = partial(nas.Shape.flops_per_token, context=candidate.serving.context)
    scale = flops(candidate.shape) / flops(model.shape)
    reference_scale = flops(candidate.reference_shape) / flops(reference.shape)
    predicted = (scale, reference_scale) != (1, 1)
    warnings = [*runtime.warnings, *timing.warnings]
    return nas.Measurement(
        scale * timing.ms,
        [scale * sample for sample in timing.samples],
        source="predicted" if predicted else None,
        details={"rounds": timing.rounds, "layers": model.shape.depth},
        reference=reference_scale * timing.reference,
        warnings=[*warnings, _PREDICTED] if predicted else warnings,
    )
