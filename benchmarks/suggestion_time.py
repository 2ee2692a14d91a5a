"""How long the default strategy takes to choose its next step, late in a long search.

    python benchmarks/suggestion_time.py

The history holds real shapes of the default space at 350M parameters, with made-up results at three rungs.
Times are process CPU time on one thread. The first step is that of a resumed search: it rebuilds the Optuna
study and fits every model from nothing.
"""

import time
from dataclasses import replace
from statistics import median

import numpy as np
from nas_search_spaces.width_schedule import WidthSchedule
from replay_searches import advanced
from replay_tables import Table, synthetic

from nas import Budget
from nas.plugins.spaces import build_valid
from nas.sampler import Observed, Promote, Strategy

TRIALS, POOL, STEPS = (200, 2_000), 500, 20
BUDGET = Budget(350_000_000, model={"family": "llama", "vocab": 50_257})


def step_times(table: Table, count: int) -> list[float]:
    rng, trials = np.random.default_rng(0), []
    for values, shape in table.draws[:count]:
        trial = Observed(len(trials), shape, values, "running")
        for _ in range(rng.choice([1, 2, 3], p=[0.6, 0.2, 0.2])):
            trial = advanced(table, trial)
        trials.append(trial)
    problem = replace(
        table.problem(0),
        candidates=table.draws[-POOL:],
        build=lambda values: build_valid(WidthSchedule(), values, BUDGET),
    )
    strategy, times = Strategy(problem, "auto", 0), []
    for _ in range(STEPS + 1):
        start = time.process_time()
        step = strategy.step(trials, starts_left=100)
        times.append(time.process_time() - start)
        if isinstance(step, Promote):
            trial = trials[step.trial]
        else:
            trials.append(trial := Observed(len(trials), step.shape, step.values, "running"))
        # A neighbour of the front is not in the table, so it stays running.
        known = trial.shape.id in table.rows
        trials[trial.id] = advanced(table, trial) if known else trial
    return times


def main() -> None:
    table = synthetic(BUDGET, max(TRIALS) + POOL, seed=0)
    print("| Trials | First step | Median step | Slowest later step |\n|---|---|---|---|")
    for count in TRIALS:
        first, *later = step_times(table, count)
        print(f"| {count:,} | {first:.2f} s | {median(later):.2f} s | {max(later):.2f} s |")


if __name__ == "__main__":
    main()
