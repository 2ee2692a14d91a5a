"""How long a measurement may take before it counts as hung."""

from collections.abc import Iterable

from nas.store import Reading, SearchRecord

FIRST_SECONDS, LEAST_SECONDS, MARGIN = 24 * 3600, 1800, 20


class Deadlines:
    """Unless the spec states a time: a day, and once a run has ended, many times the slowest one's pace."""

    def __init__(self, stated: float | None, search: SearchRecord) -> None:
        self._stated, self._pace = stated, 0.0
        self.learn(reading for trial in search.trials for reading in trial.readings)

    def learn(self, readings: Iterable[Reading]) -> None:
        paces = (each.outcome.seconds / each.tokens for each in readings if each.ok and each.tokens)
        self._pace = max(self._pace, max(paces, default=0))

    def of(self, tokens: int | None) -> float:
        if self._stated is not None:
            return self._stated
        if tokens and not self._pace:
            return FIRST_SECONDS
        return max(LEAST_SECONDS, round(MARGIN * self._pace * (tokens or 0)))
