"""A fact gives a random value to a name of two tokens. A row asks for it in one of several phrasings.

    row    phrasing first last
    wanted                value

Each fact is tested in a phrasing that it was never trained in, so no test row is a training row.
"""

import math

import numpy as np

import nas

from ._options import Count, count_field
from ._tasks import IGNORED, Batch, Rows, TrainingOptions, generator

PHRASINGS = 8
MOST_TESTED = 2**14


class Facts:
    def __init__(self, facts: int, values: int) -> None:
        rng = generator(0)
        self.values, self.names = values, math.isqrt(facts - 1) + 1
        self.answers = rng.permutation(facts) % values
        self.tested_in = rng.integers(PHRASINGS, size=facts)
        self.vocab = values + PHRASINGS + 2 * self.names

    def training(self, rng: np.random.Generator, rows: int) -> Batch:
        facts = rng.integers(len(self.answers), size=rows)
        return self._items(facts, (self.tested_in[facts] + rng.integers(1, PHRASINGS, size=rows)) % PHRASINGS)

    def test(self) -> Batch:
        facts = generator(0).permutation(len(self.answers))[:MOST_TESTED]
        return self._items(facts, self.tested_in[facts])

    def _items(self, facts: Rows, phrasings: Rows) -> Batch:
        first, last = np.divmod(facts, self.names)
        inputs = self.values + np.stack([phrasings, PHRASINGS + first, PHRASINGS + self.names + last], 1)
        targets = np.full_like(inputs, IGNORED)
        targets[:, -1] = self.answers[facts]
        return Batch(inputs, targets)


class _Options(TrainingOptions):
    facts: Count = count_field(16, 10**7)
    values: Count = count_field(2, 4096)


@nas.objective(
    goal="max",
    expensive=True,
    noisy=True,
    pooled=False,
    serving=False,
    source="proxy",
    options={"facts": 4096, "values": 16, "steps": 500, "batch": 512, "lr_scale": 1.0},
    metrics={"bits": "bits"},
    check=_Options.check,
)
def recall(candidate: nas.Candidate) -> nas.Measurement:
    """The share of random facts that the shape can memorise. More facts need more parameters."""
    from ._task_training import train_from_scratch

    options = _Options.read(candidate.options)
    size, values = options.facts, options.values
    facts = Facts(size, values)
    scores = train_from_scratch(candidate, options, facts.vocab, values, facts.training, facts.test())
    bits = size * max(0.0, math.log2(values) - scores.loss / math.log(2))
    return nas.Measurement(scores.accuracy, metrics={"bits": bits}, details={"chance": 1 / values})
