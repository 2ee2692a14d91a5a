"""The acquisition function: expected hypervolume improvement per token, weighted by feasibility."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import cast

import moocore
import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri
from scipy.stats import qmc
from threadpoolctl import ThreadpoolController

from nas.plugins import Draw
from nas.sampler.candidate_pool import MAX_NEIGHBOURS, MIN_RANDOM, CandidatePool
from nas.sampler.features import Array
from nas.sampler.gp import Posterior, Surrogate
from nas.sampler.problem import Observed, Problem
from nas.shape import Shape

Indices = NDArray[np.intp]

# Only this many candidates are scored: those with the best Pareto rank of their lower confidence bounds.
SHORTLIST = 200
# A promotion must be expected to add this share of the hypervolume, divided by the search's trial count.
MIN_IMPROVEMENT = 0.08
# A trial with less than this probability of being feasible is not promoted.
MIN_FEASIBILITY = 0.01
# A first short run also informs the model about other shapes, so it is charged this share of its tokens.
FIRST_RUNG_CHARGE = 0.2
# Trials are limited too: a new one costs this many full runs, divided by the number that are left.
START_PRICE = 0.2
# The reference point lies this share of the front's extent beyond its worst values.
REFERENCE_MARGIN = 0.1
FRONT_SAMPLES, SOBOL_POINTS = 15, 2048
_COSTLIEST_FIRST = ("expensive", "timed", "instant")
# A quadrature for the outcome of a short run, best first: quantile bins, and the mean z-score in each.
_BINS = np.array([0, 0.01, 0.04, 0.1, 0.2, 0.35, 0.5, 0.7, 1])
_BIN_MEANS = np.diff(-np.exp(-(ndtri(_BINS) ** 2) / 2)) / np.diff(_BINS) / np.sqrt(2 * np.pi)


@dataclass
class Scores:
    """Acquisition values, in shares of the hypervolume per full run.

    Attributes:
        starts: Each shortlisted candidate, with its value.
        mean_start: The value of a random candidate. Those off the shortlist count as zero.
        promotions: The value of each waiting trial that is worth promoting, by its id.
    """

    starts: list[tuple[Draw, float]] = field(default_factory=list)
    mean_start: float = 0.0
    promotions: dict[int, float] = field(default_factory=dict)


class Acquisition:
    """Scores starting each candidate, and promoting each waiting trial, on one scale."""

    def __init__(self, problem: Problem, candidates: CandidatePool, seed: int) -> None:
        self.problem, self.candidates, self.seed = problem, candidates, seed
        self._surrogate: Surrogate | None = None
        self._cached: tuple[object, Scores] = (None, Scores())
        self._points: dict[str, list[float]] = {}
        self._threads = ThreadpoolController()
        charges = np.array(problem.rungs or [1]) / max(problem.rungs, default=1)
        if len(charges) > 1:
            charges[0] *= FIRST_RUNG_CHARGE
        self._cumulative_cost = np.concatenate([[0], np.cumsum(charges)])
        # The improvement is exact along the first objective, so the one that has rungs goes first.
        self._objectives = sorted(
            problem.objectives,
            key=lambda objective: (not objective.fidelity, _COSTLIEST_FIRST.index(objective.cost)),
        )

    def score(self, history: Sequence[Observed], starts_left: int) -> Scores:
        """Fit the surrogate and score the options. A repeated call with the same data costs nothing."""
        trials = [observed for observed in history if observed.id is not None]
        borrowed = [observed for observed in history if observed.id is None]
        if (key := (trials, borrowed, starts_left)) != self._cached[0]:
            # The matrices are small and the other cores are training, so more threads would only wait.
            with self._threads.limit(limits=1, user_api="blas"):
                self._cached = key, self._score(*key)
        return self._cached[1]

    def best_known(self, history: Sequence[Observed], count: int) -> list[Draw]:
        """Return the untried candidates of the best Pareto rank, if every objective is known in advance."""
        tried = {seen.shape.id for seen in history}
        complete = [seen for seen in history if seen.state == "complete"]
        known = self._exact_points([seen.shape for seen in complete])
        (front,) = moocore.is_nondominated(known).nonzero() if complete else ([],)
        rng = random.Random(f"{self.seed} {len(history)}")
        self.candidates.add_neighbours(
            [complete[index] for index in front], rng, min(count, MAX_NEIGHBOURS) // 2
        )
        if not (draws := self.candidates.untried(tried, MIN_RANDOM + count)):
            return []
        points = np.vstack([self._exact_points([draw.shape for draw in draws]), known[front]])
        best = np.argsort(moocore.pareto_rank(points)[: len(draws)], kind="stable")
        return [draws[index] for index in best[:count]]

    def _exact_points(self, shapes: Sequence[Shape]) -> Array:
        for shape in shapes:
            if shape.id not in self._points:
                facts = self.problem.facts(shape)
                self._points[shape.id] = [
                    facts[objective.name] * (1 if objective.goal == "min" else -1)
                    for objective in self._objectives
                ]
        return np.reshape([self._points[shape.id] for shape in shapes], (-1, len(self._objectives)))

    def _score(self, trials: list[Observed], borrowed: list[Observed], starts_left: int) -> Scores:
        draws = self.candidates.untried({trial.shape.id for trial in trials})
        starts_left = starts_left if draws else 0
        scores = Scores()
        if starts_left <= 0 and not any(trial.state == "waiting" for trial in trials):
            return scores
        queries, posterior, feasible = self._predict(trials, borrowed, draws)
        live = queries[: len(queries) - len(draws)]
        states = np.array([trial.state for trial in live], dtype=str)
        waiting = np.flatnonzero(states == "waiting")
        # Running trials are assumed to end at their posterior mean (the kriging believer).
        front = np.flatnonzero(states != "waiting")
        front = _undominated(posterior, front[feasible[front] > 0.5])
        shortlist = _shortlist(posterior, feasible, len(live) + np.arange(len(draws)))
        options = np.concatenate([waiting, shortlist])
        if not len(options):
            return scores

        likely = np.concatenate([front, options[feasible[options] >= feasible[options].max() / 4]])
        rng = np.random.default_rng([self.seed % 2**32, len(trials)])
        reference = _reference_point(posterior.mean[likely], posterior.sd[likely], rng)
        improvement = ExpectedHypervolumeImprovement(
            posterior.mean[front], reference, posterior.mean[options], posterior.sd[options]
        )
        finished = np.array([queries[index].rung for index in options])
        costs = np.maximum(self._cumulative_cost[1:, None] - self._cumulative_cost[finished + 1], 1e-9)
        costs[:, len(waiting) :] += START_PRICE / max(starts_left, 1)
        ahead = np.arange(len(posterior.revealed))[:, None] > finished
        values = feasible[options] * improvement.per_cost(posterior.revealed[:, options, 0] * ahead, costs)
        promotions, starts = np.split(values, [len(waiting)])

        if starts_left > 0:
            scores.starts = list(zip([draws[i] for i in shortlist - len(live)], starts, strict=True))
            scores.mean_start = starts.sum() / len(draws)
            members = [live[index] for index in front]
            self.candidates.add_neighbours(members, random.Random(f"{self.seed} {len(trials)}"))
        hopeful = feasible[waiting] > MIN_FEASIBILITY
        expected = feasible[waiting] * improvement.expected[: len(waiting)]
        worthwhile = hopeful & (expected > MIN_IMPROVEMENT / (len(trials) + starts_left))
        # Users want the ends of the front, although these add little hypervolume.
        worthwhile |= np.isin(waiting, _extremes(posterior, np.concatenate([front, waiting[hopeful]])))
        for index, value in zip(waiting[worthwhile], promotions[worthwhile], strict=True):
            scores.promotions[cast(int, live[index].id)] = value
        return scores

    def _predict(
        self, trials: list[Observed], borrowed: list[Observed], draws: list[Draw]
    ) -> tuple[list[Observed], Posterior, Array]:
        """Return the trials that may join the front, followed by the `draws`, with their predictions."""
        if self._surrogate is None:
            typical = [draw.shape for draw in draws] + [observed.shape for observed in trials + borrowed]
            self._surrogate = Surrogate(self.problem, typical)
        data = self._surrogate.training_set(trials, borrowed)
        modelled = {observed.id for observed in data}
        live = [
            trial
            for trial in trials
            if trial.state in ("complete", "running") or (trial.state == "waiting" and trial.id in modelled)
        ]
        measured = {observed.shape.id: observed for observed in borrowed}
        untried = [measured.get(shape.id) or Observed(None, shape, None, "waiting") for _, shape in draws]
        queries = live + untried
        return queries, *self._surrogate.predict(data, queries, self._objectives)


class ExpectedHypervolumeImprovement:
    """The EHVI of points with independent normal objectives, as a share of the front's hypervolume.

    The integral is analytic along the first objective and quasi-Monte Carlo over the others. At each sample
    of the others, the front attains some level of the first; a point that dominates the sample adds its
    expected improvement on that level. Unlike a box decomposition, this is as cheap for six objectives
    as for two.
    """

    def __init__(self, front: Array, reference: Array, mean: Array, sd: Array) -> None:
        self._mean, self._sd = mean[:, 0], sd[:, 0]
        corner = np.vstack([mean - 2 * sd, front, reference]).min(axis=0)[1:]
        samples = corner + (reference[1:] - corner) * _sobol(len(corner))
        front_dominates = np.ones((len(samples), len(front)), dtype=bool)
        p_dominates = np.ones((len(mean), len(samples)))
        for axis, coordinates in enumerate(samples.T, 1):
            front_dominates &= front[:, axis] <= coordinates[:, None]
            margin, uncertain = coordinates - mean[:, axis, None], sd[:, axis] > 0
            p_dominates[~uncertain] *= margin[~uncertain] >= 0
            p_dominates[uncertain] *= ndtr(margin[uncertain] / sd[uncertain, axis, None])
        levels = np.where(front_dominates, front[:, 0], np.inf).min(axis=1, initial=reference[0])
        order = np.argsort(levels)
        self._levels, firsts = np.unique(levels[order], return_index=True)
        hypervolume = (reference[0] - levels).sum()
        self._weights = np.add.reduceat(p_dominates[:, order], firsts, axis=1) / (hypervolume or 1e-9)
        self.expected = self._expected(self._mean, self._sd)

    def per_cost(self, revealed: Array, costs: Array) -> Array:
        """Return the best improvement per cost of each point, if it may be dropped after one earlier rung.

        `costs[r]` is what it takes to finish rung r, and `revealed` is as in `Posterior`. The full run is
        paid for only after a good short one, which makes this a Gittins index with one stopping point.
        """
        best = self.expected / costs[-1]
        for shift, cost in zip(revealed, costs, strict=False):
            remaining_sd = np.sqrt(np.maximum(self._sd**2 - shift**2, 0))
            by_outcome = np.array([self._expected(self._mean + z * shift, remaining_sd) for z in _BIN_MEANS])
            gained = np.cumsum(by_outcome * np.diff(_BINS)[:, None], axis=0)
            paid = cost + _BINS[1:, None] * (costs[-1] - cost)
            best = np.maximum(best, (gained / paid).max(axis=0))
        return np.asarray(best)

    def _expected(self, mean: Array, sd: Array) -> Array:
        margin, sd = self._levels - mean[:, None], np.maximum(sd[:, None], 1e-12)
        z = np.clip(margin / sd, -30, 30)
        improvement = margin * ndtr(z) + sd * np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)
        return np.asarray((self._weights * np.maximum(improvement, 0)).sum(axis=1))


@cache
def _sobol(dimensions: int) -> Array:
    return np.asarray(qmc.Sobol(dimensions, seed=0).random(SOBOL_POINTS)) if dimensions else np.zeros((1, 0))


def _reference_point(mean: Array, sd: Array, rng: np.random.Generator) -> Array:
    """Return a point just beyond the median nadir of fronts that are sampled from the posterior."""
    bounds = []
    for _ in range(FRONT_SAMPLES):
        front = moocore.filter_dominated(mean + sd * rng.standard_normal(mean.shape))
        bounds.append([front.min(axis=0), front.max(axis=0)])
    ideal, nadir = np.median(bounds, axis=0)
    # A front of one point has no extent.
    extent = np.maximum(nadir - ideal, np.hypot(mean.std(axis=0), sd.mean(axis=0)))
    return np.asarray(nadir + REFERENCE_MARGIN * np.where(extent > 0, extent, 1))


def _shortlist(posterior: Posterior, feasible: Array, among: Indices) -> Indices:
    if not len(among):
        return among
    lower_bounds = (posterior.mean - 1.5 * posterior.sd)[among]
    likely = feasible[among] >= feasible[among].max() / 10
    ranks = np.full(len(among), np.inf)
    ranks[likely] = moocore.pareto_rank(lower_bounds[likely])
    return among[np.argsort(ranks, kind="stable")[:SHORTLIST]]


def _undominated(posterior: Posterior, among: Indices) -> Indices:
    return among[moocore.is_nondominated(posterior.mean[among])] if len(among) else among


def _extremes(posterior: Posterior, among: Indices) -> Indices:
    """Return the undominated point with the best posterior mean in each objective."""
    among = _undominated(posterior, among)
    return among[posterior.mean[among].argmin(axis=0)] if len(among) else among
