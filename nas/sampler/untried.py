"""The valid shapes that a search may still start."""

import random
from collections import deque
from collections.abc import Container, Sequence
from itertools import islice

from nas.plugins import Draw
from nas.sampler.distributions import nudged
from nas.sampler.problem import Observed, Problem

# The most random shapes that are weighed at once, and the fewest before more are drawn.
MOST, FEWEST = 1_500, 200
# Neighbours of the front that are tried at each step, and that are kept.
NUDGES, NEIGHBOURS = 4, 300


class Untried:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._random = {draw.shape.id: draw for draw in problem.candidates}
        self._neighbours: deque[Draw] = deque(maxlen=NEIGHBOURS)
        self._drained = False

    def unseen(self, seen: Container[str]) -> list[Draw]:
        """Shapes whose ids are not in `seen`; none only if the space has run out."""
        while True:
            found = dict(islice((item for item in self._random.items() if item[0] not in seen), MOST))
            if len(found) >= FEWEST or self._drained:
                break
            drawn = self._problem.more(FEWEST // 4)
            self._drained = not drawn
            self._random |= {draw.shape.id: draw for draw in drawn}
        found |= {draw.shape.id: draw for draw in self._neighbours if draw.shape.id not in seen}
        return list(found.values())

    def add_neighbours(self, front: Sequence[Observed], rng: random.Random) -> None:
        """Look closer where it matters: a random sample of a large space is coarse."""
        settings = [trial.values for trial in front if trial.values is not None]
        for values in rng.choices(settings, k=NUDGES) if settings else ():
            near = nudged(self._problem.knobs, values, rng)
            if (shape := self._problem.build(near)) is not None and shape.id not in self._random:
                self._neighbours.append(Draw(near, shape))
