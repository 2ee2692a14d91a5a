import gc
import itertools
import random

import pytest

from nas.timer import GROUPS, SECONDS, blocks_seconds, time_in_blocks, time_in_turns


class Machine:
    """A clock that advances only when a step runs. `slowdown(seconds, now, call)` is its real length."""

    def __init__(self, slowdown):
        self.now, self.calls, self.slowdown = 0.0, itertools.count(), slowdown

    def clock(self):
        return self.now

    def step(self, seconds):
        def run():
            assert not gc.isenabled()
            self.now += self.slowdown(seconds, self.now, next(self.calls))

        return run


def test_drift_and_interruptions_cancel_in_the_ratio():
    # The machine slows to a third of its speed, and now and then stalls.
    machine = Machine(lambda seconds, now, call: seconds * (1 + 2 * now) + (0.01 if call % 17 == 0 else 0))
    timing = time_in_turns(machine.step(0.0006), machine.step(0.0004), machine.clock, seconds=1)
    assert timing.ratio == pytest.approx(1.5, rel=0.015) and timing.reference > 0.6
    assert len(timing.samples) == GROUPS and gc.isenabled()


@pytest.mark.parametrize(("noise", "seconds"), [(0, 1), (0.5, 4)])
def test_a_noisy_machine_is_timed_for_longer(noise, seconds):
    rng = random.Random(0)
    machine = Machine(lambda length, *_: length * (1 + noise * rng.random()))
    time_in_turns(machine.step(0.03), machine.step(0.03), machine.clock, seconds=1)
    assert seconds <= machine.now < seconds + 0.5


def test_blocks_average_over_placements_and_leave_out_a_busy_spell():
    """Each new step is up to 4% off. For the first 4 s, a neighbour slows the two unequally."""
    machine = Machine(lambda seconds, now, _: seconds * (1 if now > 4 else 2 if seconds > 0.03 else 1.4))
    placements = itertools.cycle([1.04, 0.96, 1.0, 1.02, 0.98])

    def make_steps():
        return [machine.step(0.04 * next(placements)), machine.step(0.021)]

    timing = time_in_blocks(make_steps, machine.clock, SECONDS)
    assert timing.ratio == pytest.approx(40 / 21, rel=0.021) and timing.reference == pytest.approx(21)
    assert max(timing.samples) > 1.03 * min(timing.samples) and gc.isenabled()


@pytest.mark.parametrize("step", [1e-5, 1e-3, 0.025, 0.5, 8])
def test_the_length_of_a_timing_in_blocks_is_known_beforehand(step):
    machine = Machine(lambda seconds, *_: seconds)
    timing = time_in_blocks(lambda: [machine.step(step)] * 2, machine.clock, SECONDS)
    assert machine.now == pytest.approx(blocks_seconds(step), rel=0.2) and len(timing.samples) == GROUPS
