"""Spending the rest of an automatic plan's compute on the runs that reveal most about the front."""

from collections.abc import Collection, Iterator, Sequence

import moocore
import numpy as np

from nas.engine.plan.full_size import planned_run
from nas.engine.plan.plan import Plan
from nas.engine.plan.planner import REPEAT_SHARE
from nas.engine.search.budget import ComputeBudget
from nas.engine.search.confirm import Confirmation, is_repeated
from nas.engine.search.dispatcher import Work
from nas.engine.search.gap import ProxyRuns
from nas.scaling.evidence import ProxyRun
from nas.scaling.solver import Array
from nas.store import SearchWriter, TrialRecord

# Runs are considered for at most this many trials: those likeliest to be on the front.
MOST_CONTENDERS = 24
_DRAWS = 200


class Refinement:
    """Chooses a trial, a proxy size, a length and a seed at a time.

    A run is worth the amount by which it narrows the trials' gaps, each weighted by its probability of being
    on the front. The choice is the run with the most worth per second that the compute still affords.
    """

    phase = "Refining the front"

    def __init__(self, plan: Plan, writer: SearchWriter, runs: ProxyRuns, confirmation: Confirmation) -> None:
        assert plan.proxy_plan is not None
        self._plan, self._writer, self._search = plan, writer, writer.search
        self._runs, self._confirmation, self._compute = runs, confirmation, plan.proxy_plan.compute

    def next_work(self, busy: Collection[Work]) -> Sequence[Work]:
        budget = ComputeBudget(self._plan, self._writer, busy)
        left = budget.left - budget.total(self._confirmation.retimings_due())
        repeats = [work for work in self._front_repeats(budget, busy) if budget.seconds(work) <= left]
        return repeats[:1] or self._most_revealing(budget, left, busy)

    def progress(self) -> tuple[int, int]:
        """In seconds of compute, as the number of runs is not known."""
        return round(min(self._search.compute, self._compute)), round(self._compute)

    def _front_repeats(self, budget: ComputeBudget, busy: Collection[Work]) -> list[Work]:
        """Second seeds of the front, which show the seed noise. They come first."""
        quality, seed = self._runs.objectives[0], self._plan.spec.seed + 1
        running = {work.key for work in busy}
        repeats = [Work(trial, quality, quality.full_fidelity, seed) for trial in self._search.trials]
        started = [work for work in repeats if work.done or work.key in running]
        room = REPEAT_SHARE * self._compute - budget.total(started)
        if quality.metric.repeats < 2 or len(started) >= self._plan.max_repeats(self._search.trials_wanted):
            return []
        due = [work for work in repeats if is_repeated(work.trial, self._search) and work not in started]
        return [work for work in due if budget.seconds(work) <= room]

    def _most_revealing(self, budget: ComputeBudget, left: float, busy: Collection[Work]) -> list[Work]:
        trials, weights = self._contenders()
        baseline = next((trial for trial in self._search.trials if trial.baseline), None)
        if baseline is None or baseline.state != "complete" or not trials:
            return []
        pending = [work for work in busy if work.objective in self._runs.objectives]
        known = {run.fidelity for run in [*self._runs.estimator.runs, *map(_run, pending)]}
        # One run at a fidelity shows nothing, so the first is the baseline's, and the second pays for both.
        openers = {
            fidelity: work
            for work in self._options([baseline], pending)
            if (fidelity := _run(work).fidelity) not in known and work.seed == self._plan.spec.seed
        }
        options, costs = [], []
        for work in self._options([baseline, *(trial for trial in trials if not trial.baseline)], pending):
            fidelity = _run(work).fidelity
            if fidelity in known or (fidelity in openers and not work.trial.baseline):
                cost = budget.total([work, *([openers[fidelity]] if fidelity in openers else [])])
                if cost <= left:
                    options.append(work)
                    costs.append(cost)
        if not options:
            return []
        planned = [_run(work) for work in (*pending, *openers.values())]
        shapes = [trial.shape for trial in trials]
        before, after = self._runs.estimator.forecast(shapes, planned, list(map(_run, options)))
        best = options[int(np.argmax((before - after) @ weights / np.maximum(costs, 1e-9)))]
        return [openers.get(_run(best).fidelity, best)]

    def _options(self, trials: Sequence[TrialRecord], pending: Collection[Work]) -> Iterator[Work]:
        """Each trial's next seed at every size and length. Lengths of one run share a checkpoint, so wait."""
        first_seed, quality = self._plan.spec.seed, self._runs.objectives[0]
        seeds = range(first_seed, first_seed + quality.metric.repeats)
        if self._repeats_made(pending) >= self._plan.max_repeats(self._search.trials_wanted):
            seeds = seeds[:1]
        running = {(_run(work).proxy.id, work.seed) for work in pending}
        for trial in trials:
            failed = {reading.metric for reading in trial.readings if not reading.ok}
            for objective in self._runs.objectives:
                for fidelity in objective.fidelities if objective.name not in failed else ():
                    todo = (Work(trial, objective, fidelity, seed) for seed in seeds)
                    work = next((work for work in todo if not work.done), None)
                    if work is not None and (_run(work).proxy.id, work.seed) not in running:
                        yield work

    def _repeats_made(self, pending: Collection[Work]) -> int:
        seeds = [run.seed for trial in self._search.trials for run in self._runs.of(trial)]
        return sum(seed != self._plan.spec.seed for seed in [*seeds, *(work.seed for work in pending)])

    def _contenders(self) -> tuple[list[TrialRecord], Array]:
        """The trials that may be on the front, with their probabilities, from joint draws of all gaps."""
        plan, table, estimator = self._plan, self._writer.table(), self._runs.estimator
        searched = table.estimator.objectives
        others = [name for name in searched if not plan.is_gap(name)]
        allowed, on_gap = table.contenders(searched, ()), []
        for limit in table.estimator.limits:
            if any(map(plan.is_gap, limit.names)):
                on_gap.append(limit)
            else:
                allowed &= limit.holds(table.totals(limit))
        (rows,) = allowed.nonzero()
        if not len(rows):
            return [], np.empty(0)
        shapes = [self._search.trials[row].shape for row in rows]
        draws = np.random.default_rng(0).multivariate_normal(
            estimator.mean(shapes), estimator.covariance(shapes), _DRAWS, method="eigh", check_valid="ignore"
        )
        fixed = table.points(rows, others) if others else np.empty((len(rows), 0))
        rests = [
            limit.total(lambda name: 0 if plan.is_gap(name) else table.means(name, rows)) for limit in on_gap
        ]
        counts = np.zeros(len(rows))
        for gaps in draws:
            kept = np.ones(len(rows), bool)
            for limit, rest in zip(on_gap, rests, strict=True):
                kept &= limit.holds(gaps + rest)
            points = fixed if others == searched else np.column_stack([gaps, fixed])
            if kept.any():
                counts[kept] += moocore.is_nondominated(points[kept], keep_weakly=True)
        likeliest = [index for index in np.argsort(-counts, kind="stable")[:MOST_CONTENDERS] if counts[index]]
        return [self._search.trials[rows[index]] for index in likeliest], counts[likeliest] / _DRAWS


def _run(work: Work) -> ProxyRun:
    return planned_run(work.objective.metric, work.fidelity, work.trial.shape, work.seed)
