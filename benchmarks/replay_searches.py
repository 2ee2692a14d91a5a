"""Searches replayed on a table. Each yields the tokens spent, in full runs, whenever a shape finishes."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime

import moocore
import numpy as np
from replay_tables import Table

from nas.sampler import Observed, Promote, Strategy

Finishes = Iterator[tuple[float, int]]


def advanced(table: Table, trial: Observed) -> Observed:
    """The trial after one more rung."""
    row, rung, last = table.rows[trial.shape.id], trial.rung + 1, len(table.rungs) - 1
    readings = {
        "loss": {index: [table.losses[row, index]] for index in range(rung + 1)},
        "latency": {last: [table.objectives[row, 1]]},
    }
    return replace(trial, state="complete" if rung == last else "waiting", rung=rung, readings=readings)


def product(table: Table, seed: int, sampler: str, rungs: bool) -> Finishes:
    """The product's own strategy with one worker, free to start every shape."""
    if not rungs:
        table = replace(table, rungs=table.rungs[-1:], losses=table.losses[:, -1:])
    strategy = Strategy(table.problem(seed), sampler, seed)
    trials: list[Observed] = []
    spent = 0.0
    while (step := strategy.step(trials, len(table.draws) - len(trials))) is not None:
        if not isinstance(step, Promote):
            trials.append(Observed(len(trials), step.shape, step.values, "running"))
        trial = advanced(table, trials[step.trial if isinstance(step, Promote) else -1])
        trials[trial.id] = trial
        spent += table.cost(trial.rung)
        if trial.state == "complete":
            yield spent, table.rows[trial.shape.id]


def moasha(table: Table, seed: int, ranked: bool) -> Finishes:
    """Syne Tune's scheduler, drawing from the table's shapes. It sees the objectives as the score does.

    Its default priority gives the order of the trials where its brackets expect their ranks.
    `ranked` passes it the ranks.
    """
    from syne_tune.backend.trial_status import Trial
    from syne_tune.config_space import choice
    from syne_tune.optimizer.schedulers.multiobjective.moasha import MOASHA
    from syne_tune.optimizer.schedulers.multiobjective.multiobjective_priority import NonDominatedPriority
    from syne_tune.optimizer.schedulers.multiobjective.non_dominated_priority import compute_epsilon_net

    class Ranks(NonDominatedPriority):
        def priority_unsafe(self, objectives: np.ndarray) -> np.ndarray:
            fronts = moocore.pareto_rank(objectives)
            ranks = fronts.astype(int) * len(objectives)
            for front in set(fronts):
                members = fronts == front
                ranks[members] += compute_epsilon_net(objectives[members], dim=self.dim)
            return ranks

    np.random.seed(seed)
    last, names = len(table.rungs) - 1, ["loss", "speed", "kv_cache"]
    factor = round(table.rungs[-1] / table.rungs[-2])
    scale = np.ptp(np.log(table.objectives), axis=0)
    reached, spent = [-1] * len(table.draws), 0.0
    # Once it has seen every shape it starts afresh on those it stopped, and pays for no rung twice.
    while left := [row for row, rung in enumerate(reached) if rung < last]:
        scheduler = MOASHA(
            {"row": choice(list(left))},
            names,
            time_attr="time",
            multiobjective_priority=Ranks() if ranked else None,
            max_t=factor**last,
            reduction_factor=factor,
            random_seed=seed,
        )
        while left:
            if (row := scheduler.suggest().config["row"]) not in left:
                continue
            left.remove(row)
            trial = Trial(row, {"row": row}, datetime.now())
            scheduler.on_trial_add(trial)
            for rung in range(last + 1):
                if rung > reached[row]:
                    spent, reached[row] = spent + table.cost(rung), rung
                values = np.log([table.losses[row, rung], *table.objectives[row, 1:]]) / scale
                result = dict(zip(names, values, strict=True)) | {"time": factor**rung}
                if scheduler.on_trial_result(trial, result) == "STOP":
                    break
            if reached[row] == last:
                yield spent, row


def oracle(table: Table, seed: int) -> Finishes:
    """Knows every result, and always trains the shape that adds the most."""
    chosen: list[int] = []
    while left := [row for row in range(len(table.draws)) if row not in chosen]:
        chosen.append(max(left, key=lambda row: table.share([*chosen, row])))
        yield len(chosen), chosen[-1]
