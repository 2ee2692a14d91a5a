"""How long a measurement may take before it counts as hung."""

from collections.abc import Iterable

from nas.store import Reading, SearchRecord

FIRST_SECONDS, LEAST_SECONDS, MARGIN = 24 * 3600, 1800, 20


class Deadlines:
    """Unless the spec states a time: a day, and once a metric has a run, many times its slowest pace."""

    def __init__(self, stated: float | None, search: SearchRecord) -> None:
        self._stated = stated
        self._paces: dict[str, float] = {}
        self.learn(reading for trial in search.trials for reading in trial.readings)

    def learn(self, readings: Iterable[Reading]) -> None:
        for each in readings:
            if each.ok and each.tokens:
                pace = each.outcome.seconds / each.tokens
                self._paces[each.metric] = max(pace, self._paces.get(each.metric, 0))

    def of(self, metric: str, tokens: int | None, trains: bool) -> float:
        """A metric that `trains` may have to train the proxy that another one paid for last time."""
        if self._stated is not None:
            return self._stated
        if not tokens:
            return LEAST_SECONDS
        if metric not in self._paces:
            return FIRST_SECONDS
        pace = max(self._paces.values()) if trains else self._paces[metric]
        return max(LEAST_SECONDS, round(MARGIN * pace * tokens))
