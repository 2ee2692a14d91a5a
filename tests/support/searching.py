"""Helpers for tests that run searches."""

import json
import random
import subprocess
import sys
from pathlib import Path

from nas_search_spaces import Aspect
from typer.testing import CliRunner

from nas.cli import app
from nas.engine.measure.run import measure
from nas.engine.measure.sandbox import Sandbox
from nas.engine.search import driver, tracker

NAS = str(Path(sys.executable).with_name("nas"))
EXAMPLES = Path(__file__).parents[2] / "examples"

# Objectives with known answers: deeper is better and slower, and a seed adds noise.
PLUGIN = """
import random

import nas


@nas.objective(unit="nats", expensive=True, fidelity=True, noisy=True, serving=False)
def quality(candidate):
    luck = random.Random(f"{candidate.shape.id} {candidate.seed}")
    noise = luck.gauss(0, candidate.options.get("noise", 0.01))
    return 1 + 1 / candidate.shape.depth + 10 / candidate.tokens**0.5 + noise


@nas.objective(unit="ms", exclusive=True)
def slowness(candidate):
    return candidate.shape.depth + candidate.shape.mean_width / 100
"""
# The start of a plug-in file, which must go on to define `seconds(shape, context, phase)`.
SIMULATED_RUNTIME = """
import nas

@nas.runtime
class Simulated(nas.Runtime):
    now = 0.0

    def version(self):
        return "1"

    def prepare(self, shape):
        return type("Model", (), {"shape": shape})

    def clock(self):
        return self.now

    def step(self, model, phase):
        def run():
            self.now += seconds(model.shape, self.serving.context, phase)

        return run

"""


_build, _built = Aspect.build, {}


def build_once(space, values, budget):
    """Most searches draw the same 300 candidates, and sizing them is most of a short search's time."""
    key = type(space), repr(values), repr(budget)
    if key not in _built:
        _built[key] = _build(space, values, budget)
    return _built[key]


class InlinePool:
    """Takes the place of the driver's process and of Ray. Jobs finish in a seeded random order."""

    def __init__(self, monkeypatch):
        self.jobs, self.interrupt_after = [], None
        self.workers, self.order = 3, None
        monkeypatch.setattr(driver, "run_driver", driver.drive)
        monkeypatch.setattr(tracker, "run_on_pool", self.run)
        monkeypatch.setattr(Sandbox, "measure", lambda _, request: measure(request))
        monkeypatch.setattr(Aspect, "build", build_once)

    def run(self, dispatcher, plan, first):
        running, order = [first], self.order or random.Random(0)
        while running:
            while len(running) < self.workers and (job := dispatcher.next_assignment()):
                running.append(job)
            if self.interrupt_after is not None and len(self.jobs) >= self.interrupt_after:
                self.interrupt_after = None
                raise KeyboardInterrupt
            self.jobs.append(job := running.pop(order.randrange(len(running))))
            for work, request in zip(job.work, job.requests, strict=True):
                dispatcher.complete(work, measure(request))
            running += filter(None, [dispatcher.next_assignment()])

    def measured(self, name):
        return [request for job in self.jobs for request in job.requests if request.objective.name == name]


def toy_spec(**changes):
    Path("toy.py").write_text(PLUGIN)
    spec = {
        "name": "toy",
        "plugins": ["toy.py"],
        "objectives": ["quality", "slowness", "kv_cache"],
        "proxy": {"tokens": "64k", "rungs": 1},
        "run": {"trials": 8, "sampler": "random"},
    }
    return spec | {
        key: spec[key] | value if isinstance(spec.get(key), dict) else value for key, value in changes.items()
    }


def cli(*arguments):
    """Run a command in this process."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def cli_json(*arguments):
    result = cli(*arguments, "--format", "json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def run(*arguments, program=NAS, **options):
    """Run a command as a user would."""
    return subprocess.run(
        [program, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )


def brute_force_front(points):
    """The keys of the points that no other is at least as good as everywhere, and better somewhere."""
    return {
        key
        for key, ours in points.items()
        if not any(
            theirs != ours and all(a <= b for a, b in zip(theirs, ours, strict=True))
            for theirs in points.values()
        )
    }
