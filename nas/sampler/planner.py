"""Weighs every shape that could be started against every trial that could be promoted."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

import moocore
import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from nas.plugins import Draw
from nas.sampler.features import Array
from nas.sampler.forecast import Forecast, Forecaster
from nas.sampler.gain import Gains, reference_point
from nas.sampler.problem import Observed, Problem, Promote
from nas.sampler.untried import Untried

Indices = NDArray[np.intp]

# Gains are worked out for this many untried shapes: those that look best when all goes well.
SHORTLIST = 200
# A trial is promoted if it should add this share of the hypervolume, divided by the search's length.
WORTHWHILE = 0.08
# A first short run also teaches about the shape's neighbours, so it is charged only this share of its tokens.
FIRST_RUNG_CHARGE = 0.2
# Starts are scarce too: one costs this many full runs, divided by the number that are left.
START_PRICE = 0.2
# A trial with less chance than this of ending within the limits is given up.
HOPELESS = 0.01


@dataclass(frozen=True)
class Options:
    """The best start and the best promotion, with their gains for the cost, and that of a blind start."""

    start: Draw | None = None
    start_rate: float = 0.0
    blind_rate: float = 0.0
    promotion: Promote | None = None
    promotion_rate: float = 0.0


class Planner:
    def __init__(self, problem: Problem, pool: Untried, seed: int) -> None:
        self._problem, self._pool, self._seed = problem, pool, seed
        self._forecaster: Forecaster | None = None
        self._charges = np.array(problem.rungs or [1]) / max(problem.rungs, default=1)
        if len(self._charges) > 1:
            self._charges[0] *= FIRST_RUNG_CHARGE
        self._threads = ThreadpoolController()
        # Gains are exact along the first objective, so the one that rungs are about goes first.
        searched = [each for each in problem.criteria if each.searched]
        keys = [(not each.fidelity, each.cost != "expensive", each.cost != "timed") for each in searched]
        self._order = sorted(range(len(keys)), key=keys.__getitem__)

    def plan(self, history: Sequence[Observed], starts_left: int) -> Options:
        # The matrices are small and the other cores are training, so more threads would only wait.
        with self._threads.limit(limits=1, user_api="blas"):
            return self._plan(history, starts_left)

    def _plan(self, history: Sequence[Observed], starts_left: int) -> Options:
        trials = [each for each in history if each.id is not None]
        draws = self._pool.unseen({each.shape.id for each in trials})
        starts_left = starts_left if draws else 0
        if starts_left <= 0 and not any(each.state == "waiting" for each in trials):
            return Options()
        subjects, forecast = self._forecast(history, draws)
        untried = np.arange(len(subjects) - len(draws), len(subjects))
        states = np.array([each.state for each in subjects[: len(subjects) - len(draws)]], dtype=str)
        waiting = np.flatnonzero(states == "waiting")
        # Running trials are taken to end as predicted, which sends other workers elsewhere.
        front = np.flatnonzero(np.isin(states, ["complete", "running"]))
        front = _undominated(forecast, front[forecast.chance[front] > 0.5])
        options = np.concatenate([waiting, _shortlist(forecast, untried)])
        if not len(options):
            return Options()

        gains = self._gains(forecast, front, options, len(trials))
        finished = np.array([subjects[index].rung for index in options])
        ahead = np.arange(len(forecast.revealed))[:, None] > finished
        costs = self._costs(finished)
        costs[:, len(waiting) :] += START_PRICE / max(starts_left, 1)
        rates = forecast.chance[options] * gains.rates(forecast.revealed[:, options, 0] * ahead, costs)

        plan = Options()
        if starts_left > 0:
            starts = rates[len(waiting) :]
            best = options[len(waiting) + starts.argmax()] - untried[0]
            plan = Options(draws[best], starts.max(), starts.sum() / len(draws))
            rng = random.Random(f"{self._seed} {len(trials)}")
            self._pool.add_neighbours([subjects[index] for index in front], rng)
        hopeful = forecast.chance[waiting] > HOPELESS
        expected = forecast.chance[waiting] * gains.expected[: len(waiting)]
        worthwhile = hopeful & (expected > WORTHWHILE / (len(trials) + starts_left))
        worthwhile |= np.isin(waiting, _champions(forecast, np.concatenate([front, waiting[hopeful]])))
        if worthwhile.any():
            best = np.where(worthwhile, rates[: len(waiting)], -1).argmax()
            trial = subjects[waiting[best]].id
            assert trial is not None
            plan = replace(plan, promotion=Promote(trial), promotion_rate=rates[best])
        return plan

    def _forecast(self, history: Sequence[Observed], draws: list[Draw]) -> tuple[list[Observed], Forecast]:
        """The trials that are or may be on the front, then the untried shapes, and how they will end."""
        if self._forecaster is None:
            typical = [draw.shape for draw in draws] + [each.shape for each in history]
            self._forecaster = Forecaster(self._problem, typical)
        evidence = self._forecaster.evidence(history)
        modelled = {each.id for each in evidence}
        subjects = [
            each
            for each in history
            if each.id is not None
            and (each.state in ("complete", "running") or (each.state == "waiting" and each.id in modelled))
        ]
        measured = {each.shape.id: each for each in history if each.id is None}
        subjects += [measured.get(shape.id) or Observed(None, shape, None, "waiting") for _, shape in draws]
        forecast = self._forecaster.forecast(evidence, subjects)
        parts = (forecast.mean, forecast.deviation, forecast.revealed)
        mean, deviation, revealed = (part[..., self._order] for part in parts)
        return subjects, Forecast(mean, deviation, revealed, forecast.chance)

    def _gains(self, forecast: Forecast, front: Indices, options: Indices, step: int) -> Gains:
        chances = forecast.chance[options]
        likely = np.concatenate([front, options[chances >= chances.max() / 4]])
        rng = np.random.default_rng([self._seed % 2**32, step])
        reference = reference_point(forecast.mean[likely], forecast.deviation[likely], rng)
        return Gains(forecast.mean[front], reference, forecast.mean[options], forecast.deviation[options])

    def _costs(self, finished: Indices) -> Array:
        """For each rung and shape, the full runs' worth of tokens that are left to finish it."""
        paid = np.concatenate([[0], np.cumsum(self._charges)])
        return np.asarray(np.maximum(paid[1:, None] - paid[finished + 1], 1e-9))


def _shortlist(forecast: Forecast, untried: Indices) -> Indices:
    if not len(untried):
        return untried
    hoped = (forecast.mean - 1.5 * forecast.deviation)[untried]
    likely = forecast.chance[untried] >= forecast.chance[untried].max() / 10
    ranks = np.full(len(untried), np.inf)
    ranks[likely] = moocore.pareto_rank(hoped[likely])
    return untried[np.argsort(ranks, kind="stable")[:SHORTLIST]]


def _undominated(forecast: Forecast, among: Indices) -> Indices:
    return among[moocore.is_nondominated(forecast.mean[among])] if len(among) else among


def _champions(forecast: Forecast, rivals: Indices) -> Indices:
    """Those that look best in some objective. Users want the front's ends, though they add little volume."""
    rivals = _undominated(forecast, rivals)
    return rivals[forecast.mean[rivals].argmin(axis=0)] if len(rivals) else rivals
