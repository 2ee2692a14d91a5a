"""`nas check`: whether a search meets its limits, and is no worse than an earlier one."""

from collections.abc import Sequence

import numpy as np

from nas.pareto.where import Limit, names_in, parse_conditions
from nas.results.compare import flaw_of, objections
from nas.results.estimated import EstimatedTrial
from nas.results.front import Answer, Key
from nas.results.query import Query
from nas.results.regression import Regression, Tolerances
from nas.results.schemas import Change, CheckKind, Finding, Verdict
from nas.results.types import Check, Trials
from nas.results.warnings import nearest_miss
from nas.store import Snapshot

PASS: Verdict = "pass"
FAIL: Verdict = "fail"
UNSURE: Verdict = "inconclusive"

# Limits are judged on this many trials: those with the widest margin.
_MOST_JUDGED = 100


def check(
    snapshot: Snapshot,
    where: Sequence[str],
    earlier: Snapshot | None,
    tolerances: Tolerances,
    across_changes: bool,
) -> Check:
    query, name = Query(tuple(where)), snapshot.search.name
    limits = query.limits(snapshot.estimator) if snapshot.search.inputs else []
    if flaw := flaw_of(snapshot.search):
        return _with(Check(name, PASS, []), "search", UNSURE, flaw)
    complete = snapshot.search.stats.counts.get("complete", 0)
    found = _with(
        Check(name, PASS, []), "search", PASS, f"{name!r} is finished, with {complete} complete trials."
    )
    found = _with(found, "limits", *_limits(snapshot, limits))
    if earlier is None:
        return found
    if flaw := flaw_of(earlier.search):
        return _with(found, "regression", UNSURE, flaw)
    answer, then = Answer([snapshot], query), Answer([earlier], Query()).front()
    shapes = {trial.shape.id for trial in [*then, *filter(None, [then.baseline])]}
    now = answer.trials(list(dict.fromkeys([*answer.shown, *(Key(0, id) for id in snapshot.ids_of(shapes))])))
    reasons = [reason for metric in answer.names for reason in objections(earlier, snapshot, metric)]
    return with_regression(
        found, now, then, [*snapshot.search.spec.limits, *where], tolerances, across_changes, reasons
    )


def with_regression(
    found: Check,
    now: Trials,
    then: Trials,
    conditions: Sequence[str],
    tolerances: Tolerances,
    across_changes: bool,
    reasons: Sequence[str] | None = None,
) -> Check:
    """`reasons` say how the metrics have changed, if more is known of that than the two fronts hold."""
    regression = Regression(
        now, then, [one for text in conditions for one in parse_conditions(text)], tolerances
    )
    changed = "; ".join((regression.objections() if reasons is None else reasons)[:3])
    if changed and not across_changes:
        refusal = f"{then.search!r} and {now.search!r} cannot be compared: {changed}"
        return _with(found, "regression", UNSURE, f"{refusal}. If that is on purpose, add --across-changes.")
    verdict, reason, changes = regression.judge()
    return _with(
        found, "regression", verdict, reason + (f" Compared although {changed}." if changed else ""), changes
    )


def _with(
    found: Check, kind: CheckKind, verdict: Verdict, reason: str, changes: Sequence[Change] = ()
) -> Check:
    findings = [*found.findings, Finding(check=kind, verdict=verdict, reason=reason)]
    return Check(found.search, _worst([found.verdict, verdict]), findings, [*found.changes, *changes])


def _worst(verdicts: Sequence[Verdict]) -> Verdict:
    return max(verdicts, key=[PASS, UNSURE, FAIL].index, default=PASS)


def _limits(snapshot: Snapshot, where: Sequence[Limit]) -> tuple[Verdict, str]:
    estimator, table = snapshot.estimator, snapshot.table
    conditions = [*estimator.limits, *where]
    (rows,) = table.contenders(estimator.objectives, where).nonzero()
    shortfalls = table.shortfalls(conditions)[:, rows].max(0, initial=-np.inf)
    first: dict[Verdict, int] = {}  # the first trial with each verdict
    baseline = EstimatedTrial(estimator, estimator.baseline) if estimator.baseline else None
    for record in snapshot.trials(rows[np.argsort(shortfalls, kind="stable")[:_MOST_JUDGED]] + 1):
        trial = baseline if baseline and record.baseline else EstimatedTrial(estimator, record)
        first.setdefault(_worst([_holds(trial, limit, baseline) for limit in conditions]), record.id)
    text = " and ".join(map(str, conditions))
    if PASS in first and text and first[PASS] == snapshot.search.stats.baseline:
        return PASS, f"Trial {first[PASS]} meets {text}. It is the baseline."
    if PASS in first:
        return PASS, f"Trial {first[PASS]} meets {text}." if text else "There is a front, and no limit."
    if UNSURE in first:
        return UNSURE, f"Noise leaves open whether trial {first[UNSURE]} meets {text}; no trial surely does."
    for name in names_in(where):
        if not estimator.is_fact(name) and not snapshot.search.stats.measured.get(name):
            return UNSURE, f"No complete trial has a value of {name}."
    judged = all(limit.is_known for limit in conditions)
    return FAIL if judged else UNSURE, nearest_miss(snapshot, estimator.objectives, where)


def _holds(trial: EstimatedTrial, limit: Limit, baseline: EstimatedTrial | None) -> Verdict:
    """Whether the limit holds throughout the trial's interval, nowhere in it, or in part."""
    for name in limit.names if not (limit.relative and trial is baseline) else ():
        estimate = trial.metrics.get(name)
        if estimate is not None and estimate.low is None and trial.estimator.metric(name).noisy:
            return UNSURE  # its noise is unknown
    values = [trial.estimator.total(trial.record, limit), *trial.interval(limit, baseline)]
    held = list(map(limit.holds, values))
    return PASS if all(held) else UNSURE if any(held) else FAIL
