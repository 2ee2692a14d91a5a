"""What the timed objectives share."""

from typing import Literal

import nas

OPTIONS = {"seconds": 0.3}


def timed(candidate: nas.Candidate, phase: Literal["decode", "prefill"]) -> nas.Measurement:
    from nas.model.timer import time_against

    seconds = candidate.options["seconds"]
    timing = time_against(candidate.model, candidate.reference, candidate.serving, phase, seconds)
    return nas.Measurement(
        timing.ms, timing.samples, details={"rounds": timing.rounds}, reference=timing.reference
    )
