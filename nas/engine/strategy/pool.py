"""The valid shapes that a search may still start."""

from collections.abc import Container, Iterable
from itertools import islice

from nas.engine.strategy.problem import Problem
from nas.plugins import Draw

# The most shapes that are weighed at once, and the fewest before more are drawn.
MOST = 2_000
FEWEST = 200


class Pool:
    def __init__(self, problem: Problem) -> None:
        self._more = problem.more
        self._draws = {draw.shape.id: draw for draw in problem.pool}
        self._drained = False

    def add(self, draws: Iterable[Draw]) -> None:
        for draw in draws:
            self._draws.setdefault(draw.shape.id, draw)

    def unseen(self, seen: Container[str]) -> list[Draw]:
        """Shapes whose ids are not in `seen`; none only if the space has run out."""
        while True:
            found = list(islice((draw for key, draw in self._draws.items() if key not in seen), MOST))
            if len(found) >= FEWEST or self._drained:
                return found
            drawn = self._more(FEWEST // 4)
            self._drained = not drawn
            self.add(drawn)
