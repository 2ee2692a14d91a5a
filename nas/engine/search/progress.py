"""Progress that only goes forward, although the front changes and work returns to an earlier phase."""

import time

from nas.engine.events import Progress

# Until a run has done this share of the search, its pace says too little. Nor does it in the first tenth
# of the time, as workers that start together also finish together.
_LEAST_SHARE, _LEAST_TIME = 0.03, 0.1


class ProgressMeter:
    """`most_seconds` is what `run.time` still allows."""

    def __init__(self, most_seconds: float | None) -> None:
        self._start = time.monotonic()
        self._end = None if most_seconds is None else self._start + most_seconds
        self._phases: list[str] = []
        self._done = self._total = 0
        self._share = 0.0
        self._first: tuple[float, float] | None = None  # when work began, and the share that was done then

    def advance(self, phase: str, done: int, total: int, share: float, working: bool) -> Progress:
        """`working` is whether any measurement has started, since Ray's start is no part of the pace."""
        if phase not in self._phases:
            self._phases.append(phase)
            self._done = 0
        if phase == self._phases[-1]:
            self._done = max(self._done, done)
            self._total = self._done + total - done
        self._share = max(self._share, min(share, 0.99))
        if working and self._first is None:
            self._first = time.monotonic(), self._share
        return Progress(
            self._phases[-1], self._done, self._total, share=self._share, seconds_left=self._left()
        )

    def _left(self) -> float | None:
        now = time.monotonic()
        if self._first is None or (gained := self._share - self._first[1]) < _LEAST_SHARE:
            return None
        if now - self._first[0] < _LEAST_TIME * (now - self._start):
            return None
        left = (now - self._first[0]) * (1 - self._share) / gained
        return left if self._end is None else min(left, max(self._end - now, 0))
