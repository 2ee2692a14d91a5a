"""The progress events that a running search sends."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    """`done` of `total` steps of the phase, how many runs are `running`, and the size of the `front`.

    `line` is a message to show, such as a trial's result. Once the search runs, `share` is how much of
    all its phases is done, from 0 to 1; it never falls. `seconds_left` is an estimate from the pace so far.
    """

    phase: str
    done: int = 0
    total: int = 0
    running: int = 0
    front: int = 0
    line: str | None = None
    share: float | None = None
    seconds_left: float | None = None


Notify = Callable[[Progress], None]
