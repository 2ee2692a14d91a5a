"""Scheduling in rounds, so that the order in which workers finish decides nothing."""

from collections import deque
from collections.abc import Callable, Collection, Sequence

from nas.engine.search.dispatcher import Work

NextWork = Callable[[Collection[Work]], Sequence[Work]]


class Rounds:
    """Chooses the work for `size` workers at once, and no more until all of that is done."""

    def __init__(self, choose: NextWork, size: int) -> None:
        self._choose, self._size = choose, size
        self._round: deque[Sequence[Work]] = deque()

    def next_work(self, busy: Collection[Work]) -> Sequence[Work]:
        if not (busy or self._round):
            chosen: list[Work] = []
            while len(self._round) < self._size and (batch := self._choose(chosen)):
                self._round.append(batch)
                chosen += batch
        return self._round.popleft() if self._round else []
