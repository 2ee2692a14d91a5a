"""`nas check`: whether a search meets its limits, and is no worse than an earlier one."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from nas.errors import BadInput
from nas.pareto.dominance import hypervolume
from nas.pareto.estimate import NORMAL_MARGIN
from nas.pareto.where import Condition
from nas.results.compare import make_comparable
from nas.results.front import Answer, EstimatedTrial
from nas.results.query import Query
from nas.results.schemas import Finding, Verdict
from nas.results.types import Check
from nas.results.warnings import nearest_miss
from nas.store import Snapshot

PASS: Verdict = "pass"
FAIL: Verdict = "fail"
UNSURE: Verdict = "inconclusive"

# Limits are judged on this many trials: those with the widest margin.
_MOST_JUDGED = 100
_RESAMPLES = 200


def check(snapshot: Snapshot, where: Sequence[str], earlier: Snapshot | None, tolerance: float) -> Check:
    query = Query(tuple(where))
    conditions = query.conditions(snapshot.estimator) if snapshot.search.inputs else []
    verdict, reason = _soundness(snapshot)
    findings = [Finding(check="search", verdict=verdict, reason=reason)]
    if verdict == PASS:
        verdict, reason = _limits(snapshot, conditions)
        findings.append(Finding(check="limits", verdict=verdict, reason=reason))
        if earlier is not None:
            verdict, reason = _regression(snapshot, earlier, query, tolerance)
            findings.append(Finding(check="regression", verdict=verdict, reason=reason))
    return Check(snapshot.search.name, _worst([finding["verdict"] for finding in findings]), findings)


def _worst(verdicts: Sequence[Verdict]) -> Verdict:
    return max(verdicts, key=[PASS, UNSURE, FAIL].index, default=PASS)


def _soundness(snapshot: Snapshot) -> tuple[Verdict, str]:
    search, counts = snapshot.search, snapshot.search.stats.counts
    failed, complete = counts.get("failed", 0), counts.get("complete", 0)
    if search.state != "finished":
        return UNSURE, f"{search.name!r} is {search.state}, not finished."
    if search.job and not search.done:
        return UNSURE, f"The job that was to go on with {search.name!r} failed: {search.job.error}"
    # Shapes that a limit ruled out were never at risk, so they cannot dilute the failures.
    tried = failed + complete + counts.get("stopped", 0)
    if failed and 2 * failed >= tried:
        return UNSURE, f"{failed} of the {tried} feasible trials of {search.name!r} failed."
    return PASS, f"{search.name!r} is finished, with {complete} complete trials."


def _limits(snapshot: Snapshot, where: Sequence[Condition]) -> tuple[Verdict, str]:
    estimator, table = snapshot.estimator, snapshot.table
    conditions = [*estimator.limits, *where]
    (rows,) = table.contenders(estimator.objectives, where).nonzero()
    shortfalls = table.shortfalls(conditions)[:, rows].max(0, initial=-np.inf)
    first: dict[Verdict, int] = {}  # the first trial with each verdict
    for record in snapshot.trials(rows[np.argsort(shortfalls, kind="stable")[:_MOST_JUDGED]] + 1):
        trial = EstimatedTrial(estimator, record)
        first.setdefault(_worst([_holds(trial, condition) for condition in conditions]), record.id)
    text = " and ".join(map(str, conditions))
    if PASS in first:
        return PASS, f"Trial {first[PASS]} meets {text}." if text else "There is a front, and no limit."
    if UNSURE in first:
        return UNSURE, f"Noise leaves open whether trial {first[UNSURE]} meets {text}; no trial surely does."
    for condition in where:
        if not estimator.is_fact(condition.name) and not snapshot.search.stats.measured.get(condition.name):
            return UNSURE, f"No complete trial has a value of {condition.name}."
    return FAIL, nearest_miss(snapshot, estimator.objectives, where)


def _holds(trial: EstimatedTrial, condition: Condition) -> Verdict:
    """Whether the condition holds throughout the trial's interval, nowhere in it, or in part."""
    estimator, estimate = trial.estimator, trial.metrics.get(condition.name)
    values = [estimator.mean(trial.record, condition.name)]
    if estimate is not None and estimate.low is not None:
        values += [estimate.low, estimate.high]
    elif estimate is not None and estimator.metric(condition.name).noisy:
        return UNSURE  # its noise is unknown
    held = [condition.holds(value, estimator.unit(condition.name)) for value in values]
    return PASS if all(held) else UNSURE if any(held) else FAIL


def _regression(snapshot: Snapshot, earlier: Snapshot, query: Query, tolerance: float) -> tuple[Verdict, str]:
    if (soundness := _soundness(earlier))[0] != PASS:
        return soundness
    estimator, other = snapshot.estimator, earlier.search.name
    names = estimator.objectives
    # Limits that the earlier search did not have must not count as a loss.
    query = Query((*query.where, *snapshot.search.spec.limits), tuple(names))
    try:
        limited = [condition.name for condition in query.conditions(estimator)]
        make_comparable([snapshot, earlier], [*names, *limited])
        answers = [Answer([snapshot], query), Answer([earlier], query)]
    except BadInput as error:
        return UNSURE, f"{error}."
    now, then = (answer.load(answer.shown) for answer in answers)
    if not then:
        return PASS, f"{other!r} has no front to fall behind."
    if not now:
        return FAIL, f"{other!r} has a front, and this search has none."
    change, margin = _hypervolume_change(now, then, names)
    said = f"The front's hypervolume is {change:+.1%} ±{margin:.1%} against that of {other!r}"
    if change >= -tolerance:
        return PASS, f"{said}."
    noisy = [name for name in names if estimator.metric(name).noisy]
    noise_unknown = any(trial.metrics[name].low is None for trial in now + then for name in noisy)
    if change + margin >= -tolerance or noise_unknown:
        return UNSURE, f"{said}: a loss of more than {tolerance:.0%}, but perhaps through noise."
    return FAIL, f"{said}: a loss of more than {tolerance:.0%}, beyond the noise."


def _hypervolume_change(
    now: Sequence[EstimatedTrial], then: Sequence[EstimatedTrial], names: Sequence[str]
) -> tuple[float, float]:
    """The relative change, and the half-width of its interval, from resampling each mean within its noise."""
    means, errors = zip(_means_and_errors(now, names), _means_and_errors(then, names), strict=True)
    both = np.vstack(means)
    # Differences that are all within the noise must not be stretched to fill the scale.
    low, span = both.min(0), np.maximum(np.ptp(both, axis=0), 10 * np.vstack(errors).max(0))
    before = hypervolume(means[1], low, span)
    rng = np.random.default_rng(0)
    draws = _RESAMPLES if len(both) * len(names) ** 3 < 20_000 else _RESAMPLES // 10
    resampled = [
        [hypervolume(mean + error * rng.standard_normal(mean.shape), low, span) for _ in range(draws)]
        for mean, error in zip(means, errors, strict=True)
    ]
    margin = NORMAL_MARGIN * float(np.std(np.subtract(resampled[0], resampled[1]))) / before
    return hypervolume(means[0], low, span) / before - 1, margin


def _means_and_errors(
    front: Sequence[EstimatedTrial], names: Sequence[str]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Means to be minimised, and standard errors that are widened by Student's t."""
    signs = [front[0].estimator.sign(name) for name in names]
    means = [[trial.metrics[name].value for name in names] for trial in front]
    margins = [[trial.metrics[name].error.margin for name in names] for trial in front]
    return np.array(means) * signs, np.array(margins) / NORMAL_MARGIN
