"""A fact gives a random value to a name of two tokens. A row asks for it in one of several phrasings.

    row    phrasing first last
    wanted                value

Each fact is tested in a phrasing that it was never trained in, so no test row is a training row.
"""

import math

import numpy as np

import nas

from ._options import Options, count
from ._tasks import IGNORED, Items, Lessons, Rows, generator

PHRASINGS = 8
MOST_TESTED = 2**14


class Facts:
    def __init__(self, facts: int, values: int) -> None:
        rng = generator(0)
        self.values, self.names = values, math.isqrt(facts - 1) + 1
        self.answers = rng.permutation(facts) % values
        self.tested_in = rng.integers(PHRASINGS, size=facts)
        self.vocab = values + PHRASINGS + 2 * self.names

    def training(self, rng: np.random.Generator, rows: int) -> Items:
        facts = rng.integers(len(self.answers), size=rows)
        return self._items(facts, (self.tested_in[facts] + rng.integers(1, PHRASINGS, size=rows)) % PHRASINGS)

    def test(self) -> Items:
        facts = generator(0).permutation(len(self.answers))[:MOST_TESTED]
        return self._items(facts, self.tested_in[facts])

    def _items(self, facts: Rows, phrasings: Rows) -> Items:
        first, last = np.divmod(facts, self.names)
        inputs = self.values + np.stack([phrasings, PHRASINGS + first, PHRASINGS + self.names + last], 1)
        targets = np.full_like(inputs, IGNORED)
        targets[:, -1] = self.answers[facts]
        return Items(inputs, targets)


def _sizes(options: Options) -> tuple[int, int]:
    return count(options, "facts", 16, 10**7), count(options, "values", 2, 4096)


def _check(options: Options) -> None:
    Lessons.read(options)
    _sizes(options)


@nas.objective(
    goal="max",
    expensive=True,
    noisy=True,
    pooled=False,
    serving=False,
    source="proxy",
    options={"facts": 4096, "values": 16, "steps": 500, "batch": 512, "lr_scale": 1.0},
    metrics={"bits": "bits"},
    check=_check,
)
def recall(candidate: nas.Candidate) -> nas.Measurement:
    """The share of random facts that the shape can memorise. More facts need more parameters."""
    from ._learning import learn

    size, values = _sizes(candidate.options)
    facts = Facts(size, values)
    marks = learn(candidate, facts.vocab, values, facts.training, facts.test())
    bits = size * max(0.0, math.log2(values) - marks.loss / math.log(2))
    return nas.Measurement(marks.accuracy, metrics={"bits": bits}, details={"chance": 1 / values})
