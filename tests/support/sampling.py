"""Made-up problems for the sampler, and a loop that searches them."""

import math
from dataclasses import replace
from functools import cache

from nas_search_spaces.width_schedule import WidthSchedule

from nas import Budget, Choice
from nas.plugins import Draw, draw_shapes
from nas.plugins.spaces import build_valid, resolve_knobs
from nas.sampler import Criterion, Observed, Problem, Promote, Strategy

BUDGET = Budget(100_000)
LOSS = Criterion("loss", "expensive", fidelity=True)
LATENCY = Criterion("latency", "timed")
KV = Criterion("kv", "instant")


@cache
def drawn():
    return draw_shapes(WidthSchedule(), BUDGET, 120)


def truth(shape, shortfall=0):
    """Every metric of a shape. Five layers are best, but short runs favour shallow shapes."""
    depth = math.log(shape.depth)
    loss = 1.5 + 0.06 * (depth - math.log(5)) ** 2 + 0.03 * math.log(shape.mean_width / min(shape.widths))
    return {
        "loss": loss + shortfall * (0.3 + 0.02 * depth),
        "latency": 0.1 * shape.depth + 0.0005 * sum(shape.widths),
        "kv": shape.kv_values_per_token,
        "score": 1.55 - loss,
        "zero": 0.0,
        "narrowest": min(shape.widths),
    }


def problem(criteria=(LOSS, LATENCY, KV), rungs=(1, 4, 16), size=120):
    space = WidthSchedule()
    return Problem(
        resolve_knobs(space, BUDGET),
        drawn()[:size],
        lambda count: [],
        lambda values: build_valid(space, values, BUDGET),
        truth,
        criteria,
        rungs,
    )


def listed(size, **options):
    shapes = [draw.shape for draw in drawn()[:size]]
    return replace(
        problem(**options),
        knobs={"index": Choice(range(size))},
        candidates=[Draw({"index": index}, shape) for index, shape in enumerate(shapes)],
        build=lambda values: shapes[values["index"]],
    )


def advanced(problem, trial):
    """The trial after one more rung, as the engine would report it."""
    rung, last = trial.rung + 1, len(problem.rungs) - 1
    readings = {name: dict(values) for name, values in trial.readings.items()}
    for cost in ("timed", "expensive"):
        for criterion in problem.criteria:
            at = rung if criterion.fidelity else last
            if criterion.cost == cost and (cost == "timed" or at == rung):
                value = truth(trial.shape, last - at)[criterion.name]
                readings.setdefault(criterion.name, {})[at] = [value]
                if at == last and not criterion.low <= value <= criterion.high:
                    return replace(trial, state="infeasible", readings=readings)
    return replace(trial, state="complete" if rung == last else "waiting", rung=rung, readings=readings)


def run(problem, starts, sampler="auto", seed=0, workers=2, trials=(), others=(), fails=lambda shape: False):
    strategy, trials, running = Strategy(problem, sampler, seed), list(trials), []
    while True:
        step = strategy.step([*others, *trials], starts - len(trials)) if len(running) < workers else None
        if isinstance(step, Promote):
            assert trials[step.trial].state == "waiting"
            trials[step.trial] = replace(trials[step.trial], state="running")
            running.append(step.trial)
        elif step is not None:
            assert len(trials) < starts
            assert step.shape.id not in {trial.shape.id for trial in trials}
            assert problem.build(step.values) == step.shape
            running.append(len(trials))
            trials.append(Observed(len(trials), step.shape, step.values, "running"))
        elif running:
            trial = trials[running.pop(0)]
            trials[trial.id] = (
                replace(trial, state="failed") if fails(trial.shape) else advanced(problem, trial)
            )
        else:
            return trials


def complete(trials):
    return [trial for trial in trials if trial.state == "complete"]


def best(trials):
    return min(truth(trial.shape)["loss"] for trial in trials)
