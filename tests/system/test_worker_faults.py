"""Measurements that die, hang or run out of memory, on the embedded Ray."""

import itertools
import os
import signal
import time

import pytest
from auditing import audit
from nas_objectives.command import command
from shapes import uniform

import nas
from nas.hardware import machine
from nas.testing import check_objective

DIES_ONCE, ALWAYS_DIES, TOO_LARGE, HANGS, FINE = 1, 2, 3, 4, 5


def test_only_deaths_are_tried_again_and_not_for_ever(here):
    @nas.objective(expensive=True)
    def trainer(candidate):
        depth = candidate.shape.depth
        with (here / f"tries-{depth}").open("a") as tries:
            tries.write("x")
        if (checkpoint := candidate.workdir / "checkpoint").exists() and depth == DIES_ONCE:
            return float(checkpoint.read_text())
        checkpoint.write_text("0.5")
        if depth in (DIES_ONCE, ALWAYS_DIES):
            os.kill(os.getppid() if depth == DIES_ONCE else os.getpid(), signal.SIGKILL)
        if depth == TOO_LARGE:
            bytearray(2**60)
        time.sleep(0 if depth == FINE else 1000)
        return 1

    spec = {
        "name": "faults",
        "objectives": [trainer],
        "space": {"kind": "list", "shapes": [uniform(depth).to_dict() for depth in range(1, FINE + 1)]},
        "objective": {"trainer": {"timeout": "5s"}},
        "run": {"retries": 2},
    }
    nas.search(spec, progress=False)
    trials = {trial.shape.depth: trial for trial in audit("nas.db", "faults", 5).trials()}
    assert {
        depth: (trial.state, trial.reason, len((here / f"tries-{depth}").read_text()))
        for depth, trial in trials.items()
    } == {
        DIES_ONCE: ("complete", None, 2),
        ALWAYS_DIES: ("failed", "trainer: its process was killed by SIGKILL, 3 times", 3),
        TOO_LARGE: ("infeasible", "trainer: out of memory", 1),
        HANGS: ("failed", "trainer: timed out after 5 s; raise objective.trainer.timeout", 1),
        FINE: ("complete", None, 1),
    }
    assert trials[DIES_ONCE].metrics["trainer"].value == 0.5


def test_a_kill_that_the_kernel_counted_is_running_out_of_memory(here, monkeypatch):
    """The kernel's counter is simulated, as a real kill would need a limit on this machine's memory."""
    argv = ["sh", "-c", "kill -9 $$"]
    with pytest.raises(AssertionError, match="killed by SIGKILL"):
        check_objective(command, options={"argv": argv})
    monkeypatch.setattr(machine, "memory_kills", itertools.count().__next__)
    with pytest.raises(AssertionError, match="infeasible: out of memory"):
        check_objective(command, options={"argv": argv})
