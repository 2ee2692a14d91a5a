"""The progress events that a running search sends."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    """`done` of `total` steps of the phase, how many runs are `running`, and the size of the `front`.

    `line` is a message to show, such as a trial's result.
    """

    phase: str
    done: int = 0
    total: int = 0
    running: int = 0
    front: int = 0
    line: str | None = None


Notify = Callable[[Progress], None]
