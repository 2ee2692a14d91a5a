"""Fine-tuning a language model on pairs, and marking it by exact match."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer

import nas
from nas.model import Decoder
from nas.training import train_on

from ._equal_loss import UntilLoss
from ._learning import mark, task_model, tensors
from ._pairs import Pair
from ._splits import Splits
from ._tasks import IGNORED, Items, Lessons, generator

MAX_TOKENS = 8192  # in one pair
_POOL = 8  # batches that are sorted by length together
_MARKED_AT_ONCE = 64  # pairs


class Example(NamedTuple):
    """The input with a separator after it, and the output with an end marker."""

    prompt: list[int]
    answer: list[int]

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.answer) - 1


class Vocabulary(NamedTuple):
    """`size` tokens, followed by the separator and the end marker. `shared` if they are the proxy's own."""

    encode: Callable[[str], list[int]]
    size: int
    shared: bool

    def examples(self, pairs: list[Pair]) -> list[Example]:
        return [
            Example([*self.encode(pair.source), self.size], [*self.encode(pair.target), self.size + 1])
            for pair in pairs
        ]


def word_vocabulary(splits: Splits) -> Vocabulary:
    ids = {word: number for number, word in enumerate(splits.words())}
    return Vocabulary(lambda text: [ids[word] for word in text.split()], len(ids), shared=False)


def proxy_vocabulary(tokenizer_json: str | None, size: int) -> Vocabulary:
    if tokenizer_json is None:
        raise nas.BadInput('the corpus is token ids with no tokenizer; set the option tokenizer to "words"')
    tokenizer = Tokenizer.from_str(tokenizer_json)
    tokenizer.no_truncation()
    tokenizer.no_padding()

    def encode(text: str) -> list[int]:
        # The space gives a word the same tokens at the start of an input or output as within one.
        return list(tokenizer.encode(f" {text}", add_special_tokens=False).ids)

    return Vocabulary(encode, size, shared=True)


@torch.no_grad()
def adapt(candidate: nas.Candidate, pretrained: Decoder, vocabulary: Vocabulary, length: int) -> Decoder:
    """A copy of `pretrained` with room for a task's tokens and positions. New ones start untrained."""
    if length > MAX_TOKENS:
        raise nas.BadInput(f"a pair has {length:,} tokens, and the limit is {MAX_TOKENS:,}; remove it")
    model = task_model(candidate, vocabulary.size + 2, length)
    for name, weight in pretrained.named_parameters():
        if vocabulary.shared or name.split(".")[0] in ("blocks", "positions"):
            model.get_parameter(name)[: len(weight)] = weight
    return model


def padded(examples: list[Example]) -> Items:
    inputs = np.zeros((len(examples), max(example.length for example in examples)), np.int64)
    targets = np.full_like(inputs, IGNORED)
    for row, example in enumerate(examples):
        inputs[row, : example.length] = example.prompt + example.answer[:-1]
        targets[row, len(example.prompt) - 1 : example.length] = example.answer
    return Items(inputs, targets)


def _batches(examples: list[Example], rows: int, rng: np.random.Generator) -> Iterator[Items]:
    """Epoch after epoch, with pairs of like length together so that little of a batch is padding."""
    waiting: list[Example] = []
    while True:
        while len(waiting) < _POOL * rows:
            waiting += [examples[index] for index in rng.permutation(len(examples))]
        pool = sorted(waiting[: _POOL * rows], key=lambda example: example.length)
        del waiting[: _POOL * rows]
        for start in rng.permutation(_POOL) * rows:
            yield padded(pool[start : start + rows])


def exact_matches(model: Decoder, examples: list[Example]) -> tuple[NDArray[np.bool_], float]:
    """Which answers greedy decoding would give exactly, and the loss over all answers' tokens.

    It does so just when each true token, the end marker included, is the likeliest after the true ones
    before it, so one pass decides.
    """
    order = np.argsort([example.length for example in examples], kind="stable")
    matches, total = np.zeros(len(examples), bool), 0.0
    for start in range(0, len(order), _MARKED_AT_ONCE):
        group = order[start : start + _MARKED_AT_ONCE]
        marks = mark(model, padded([examples[index] for index in group]))
        matches[group] = (marks.right | ~marks.asked).all(1)
        total += float(marks.losses.sum())
    return matches, total / sum(len(example.answer) for example in examples)


def fine_tune(
    candidate: nas.Candidate, model: Decoder, train: list[Example], test: list[Example], goal: float | None
) -> int:
    """Train in place, to the end or until the loss on `test` is `goal`. Returns the steps taken."""
    lessons = Lessons.read(candidate.options)
    batches = _batches(train, lessons.batch, generator(candidate.seed))
    until = None if goal is None else UntilLoss(goal, lambda trained: exact_matches(trained, test)[1])
    history = train_on(
        model,
        lambda _: tensors(next(batches)),
        lessons.steps,
        candidate.proxy,
        lr_scale=lessons.lr_scale,
        stop=partial(until, model) if until else None,
    )
    if until is not None:
        until.require(model, "in_distribution_loss", "the option steps")
    return len(history)
