"""Fine-tuning a language model on pairs, and scoring it by exact match."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer

import nas
from nas.model import Decoder
from nas.training import train, train_on

from ._pairs import Pair
from ._task_training import score, task_model, tensors
from ._tasks import IGNORED, Batch, TrainingOptions, generator, held_out_text

MAX_TOKENS = 8192  # in one pair
_HELD_OUT_TOKENS = 2**15
_BUCKET = 8  # batches that are sorted by length together
_SCORED_AT_ONCE = 64  # pairs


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


def word_vocabulary(words: list[str]) -> Vocabulary:
    ids = {word: number for number, word in enumerate(words)}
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
    model = task_model(candidate, vocabulary.size + 2, length, keep_windows=True)  # as it was trained
    for name, weight in pretrained.named_parameters():
        if vocabulary.shared or name.split(".")[0] in ("blocks", "positions"):
            model.get_parameter(name)[: len(weight)] = weight
    return model


def padded(examples: list[Example]) -> Batch:
    inputs = np.zeros((len(examples), max(example.length for example in examples)), np.int64)
    targets = np.full_like(inputs, IGNORED)
    for row, example in enumerate(examples):
        inputs[row, : example.length] = example.prompt + example.answer[:-1]
        targets[row, len(example.prompt) - 1 : example.length] = example.answer
    return Batch(inputs, targets)


def _batches(examples: list[Example], rows: int, rng: np.random.Generator) -> Iterator[Batch]:
    """Endless shuffled batches. Pairs of similar length are batched together, to reduce padding."""
    waiting: list[Example] = []
    while True:
        while len(waiting) < _BUCKET * rows:
            waiting += [examples[index] for index in rng.permutation(len(examples))]
        bucket = sorted(waiting[: _BUCKET * rows], key=lambda example: example.length)
        del waiting[: _BUCKET * rows]
        for start in rng.permutation(_BUCKET) * rows:
            yield padded(bucket[start : start + rows])


def exact_matches(model: Decoder, examples: list[Example]) -> tuple[NDArray[np.bool_], float]:
    """Which answers greedy decoding would give exactly, and the loss over all answers' tokens.

    An answer matches exactly when each of its tokens, the end marker included, is the likeliest after the
    true tokens before it, so one teacher-forced pass is enough.
    """
    order = np.argsort([example.length for example in examples], kind="stable")
    matches, total = np.zeros(len(examples), bool), 0.0
    for start in range(0, len(order), _SCORED_AT_ONCE):
        group = order[start : start + _SCORED_AT_ONCE]
        scores = score(model, padded([examples[index] for index in group]))
        matches[group] = (scores.right | ~scores.asked).all(1)
        total += float(scores.losses.sum())
    return matches, total / sum(len(example.answer) for example in examples)


def fine_tune(
    candidate: nas.Candidate,
    options: TrainingOptions,
    model: Decoder,
    examples: list[Example],
    test: list[Example],
    goal: float | None,
) -> int:
    """Train in place, to the end or until the loss on `test` is `goal`. Returns the steps taken."""
    batches = _batches(examples, options.batch, generator(candidate.seed))
    until = None if goal is None else UntilLoss(goal, lambda trained: exact_matches(trained, test)[1])
    history = train_on(
        model,
        lambda _: tensors(next(batches)),
        options.steps,
        candidate.proxy,
        lr_scale=options.lr_scale,
        stop=partial(until, model) if until else None,
    )
    if until is not None:
        until.require(model, "in_distribution_loss", "the option steps")
    return len(history)


class UntilLoss:
    """A stopping rule for training to a given loss. It evaluates more often as the loss nears the goal."""

    def __init__(self, goal: float, measure: Callable[[Decoder], float]) -> None:
        self.goal, self.measure = goal, measure
        self.loss, self._due = math.inf, 1

    def __call__(self, model: Decoder, done: int) -> bool:
        if done < self._due:
            return False
        self.loss = self.measure(model)
        if self.loss <= self.goal:
            return True
        growth = min(max(math.log(self.loss / self.goal) / 2, 0.02), 0.5)
        self._due = done + math.ceil(done * growth)
        return False

    def require(self, model: Decoder, option: str, fix: str) -> None:
        """Raise Infeasible unless the finished model has reached the goal."""
        if self.loss > self.goal:
            self.loss = self.measure(model)
        if self.loss > self.goal:
            raise nas.Infeasible(
                f"the loss ended at {self.loss:.4g} and never reached {option} = {self.goal:g}; "
                f"raise that, or {fix}"
            )


def pretrain_until(candidate: nas.Candidate, goal: float) -> tuple[Decoder, float]:
    """Repeat the proxy's training run, and stop when its held-out loss reaches `goal`."""
    proxy, corpus, run = candidate.proxy, candidate.corpus, candidate.training
    sample = held_out_text(corpus.validation, proxy.context, _HELD_OUT_TOKENS)
    # A small sample is quick to evaluate. The finished run gives its offset from the full held-out loss.
    shift = run["loss"] - score(candidate.trained, sample).loss
    until = UntilLoss(goal, lambda model: score(model, sample).loss + shift)
    model, _ = train(candidate.proxy_shape, corpus, proxy, run["tokens"], candidate.seed, stop=until)
    until.require(model, "pretrain_loss", "proxy.tokens")
    return model, until.loss
