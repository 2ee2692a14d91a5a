"""The finite set of untried shapes over which the acquisition function is maximised."""

import math
import random
from collections import deque
from collections.abc import Container, Mapping, Sequence
from itertools import islice

from nas.plugins import Draw, Knob, Range
from nas.plugins.knobs import Value
from nas.sampler.problem import Observed, Problem

# The pool offers at most MAX_RANDOM random shapes, and draws more when fewer than MIN_RANDOM are untried.
MAX_RANDOM, MIN_RANDOM = 1_500, 200
NEIGHBOURS_PER_STEP, MAX_NEIGHBOURS = 4, 300
# The standard deviation of a neighbour's distance from its parent, as a share of each knob's range.
MUTATION_SD = 0.12


class CandidatePool:
    """Random shapes of the space, and neighbours of the front, since a random sample alone is coarse."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._random = {draw.shape.id: draw for draw in problem.candidates}
        self._neighbours: deque[Draw] = deque(maxlen=MAX_NEIGHBOURS)
        self._drained = False

    def untried(self, tried: Container[str], least: int = MIN_RANDOM) -> list[Draw]:
        """Return the candidates whose shape ids are not in `tried`: none only if the space has run out."""
        while True:
            untried = (item for item in self._random.items() if item[0] not in tried)
            found = dict(islice(untried, max(MAX_RANDOM, least)))
            if len(found) >= least or self._drained:
                break
            drawn = self._problem.more(max(MIN_RANDOM // 4, least - len(found) - MIN_RANDOM))
            self._drained = not drawn
            self._random |= {draw.shape.id: draw for draw in drawn}
        found |= {draw.shape.id: draw for draw in self._neighbours if draw.shape.id not in tried}
        return list(found.values())

    def nearest(self, wanted: Mapping[str, Value], tried: Container[str]) -> Draw:
        """Return the untried candidate nearest to `wanted`. A whole range, or another choice, counts as 1."""

        def squared_distance(draw: Draw) -> float:
            return sum(
                (_position(knob, draw.values[name]) - _position(knob, wanted[name])) ** 2
                if isinstance(knob, Range)
                else draw.values[name] != wanted[name]
                for name, knob in self._problem.knobs.items()
            )

        return min(self.untried(tried), key=squared_distance)

    def add_neighbours(
        self, front: Sequence[Observed], rng: random.Random, count: int = NEIGHBOURS_PER_STEP
    ) -> None:
        """Add mutations of a few random members of the front."""
        if not (parents := [trial.values for trial in front if trial.values is not None]):
            return
        for parent in rng.choices(parents, k=count):
            values = mutated(self._problem.knobs, parent, rng)
            if (shape := self._problem.build(values)) is not None and shape.id not in self._random:
                self._neighbours.append(Draw(values, shape))


def mutated(
    knobs: Mapping[str, Knob], parent: Mapping[str, Value], rng: random.Random, sd: float = MUTATION_SD
) -> dict[str, Value]:
    values: dict[str, Value] = {}
    for name, knob in knobs.items():
        if isinstance(knob, Range):
            values[name] = knob.at(rng.gauss(_position(knob, parent[name]), sd))
        else:
            values[name] = knob.draw(rng) if rng.random() < 2 * sd else parent[name]
    return values


def _position(knob: Range, value: Value) -> float:
    """Return where a value lies in its range, from 0 to 1."""
    scale = math.log if knob.log else float
    return (scale(float(value)) - scale(knob.low)) / (scale(knob.high) - scale(knob.low) or 1)
