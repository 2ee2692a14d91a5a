"""`nas check`: whether a search meets its limits, and is no worse than an earlier one."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from nas.errors import BadInput
from nas.pareto.dominance import CORNER, hypervolume
from nas.pareto.gap import further_names, gaps_among
from nas.pareto.where import Condition
from nas.results.compare import make_comparable
from nas.results.front import Answer, EstimatedTrial
from nas.results.query import Query
from nas.results.schemas import Finding, Verdict
from nas.results.types import Check
from nas.results.warnings import nearest_miss
from nas.store import Snapshot
from nas.units import NORMAL_MARGIN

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
    if PASS in first and text and first[PASS] == snapshot.search.stats.baseline:
        return PASS, f"Trial {first[PASS]} meets {text}. It is the baseline."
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
        make_comparable([snapshot, earlier], [*names, *limited], earlier)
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
    lost = f"{said}: a loss of more than {100 * tolerance:g}%"
    if change >= -tolerance:
        return PASS, f"{said}."
    noisy = [name for name in names if estimator.metric(name).noisy]
    noise_unknown = any(trial.metrics[name].low is None for trial in now + then for name in noisy)
    if change + margin >= -tolerance or noise_unknown:
        return UNSURE, f"{lost}, but perhaps through noise."
    return FAIL, f"{lost}, beyond the noise."


def _hypervolume_change(
    now: Sequence[EstimatedTrial], then: Sequence[EstimatedTrial], names: Sequence[str]
) -> tuple[float, float]:
    """The relative change, and the half-width of its interval, from resampling each mean within its noise."""
    means, errors = _means_and_errors([*now, *then], names)
    gains, errors = np.stack([_gains(*column) for column in zip(means.T, errors.T, strict=True)], axis=-1)
    split = len(now)
    before = _volume(gains[split:])
    rng = np.random.default_rng(0)
    draws = _RESAMPLES if len(gains) * len(names) ** 3 < 20_000 else _RESAMPLES // 10
    resampled = (gains + errors * rng.standard_normal(gains.shape) for _ in range(draws))
    noise = float(np.std([_volume(draw[:split]) - _volume(draw[split:]) for draw in resampled]))
    return _volume(gains[:split]) / before - 1, NORMAL_MARGIN * noise / before


def _gains(costs: NDArray[np.float64], errors: NDArray[np.float64]) -> NDArray[np.float64]:
    """One objective as positive numbers to be maximised, and their errors, as two rows.

    They are in proportion to the objective or to its reciprocal. A relative change of the objective then
    changes the volume by that share, however narrow or wide the front is.
    """
    if costs.min() > 0:
        gains, errors = 1 / costs, errors / costs**2
    elif costs.max() < 0:
        gains = -costs
    else:
        # Values that reach zero have no ratios. Their range is no smaller than any of them, so it can serve.
        span = max(np.ptp(costs), 10 * errors.max()) or 1
        gains = costs.min() + CORNER * span - costs
    return np.asarray(np.stack([gains, errors]) / gains.max())


def _volume(gains: NDArray[np.float64]) -> float:
    """The volume that the points cover from the origin."""
    ones = np.ones(gains.shape[1])
    return hypervolume(-gains, -CORNER * ones, ones)


def _means_and_errors(
    front: Sequence[EstimatedTrial], names: Sequence[str]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Means to be minimised, and standard errors that are widened by Student's t.

    A gap becomes the loss in % of the baseline's, so that it has ratios like any other loss.
    """
    signs, gaps = [front[0].estimator.sign(name) for name in names], gaps_among(front[0].metrics)
    levels = [100 if name in (*gaps, *further_names(gaps)) else 0 for name in names]
    means = [[trial.metrics[name].value for name in names] for trial in front]
    margins = [[trial.metrics[name].error.margin for name in names] for trial in front]
    return np.add(means, levels) * signs, np.array(margins) / NORMAL_MARGIN
