"""Timing one model's step in turns with a reference model's, in any runtime.

A machine's speed drifts by a tenth or more within seconds, but the ratio of two models that take
turns hardly moves. So each round times both, and the result is the median of the rounds' ratios.
"""

import gc
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median, quantiles
from typing import Literal

Phase = Literal["decode", "prefill"]
Step = Callable[[], object]
Clock = Callable[[], float]
Round = tuple[float, float]  # the model's seconds, and the reference's

SECONDS = 0.3
WARM_UP_STEPS = 3
# Neighbouring rounds are correlated, so the interval comes from the medians of this many groups of rounds.
GROUPS = 5
# A turn is short, so that both models run under the same load. Its first step warms the CPU's caches.
_TURN_STEPS = 3
# A model whose step takes this long does not fit in any cache, so its turn is a single step.
_LONG_STEP_SECONDS = 0.02
# Timing is extended, up to _PATIENCE times the requested length, until the ratio has this standard error.
_PATIENCE, _STANDARD_ERROR = 4, 0.005
# It is not extended once it has taken this many times the requested length, as a large model's may.
_LONG_TIMING = 20
# A timing in blocks has this many. Each has this many rounds, if they fit in _PATIENCE times the length.
_BLOCKS, _BLOCK_ROUNDS = 8, 30


@dataclass(frozen=True)
class Timing:
    """Milliseconds per step. `samples` are those of successive groups of rounds, at the same `reference`."""

    ms: float
    samples: list[float]
    reference: float
    rounds: int
    warnings: Sequence[str] = ()

    @property
    def ratio(self) -> float:
        """The time divided by the reference's."""
        return self.ms / self.reference


def cpu_clock(threads: int) -> float:
    """For work on the CPU. One thread's own clock leaves out the time when other programs had its core."""
    return time.thread_time() if threads == 1 else time.perf_counter()


def time_in_turns(step: Step, reference: Step, clock: Clock, seconds: float) -> Timing:
    """Alternate between the two steps for at least `seconds`, with garbage collection off."""
    steps, order = [step, reference], random.Random(0)
    rounds: list[Round] = []
    spent = 0.0
    with _no_collection():
        count = _turn_steps(steps, clock, WARM_UP_STEPS)
        for stretch in range(1, _PATIENCE + 1):
            while len(rounds) < GROUPS * stretch or spent < seconds * stretch:
                spent += _add_round(rounds, steps, clock, count, order)
            low, middle, high = quantiles([ours / theirs for ours, theirs in rounds], n=4)
            # The standard error of a median is about the interquartile range over the root of the count.
            precise = (high - low) / middle / len(rounds) ** 0.5 < _STANDARD_ERROR
            if precise or not seconds or spent > _LONG_TIMING * seconds:
                break
    return _summary(rounds)


def time_in_blocks(make_steps: Callable[[], list[Step]], clock: Clock, seconds: float) -> Timing:
    """Turns for steps that are bound by memory. `make_steps` gives the model's and the reference's.

    Their ratio moves by several percent with where a cache lies in memory, so each block of rounds has new
    steps. It moves more while other programs load the memory, so only the faster half of the rounds counts.
    """
    order, count, total = random.Random(0), 0, 0.0
    rounds: list[Round] = []
    for block in range(_BLOCKS):
        if block >= GROUPS and total >= _BLOCKS * _PATIENCE * seconds:
            break
        steps, spent, first = make_steps(), 0.0, len(rounds)
        with _no_collection():
            count = count or _turn_steps(steps, clock, 1)
            while len(rounds) == first or spent < (
                seconds * _PATIENCE if len(rounds) - first < _BLOCK_ROUNDS else seconds / _BLOCKS
            ):
                spent += _add_round(rounds, steps, clock, count, order)
        total += spent
        del steps  # before the next block's caches are made
    by_speed = sorted(range(len(rounds)), key=lambda at: math.prod(rounds[at]))
    return _summary([rounds[at] for at in sorted(by_speed[: max(GROUPS, len(rounds) // 2)])])


def blocks_seconds(step: float) -> float:
    """About how long `time_in_blocks` takes by default, for steps of so many seconds."""
    block = min(SECONDS * _PATIENCE, 2 * step * _BLOCK_ROUNDS * _TURN_STEPS)
    return max(SECONDS, _BLOCKS * block, 2 * step * (GROUPS + 1))


@contextmanager
def _no_collection() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def _summary(rounds: list[Round]) -> Timing:
    ratios = [ours / theirs for ours, theirs in rounds]
    reference_ms = 1000 * median(theirs for _, theirs in rounds)
    edges = [len(ratios) * group // GROUPS for group in range(GROUPS + 1)]
    samples = [reference_ms * median(ratios[edges[group] : edges[group + 1]]) for group in range(GROUPS)]
    return Timing(reference_ms * median(ratios), samples, reference_ms, len(rounds))


def _turn_steps(steps: list[Step], clock: Clock, warm_up: int) -> int:
    """Warm up, and return how many steps a turn should have."""
    slowest = max(min(_turn(step, clock, warm_up)) for step in steps)
    return _TURN_STEPS if slowest < _LONG_STEP_SECONDS else 1


def _add_round(
    rounds: list[Round], steps: list[Step], clock: Clock, count: int, order: random.Random
) -> float:
    """Returns the seconds that it took. A turn counts its fastest step, as an interruption only adds time."""
    # Turns in a fixed order can synchronise with the system's time slices.
    turns = {index: _turn(steps[index], clock, count) for index in order.sample([0, 1], 2)}
    rounds.append((min(turns[0]), min(turns[1])))
    return sum(turns[0]) + sum(turns[1])


def _turn(step: Step, clock: Clock, count: int) -> list[float]:
    durations = []
    for _ in range(count):
        start = clock()
        step()
        durations.append(clock() - start)
    return durations
