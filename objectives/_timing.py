"""What the timed objectives share."""

from typing import Literal

import nas

OPTIONS = {"seconds": 0.3}
_PREDICTED = (
    "The whole model is too large to time here, so its time is predicted from some of its layers. "
    "Allow 10% beyond the interval."
)


def timed(candidate: nas.Candidate, phase: Literal["decode", "prefill"]) -> nas.Measurement:
    from nas.model import time_against

    seconds = candidate.options["seconds"]
    timing = time_against(candidate.model, candidate.reference, candidate.serving, phase, seconds)
    context = candidate.serving.context
    ours, theirs = (
        whole.flops_per_token(context) / model.shape.flops_per_token(context)
        for whole, model in (
            (candidate.shape, candidate.model),
            (candidate.reference_shape, candidate.reference),
        )
    )
    predicted = (ours, theirs) != (1, 1)
    return nas.Measurement(
        ours * timing.ms,
        [ours * each for each in timing.samples],
        source="predicted" if predicted else None,
        details={"rounds": timing.rounds, "layers": candidate.model.shape.depth},
        reference=theirs * timing.reference,
        warnings=[_PREDICTED] * predicted,
    )
