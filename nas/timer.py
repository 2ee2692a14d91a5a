"""Timing one model's step in turns with a reference model's, in any runtime.

A machine's speed drifts by a tenth or more within seconds, but the ratio of two models that take
turns hardly moves. So each round times both, and the result is the median of the rounds' ratios.
"""

import gc
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median, quantiles
from typing import Literal

Phase = Literal["decode", "prefill"]
Step = Callable[[], object]
Clock = Callable[[], float]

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
    collecting = gc.isenabled()
    gc.disable()
    try:
        rounds = _rounds([step, reference], clock, seconds)
    finally:
        if collecting:
            gc.enable()

    ratios = [ours / theirs for ours, theirs in rounds]
    reference_ms = 1000 * median(theirs for _, theirs in rounds)
    edges = [len(ratios) * group // GROUPS for group in range(GROUPS + 1)]
    samples = [reference_ms * median(ratios[edges[group] : edges[group + 1]]) for group in range(GROUPS)]
    return Timing(reference_ms * median(ratios), samples, reference_ms, len(rounds))


def _rounds(steps: list[Step], clock: Clock, seconds: float) -> list[tuple[float, float]]:
    """Both models' times in each round. A turn counts its fastest step, as an interruption only adds time."""
    slowest = max(min(_turn(step, clock, WARM_UP_STEPS)) for step in steps)
    count = _TURN_STEPS if slowest < _LONG_STEP_SECONDS else 1
    order = random.Random(0)  # turns in a fixed order can synchronise with the system's time slices
    rounds: list[tuple[float, float]] = []
    spent = 0.0
    for stretch in range(1, _PATIENCE + 1):
        while len(rounds) < GROUPS * stretch or spent < seconds * stretch:
            turns = {index: _turn(steps[index], clock, count) for index in order.sample([0, 1], 2)}
            rounds.append((min(turns[0]), min(turns[1])))
            spent += sum(turns[0]) + sum(turns[1])
        low, middle, high = quantiles([ours / theirs for ours, theirs in rounds], n=4)
        # The standard error of a median is about its sample's interquartile range over the root of its size.
        precise = (high - low) / middle / len(rounds) ** 0.5 < _STANDARD_ERROR
        if precise or not seconds or spent > _LONG_TIMING * seconds:
            break
    return rounds


def _turn(step: Step, clock: Clock, count: int) -> list[float]:
    durations = []
    for _ in range(count):
        start = clock()
        step()
        durations.append(clock() - start)
    return durations
