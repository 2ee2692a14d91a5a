"""What is known or predicted of every criterion, for shapes tried and untried."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from statistics import fmean

import moocore
import numpy as np
from scipy.special import ndtr

from nas.sampler.features import Array, Features
from nas.sampler.problem import Criterion, Observed, Problem
from nas.sampler.surrogate import Prediction, Surrogate
from nas.shape import Shape

# A Gaussian process is cubic in its readings, so a long history is cut to this many shapes of each kind.
BEST, NEWEST, SPREAD_OUT, BORROWED = 120, 40, 40, 100


@dataclass(frozen=True)
class Forecast:
    """Last-rung values by shape and searched criterion, as logarithms where they can be. Less is better.

    `revealed` is by earlier rung first. `chance` is that of finishing within the limits.
    """

    mean: Array
    deviation: Array
    revealed: Array
    chance: Array


class Forecaster:
    def __init__(self, problem: Problem, typical: Sequence[Shape]) -> None:
        self._problem, self._features = problem, Features(typical)
        self._last = max(len(problem.rungs) - 1, 0)
        self._facts: dict[str, Mapping[str, float]] = {}
        self._models = {
            each.name: Surrogate(problem.rungs if each.fidelity and self._last else [1], each.cost == "timed")
            for each in problem.criteria
        }
        self._failures = Surrogate([1])

    def evidence(self, history: Sequence[Observed]) -> list[Observed]:
        """The part of the history to learn from."""
        trials = [each for each in history if each.id is not None]
        if len(trials) > BEST + NEWEST + SPREAD_OUT:
            best = np.argsort(self._ranks(trials), kind="stable")[:BEST]
            spread_out = np.linspace(0, len(trials) - 1, SPREAD_OUT).astype(int)
            newest = range(len(trials) - NEWEST, len(trials))
            trials = [trials[index] for index in sorted({*best, *spread_out, *newest})]
        others = sorted((each for each in history if each.id is None), key=lambda each: -each.rung)
        return trials + others[:BORROWED]

    def forecast(self, evidence: Sequence[Observed], subjects: Sequence[Observed]) -> Forecast:
        criteria = self._problem.criteria
        mean, deviation = np.zeros((2, len(subjects), len(criteria)))
        revealed = np.zeros((self._last, *mean.shape))
        chance = self._survival(evidence, subjects)
        for column, criterion in enumerate(criteria):
            predicted, within = self._criterion(criterion, evidence, subjects)
            mean[:, column] = predicted.mean if criterion.goal == "min" else -predicted.mean
            deviation[:, column] = predicted.deviation
            revealed[: len(predicted.revealed), :, column] = predicted.revealed
            chance *= within
        searched = [criterion.searched for criterion in criteria]
        return Forecast(mean[:, searched], deviation[:, searched], revealed[..., searched], chance)

    def readings(self, criterion: Criterion, subject: Observed) -> dict[int, float]:
        """The mean at each rung that has one."""
        if criterion.cost == "instant":
            if (key := subject.shape.id) not in self._facts:
                self._facts[key] = self._problem.facts(subject.shape)
            means = {self._last: float(self._facts[key][criterion.name])}
        else:
            by_rung = subject.readings.get(criterion.name, {})
            means = {rung: fmean(values) for rung, values in by_rung.items() if values}
        return {rung: mean for rung, mean in means.items() if math.isfinite(mean)}

    def breaks_limit(self, criterion: Criterion, subject: Observed) -> bool:
        value = self.readings(criterion, subject).get(self._last)
        return value is not None and not criterion.low <= value <= criterion.high

    def _criterion(
        self, criterion: Criterion, evidence: Sequence[Observed], subjects: Sequence[Observed]
    ) -> tuple[Prediction, Array]:
        """The criterion's values, measured or else predicted, and each one's chance to meet its limits."""
        known = np.array([self.readings(criterion, each).get(self._last, np.nan) for each in subjects])
        rows = [(each.shape, *item) for each in evidence for item in self.readings(criterion, each).items()]
        values = np.array([value for _, _, value in rows])
        within = ((criterion.low <= known) & (known <= criterion.high)).astype(float)
        low, high, unknown = criterion.low, criterion.high, np.isnan(known)
        if (values > 0).all() and (known[~unknown] > 0).all():
            known, values = np.log(known), np.log(values)
            low, high = (math.log(limit) if limit > 0 else -math.inf for limit in (low, high))
        looks = self._last if criterion.fidelity else 0
        result = Prediction(known, np.zeros(len(known)), np.zeros((looks, len(known))))
        if unknown.any():
            targets = self._features([each.shape for each in compress(subjects, unknown)])
            features = self._features([shape for shape, _, _ in rows]) if rows else targets[:0]
            rungs = [rung if looks else 0 for _, rung, _ in rows]
            mean, deviation, revealed = self._models[criterion.name].predict(features, rungs, values, targets)
            result.mean[unknown], result.deviation[unknown] = mean, deviation
            result.revealed[:, unknown] = revealed
            # Short runs do not say on which side of a limit the long ones will end.
            anchored = looks in rungs
            within[unknown] = (
                ndtr((high - mean) / deviation) - ndtr((low - mean) / deviation) if anchored else 1
            )
        return result, within

    def _survival(self, evidence: Sequence[Observed], subjects: Sequence[Observed]) -> Array:
        """The chance of neither raising, diverging nor running out of memory, learned from those that did."""
        tried = [(each, self._failed(each)) for each in evidence]
        tried = [(each, failed) for each, failed in tried if failed or each.rung >= 0]
        if not any(failed for _, failed in tried):
            return np.ones(len(subjects))
        features = self._features([each.shape for each, _ in tried])
        labels = np.array([failed for _, failed in tried], dtype=float)
        targets = self._features([each.shape for each in subjects])
        mean, deviation, _ = self._failures.predict(features, [0] * len(tried), labels, targets)
        started = [each.rung >= 0 and not self._failed(each) for each in subjects]
        # Squared, since failures teach the other models nothing, and so their region stays tempting.
        return np.where(started, 1.0, np.maximum(ndtr((0.5 - mean) / deviation) ** 2, 1e-9))

    def _failed(self, subject: Observed) -> bool:
        if subject.state == "infeasible":
            return not any(self.breaks_limit(each, subject) for each in self._problem.criteria)
        return subject.state == "failed"

    def _ranks(self, trials: Sequence[Observed]) -> Array:
        """How many fronts lie before each trial, among those that got as far."""
        ranks = np.full(len(trials), np.inf)
        searched = [each for each in self._problem.criteria if each.searched]
        for rung in range(self._last + 1):
            peers = [
                i for i, t in enumerate(trials) if t.rung == rung and t.state not in ("failed", "infeasible")
            ]
            if peers:
                points = [[self._latest(each, trials[index]) for each in searched] for index in peers]
                ranks[peers] = moocore.pareto_rank(np.array(points))
        return ranks

    def _latest(self, criterion: Criterion, trial: Observed) -> float:
        readings = self.readings(criterion, trial)
        value = readings[max(readings)] if readings else 0.0
        return value if criterion.goal == "min" else -value
