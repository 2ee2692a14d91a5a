"""`nas check`: whether a search meets its limits, and is no worse than an earlier one."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from nas.errors import BadInput
from nas.pareto.dominance import hypervolume
from nas.pareto.where import Condition
from nas.results.front import Answer
from nas.results.join import join
from nas.results.presenter import Entry
from nas.results.query import Query
from nas.results.types import Check
from nas.results.warnings import nearest_miss
from nas.store import Snapshot

Finding = tuple[str, str]
PASS, FAIL, UNSURE = "pass", "fail", "inconclusive"

# Limits are judged on this many trials: those with the most room to spare.
_ROOMIEST = 100
_RESAMPLES = 200


def check(snapshot: Snapshot, where: Sequence[str], earlier: Snapshot | None, tolerance: float) -> Check:
    query = Query(tuple(where))
    conditions = query.conditions(snapshot.estimator) if snapshot.search.inputs else []
    findings = {"search": _soundness(snapshot)}
    if findings["search"][0] == PASS:
        findings["limits"] = _limits(snapshot, conditions)
        if earlier is not None:
            findings["regression"] = _regression(snapshot, earlier, query, tolerance)
    verdicts = {verdict for verdict, _ in findings.values()}
    return Check(
        snapshot.search.name,
        next(each for each in (FAIL, UNSURE, PASS) if each in verdicts),
        [
            {"check": name, "verdict": verdict, "reason": reason}
            for name, (verdict, reason) in findings.items()
        ],
    )


def _soundness(snapshot: Snapshot) -> Finding:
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


def _limits(snapshot: Snapshot, where: Sequence[Condition]) -> Finding:
    estimator, table = snapshot.estimator, snapshot.table
    conditions = [*estimator.limits, *where]
    (rows,) = table.contenders(estimator.objectives, where).nonzero()
    worst = table.shortfalls(conditions)[:, rows].max(0, initial=-np.inf)
    entries = [
        Entry(estimator, each)
        for each in snapshot.trials(rows[np.argsort(worst, kind="stable")[:_ROOMIEST]] + 1)
    ]
    verdicts = [{_holds(entry, each) for each in conditions} for entry in entries]
    text = " and ".join(map(str, conditions))
    for entry, found in zip(entries, verdicts, strict=True):
        if found <= {PASS}:
            return (
                PASS,
                f"Trial {entry.record.id} meets {text}." if text else "There is a front, and no limit.",
            )
    for entry, found in zip(entries, verdicts, strict=True):
        if FAIL not in found:
            return (
                UNSURE,
                f"Noise leaves open whether trial {entry.record.id} meets {text}; no trial surely does.",
            )
    for name in (each.name for each in where if not estimator.is_fact(each.name)):
        if not snapshot.search.stats.measured.get(name):
            return UNSURE, f"No complete trial has a value of {name}."
    return FAIL, nearest_miss(snapshot, estimator.objectives, where)


def _holds(entry: Entry, condition: Condition) -> str:
    """Whether the condition holds throughout the trial's interval, nowhere in it, or in part."""
    estimator, estimate = entry.estimator, entry.metrics.get(condition.name)
    values = [estimator.mean(entry.record, condition.name)]
    if estimate is not None and estimate.low is not None:
        values += [estimate.low, estimate.high]
    elif estimate is not None and estimator.metric(condition.name).noisy:
        return UNSURE  # its noise is unknown
    held = {condition.holds(each, estimator.unit(condition.name)) for each in values}
    return UNSURE if len(held) > 1 else PASS if held.pop() else FAIL


def _regression(snapshot: Snapshot, earlier: Snapshot, query: Query, tolerance: float) -> Finding:
    """Compare the fronts' hypervolumes, with every mean drawn again and again from its own noise."""
    if (soundness := _soundness(earlier))[0] != PASS:
        return soundness
    names, other = snapshot.estimator.objectives, earlier.search.name
    # Limits that the earlier search did not have must not count as a loss.
    query = Query((*query.where, *snapshot.search.spec.limits), tuple(names))
    try:
        join([snapshot, earlier], [*names, *(each.name for each in query.conditions(snapshot.estimator))])
        answers = [Answer([each], query) for each in (snapshot, earlier)]
    except BadInput as error:
        return UNSURE, f"{error}."
    now, then = (each.entries(each.shown) for each in answers)
    if not then:
        return PASS, f"{other!r} has no front to fall behind."
    if not now:
        return FAIL, f"{other!r} has a front, and this search has none."
    signs = np.array([1 if snapshot.estimator.goal(name) == "min" else -1 for name in names])
    means, errors = zip(*(_figures(each, names, signs) for each in (now, then)), strict=True)
    both = np.vstack(means)
    # Differences that are all within the noise must not be stretched to fill the scale.
    low, span = both.min(0), np.maximum(np.ptp(both, axis=0), 10 * np.vstack(errors).max(0))
    whole = hypervolume(means[1], low, span)
    change = hypervolume(means[0], low, span) / whole - 1
    rng, draws = (
        np.random.default_rng(0),
        _RESAMPLES if len(both) * len(names) ** 3 < 20_000 else _RESAMPLES // 10,
    )
    redrawn = [
        [hypervolume(mean + error * rng.standard_normal(mean.shape), low, span) for _ in range(draws)]
        for mean, error in zip(means, errors, strict=True)
    ]
    reach = 1.645 * float(np.std(np.subtract(redrawn[0], redrawn[1]))) / whole
    said = f"The front's hypervolume is {change:+.1%} ±{reach:.1%} against that of {other!r}"
    if change >= -tolerance:
        return PASS, f"{said}."
    noisy = [name for name in names if snapshot.estimator.metric(name).noisy]
    if change + reach >= -tolerance or any(
        each.metrics[name].low is None for each in now + then for name in noisy
    ):
        return UNSURE, f"{said}: a loss of more than {tolerance:.0%}, but perhaps through noise."
    return FAIL, f"{said}: a loss of more than {tolerance:.0%}, beyond the noise."


def _figures(
    front: Sequence[Entry], names: Sequence[str], signs: NDArray[np.int_]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Means, and standard errors widened for the few repeats that they rest on."""
    estimates = [[each.metrics[name] for name in names] for each in front]
    means = np.array([[each.value for each in row] for row in estimates]) * signs
    return means, np.array([[each.error.reach / 1.645 for each in row] for row in estimates])
